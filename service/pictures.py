"""One image on its way through a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantrt.errors import InputError
from quantrt.runtime.model import Model
from quantrt.tensors import Array, Tensors
from quantrt.vision.decoders import Decoder
from quantrt.vision.draw import to_jpeg
from quantrt.vision.images import ImageError, Size, decode_scaled
from quantrt.vision.preprocess import frame
from quantrt.vision.results import draw
from service.jobs import Answer, Job, Ticket
from service.refusals import Cause, Refusal
from service.schemas import Parameters
from service.served import ServedModel
from service.settings import Settings
from service.tasks import TASKS, Task
from service.uploads import Upload, curl_hint


@dataclass(frozen=True)
class Order:
    """What a request wants of each of its images."""

    served: ServedModel
    task: Task
    decoder: Decoder
    format: str
    settings: Settings

    @classmethod
    def of(cls, served: ServedModel, task: Task, parameters: Parameters, settings: Settings) -> "Order":
        if task_of(served).verb != task.verb:
            raise InputError(f"'{served.name}' is a {served.model.task} model. Use POST {served.route}")
        overrides = parameters.model_dump(exclude={"format", "timeout_ms"}, exclude_defaults=True)
        if "classes" in overrides:
            overrides["classes"] = _class_ids(overrides["classes"], served.model)
        decoder = served.model.pipeline.decoder(**overrides)
        return cls(served, task_of(served), decoder, parameters.format, settings)

    def jobs(self, upload: Upload, ticket: Ticket) -> list["PictureJob"]:
        return [PictureJob(self, upload, index, ticket) for index in range(len(upload.pictures))]


def task_of(served: ServedModel) -> Task:
    if served.model.task is None:
        raise InputError(
            f"'{served.name}' has no decoder, so it takes no images. "
            "Rebuild it with --preset or --config, or send tensors to its /v2 route."
        )
    return TASKS[served.model.task]


def _class_ids(given: Sequence[str], model: Model) -> tuple[int, ...] | None:
    try:
        return model.pipeline.class_ids(given)
    except InputError as error:
        raise Refusal(Cause.BAD_PARAMETER, f"{error} /v1/models lists them.") from error


class PictureJob(Job):
    batch_key = "pictures"

    def __init__(self, order: Order, upload: Upload, index: int, ticket: Ticket) -> None:
        super().__init__(ticket, upload.unpacking_ms / len(upload.pictures))
        self._order = order
        self._model = order.served.model
        self._upload = upload
        self._index = index
        self._rgb: Array | None = None

    def prepare(self) -> Tensors:
        rgb, size_hw = self._decode()
        self.watch.lap("decode")
        feeds, framing = self._model.prepare(rgb)
        self._framing = framing if size_hw == rgb.shape[:2] else framing.for_size(size_hw)
        if self._order.format == "overlay":
            self._rgb = rgb
        self.watch.lap("preprocess")
        return feeds

    def infer(self, batch: Sequence[Tensors]) -> list[Tensors]:
        return self._model.infer(batch)

    def finish(self, outputs: Tensors) -> Answer:
        result = self._model.finish(outputs, self._framing, self._order.decoder)
        self.watch.lap("postprocess")
        answer = self._encode(result)
        timing_ms = self.stop_watch()
        if isinstance(answer.content, dict):
            height, width = self._framing.image_hw
            answer.content.update(
                image={"width": width, "height": height},
                model=self._model.name,
                version=self._order.served.version,
                backend=self._model.backend.name,
                timing_ms=timing_ms,
            )
        return answer

    def _decode(self) -> tuple[Array, Size]:
        settings, picture = self._order.settings, self._upload.pictures[self._index]
        scaled = settings.scaled_decode and self._order.format != "overlay"
        try:
            return decode_scaled(
                picture, int(1e6 * settings.max_megapixels), self._needed if scaled else None
            )
        except ImageError as error:
            which = f"Image {self._index + 1}: " if self._upload.several else ""
            raise ImageError(f"{which}{error}{curl_hint(picture, self._upload.content_type)}") from None

    def _needed(self, size_hw: Size) -> Size:
        return frame(size_hw, self._model.pipeline.spec.preprocess).content_hw

    def _encode(self, result: Any) -> Answer:
        labels = self._model.pipeline.spec.labels
        if self._rgb is not None:
            rgb, self._rgb = self._rgb, None
            return Answer(to_jpeg(draw(rgb, result, labels)), "image/jpeg")
        encoder = self._order.task.encoders.get(self._order.format)
        return encoder(result, labels) if encoder else Answer(result.to_dict(labels))
