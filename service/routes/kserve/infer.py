"""`POST /v2/models/{name}/infer`, on the tensors of `model.onnx`."""

import time
import zlib
from functools import partial

from fastapi import FastAPI, Request, Response

from quantrt.errors import InputError
from service.context import ServerContext, check_queue, run_jobs, start_deadline
from service.http.replies import model_headers
from service.http.schemas import ERROR_REPLIES, JSON, model_paths
from service.models.jobs import TensorJob
from service.models.served import ServedModel
from service.routes.kserve.protocol import (
    HEADER_LENGTH,
    InferRequest,
    check_outputs,
    encode_reply,
    parse_request,
)
from service.scheduling.scheduler import Deadline

_SMALL_JSON_DIGITS = 4  # A header of under 10 kB is parsed sooner than a worker thread would wake.
_ANY_HEADER = 32 + zlib.MAX_WBITS  # gzip or zlib
_TENSOR = {
    "type": "object",
    "required": ["name", "datatype", "shape"],
    "properties": {
        "name": {"type": "string"},
        "datatype": {"type": "string", "examples": ["FP32"]},
        "shape": {"type": "array", "items": {"type": "integer"}},
        "data": {"type": "array", "items": {"type": "number"}},
    },
}
_REQUEST = {
    "type": "object",
    "required": ["inputs"],
    "properties": {"inputs": {"type": "array", "items": _TENSOR}},
}
_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _REQUEST}}}}


def add_infer_routes(app: FastAPI, context: ServerContext) -> None:
    async def infer(request: Request) -> Response:
        """Run on tensors, as JSON or with the binary extension."""
        return await _answer(context, request)

    for path, described in model_paths("/v2", "/infer"):
        app.post(path, tags=["KServe v2"], responses=ERROR_REPLIES, openapi_extra=_BODY | described)(infer)


async def _answer(context: ServerContext, request: Request) -> Response:
    target = request.path_params["name"], request.path_params.get("version")
    served = context.repository.find(*target)
    check_queue(context, served, tensors=True)
    length, encoding = request.headers.get(HEADER_LENGTH), request.headers.get("content-encoding", "").lower()
    async with context.bodies.read(request) as body:
        with context.bodies.account() as take:
            started = time.perf_counter()
            if encoding not in ("", "identity"):
                body = await context.in_pool(partial(_inflate, context, body, encoding))
                take(len(body))
            parse = partial(parse_request, body, length, served.model.bundle.manifest.inputs)
            quick = len(length or str(len(body))) <= _SMALL_JSON_DIGITS
            parsed = parse() if quick else await context.in_pool(parse)
            deadline = start_deadline(context, parsed.header.parameters.timeout / 1e6)
            job_for = partial(make_job, parsed, deadline, 1000 * (time.perf_counter() - started))
            (job,) = await run_jobs(
                context, target, lambda current: [job_for(current)], request.receive, tensors=True
            )
    content, json_length = job.future.result()
    headers = model_headers(job.served, job.watch.timing_ms)
    if json_length is None:
        return Response(content, headers=headers, media_type=JSON)
    headers[HEADER_LENGTH] = str(json_length)
    return Response(content, headers=headers, media_type="application/octet-stream")


def _inflate(context: ServerContext, body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise InputError(
            f"The Content-Encoding '{encoding[:20]}' is not supported. Use gzip, deflate or none."
        )
    inflater = zlib.decompressobj(_ANY_HEADER)
    try:
        inflated = inflater.decompress(body, context.settings.max_body_bytes + 1)
    except zlib.error as error:
        raise InputError(f"The body is not {encoding} data ({error}).") from None
    context.bodies.check_size(len(inflated))
    if not inflater.eof:
        raise InputError(f"The {encoding} body is cut off. Send it again.")
    return inflated


def make_job(
    request: InferRequest, deadline: Deadline, parsing_ms: float, served: ServedModel
) -> TensorJob[tuple[bytes, int | None]]:
    """Check the request against the model, and return a job whose result is that of `encode_reply`."""
    manifest = served.model.bundle.manifest
    fields = {"model_name": served.name, "model_version": served.location.number}
    labels = manifest.spec.labels if manifest.spec else []
    encode = partial(encode_reply, fields, request.header, labels=labels, batched=served.joins_tensors)
    job = TensorJob(served, request.feeds, encode, deadline, parsing_ms)
    check_outputs(request.header, manifest.outputs)
    return job
