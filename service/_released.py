"""Names of release 0.1 that have no successor. Only quantrt/_moved.py refers to this module."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from quantrt.tensors import Tensors
from quantrt.vision import tasks
from quantrt.vision.decoders import Decoder
from service.context import ServerContext, run_jobs
from service.errors import RequestError
from service.http.replies import json_reply, model_headers, to_http_error
from service.http.schemas import (
    JSON,
    ImageQuery,
    media_types,
    parameter_names,
    query_model,
    reply_model,
    served_tasks,
)
from service.http.uploads import extract_images
from service.models.jobs import Content, ImageJob
from service.models.served import ServedModel
from service.routes.images import decoder_for, image_verb, unpack_body
from service.routes.kserve.infer import make_job
from service.routes.kserve.protocol import HEADER_LENGTH, InferHeader, InferRequest, encode_reply
from service.scheduling.scheduler import AnyJob, Deadline, InferenceJob
from service.settings import ServerSettings

# It must stay the class that the server raises, so it cannot gain its two attributes by subclassing.
Refusal: Any = RequestError
Refusal.status = property(lambda error: to_http_error(error).status)
Refusal.headers = property(lambda error: to_http_error(error).headers)


@dataclass(frozen=True)
class Answer:
    content: Content
    media_type: str = JSON
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    served: ServedModel
    answers: list[Answer]
    timing_ms: dict[str, float]


@dataclass(frozen=True)
class Upload:
    pictures: list[bytes]
    content_type: str
    several: bool = False
    unpacking_ms: float = 0


Encoder = Callable[[Any, Sequence[str]], Answer]


@dataclass(frozen=True)
class Task:
    verb: str
    summary: str
    parameters: type[ImageQuery]
    reply: type[BaseModel]
    media_types: Sequence[str] = ("image/jpeg",)
    encoders: Mapping[str, Encoder] = field(default_factory=dict)


def _task(verb: str, task: tasks.Task) -> Task:
    def encoder(name: str) -> Encoder:
        return lambda *given: Answer(task.formats[name].encode(*given), task.formats[name].media_type)

    files = tuple(kind for kind in media_types(task).values() if kind != JSON)
    encoders = {name: encoder(name) for name in task.formats}
    return Task(verb, task.summary, query_model(task), reply_model(task), files, encoders)


TASKS = {task.name: _task(verb, task) for verb, task in served_tasks().items()}
PARAMETER_NAMES = frozenset(parameter_names())
DetectParameters, DetectReply = TASKS["detection"].parameters, TASKS["detection"].reply
SegmentParameters, SegmentReply = TASKS["segmentation"].parameters, TASKS["segmentation"].reply
ClassifyParameters, ClassifyReply = TASKS["classification"].parameters, TASKS["classification"].reply


def task_of(served: ServedModel) -> Task:
    image_verb(served)
    return TASKS[served.task.name]


@dataclass(frozen=True)
class Order:
    served: ServedModel
    task: Task
    decoder: Decoder
    format: str
    settings: ServerSettings

    @classmethod
    def of(cls, served: ServedModel, task: Task, parameters: ImageQuery, settings: ServerSettings) -> "Order":
        decoder = decoder_for(served, task.verb, parameters)
        return cls(served, task_of(served), decoder, parameters.format, settings)

    def jobs(self, upload: Upload, ticket: Deadline) -> list["PictureJob"]:
        return [PictureJob(self, upload, index, ticket) for index in range(len(upload.pictures))]


class Job(InferenceJob[Answer]):
    def __init__(self, ticket: Deadline, unpacking_ms: float = 0) -> None:
        super().__init__(ticket, unpacking_ms)
        self.ticket = ticket


class _WrappedJob(Job):
    def __init__(self, job: AnyJob, to_answer: Callable[[Any], Answer]) -> None:
        super().__init__(job.deadline)
        self._job, self._to_answer = job, to_answer
        self.watch, self.batch_key, self.rows = job.watch, job.batch_key, job.rows

    def prepare(self) -> Tensors:
        return self._job.prepare()

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        return self._job.infer(batch)

    def finish(self, outputs: Tensors) -> Answer:
        return self._to_answer(self._job.finish(outputs))


class PictureJob(_WrappedJob):
    def __init__(self, order: Order, upload: Upload, index: int, ticket: Deadline) -> None:
        image, ms = upload.pictures[index], upload.unpacking_ms / len(upload.pictures)
        job = ImageJob(order.served, image, order.decoder, order.format, order.settings, ticket, ms)
        super().__init__(job, lambda content: Answer(content, media_types(order.served.task)[order.format]))


class TensorJob(_WrappedJob):
    def __init__(
        self, request: InferRequest, ticket: Deadline, parsing_ms: float, served: ServedModel
    ) -> None:
        super().__init__(make_job(request, ticket, parsing_ms, served), lambda pair: _tensor_answer(*pair))


def _tensor_answer(body: bytes, json_length: int | None) -> Answer:
    if json_length is None:
        return Answer(body)
    return Answer(body, "application/octet-stream", {HEADER_LENGTH: str(json_length)})


def write_reply(
    fields: dict[str, Any], header: InferHeader, outputs: Tensors, labels: Sequence[str], *, batched: bool
) -> Answer:
    return _tensor_answer(*encode_reply(fields, header, outputs, labels, batched=batched))


def _upload(content_type: str, found: bytes | list[bytes], ms: float = 0) -> Upload:
    return Upload(found if isinstance(found, list) else [found], content_type, isinstance(found, list), ms)


def unpack(body: bytes, content_type: str) -> Upload:
    return _upload(content_type, extract_images(body, content_type))


async def unpacked(context: ServerContext, body: bytes, content_type: str) -> Upload:
    return _upload(content_type, *await unpack_body(context, body, content_type))


async def dispatch(
    context: ServerContext,
    target: tuple[str, str | None],
    make_jobs: Callable[[ServedModel], Sequence[Job]],
    client_gone: Callable[[], Awaitable[object]],
    *,
    tensors: bool = False,
) -> Outcome:
    served = context.repository.find(*target)  # run_jobs finds it again before it first yields.
    jobs = await run_jobs(context, target, make_jobs, client_gone, tensors=tensors)
    slowest = max((job.watch.timing_ms for job in jobs), key=lambda timing_ms: timing_ms["total"])
    return Outcome(served, [job.future.result() for job in jobs], slowest)


def model_reply(answer: Answer, outcome: Outcome) -> Response:
    headers = model_headers(outcome.served, outcome.timing_ms) | answer.headers
    if isinstance(answer.content, dict):
        return json_reply(answer.content, headers=headers)
    return Response(answer.content, headers=headers, media_type=answer.media_type)
