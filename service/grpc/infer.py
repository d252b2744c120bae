"""One inference over gRPC: from a `ModelInferRequest`, through the scheduler, to the response's bytes."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from quantrt.errors import InputError
from quantrt.tensors import Tensors
from service.context import ServerContext, check_queue, run_jobs, start_deadline
from service.grpc.messages import field_header, message_class
from service.models.jobs import TensorJob
from service.models.served import ServedModel
from service.routes.kserve.protocol import (
    InferHeader,
    InferRequest,
    check_outputs,
    read_inputs,
    select_outputs,
    tensor_bytes,
    validate_header,
)

_MAX_TENSORS = 256
_RAW_OUTPUT_CONTENTS, _INFER_RESPONSE = 6, 2
# Triton marks the last response to each request of a stream, and perf_analyzer waits for that.
_FINAL = [{"key": "triton_final_response", "value": {"bool_param": True}}]


async def infer(context: ServerContext, message: Any, raw: Sequence[memoryview], *, streamed: bool) -> bytes:
    """Return a serialized `ModelInferResponse`, inside a `ModelStreamInferResponse` if `streamed`.

    `raw` is the request's `raw_input_contents`.
    """
    target, started = (message.model_name, message.model_version or None), time.perf_counter()
    check_queue(context, context.repository.find(*target), tensors=True)
    # Bytes need no parsing, and lists of numbers would hold up the event loop.
    request = _read(message, raw) if raw else await context.in_pool(partial(_read, message, raw))
    deadline = start_deadline(context, request.header.parameters.timeout / 1e6)
    parsing_ms = 1000 * (time.perf_counter() - started)

    def make_jobs(served: ServedModel) -> list[TensorJob[bytes]]:
        check_outputs(request.header, served.model.bundle.manifest.outputs)
        encode = partial(_encode, served, request.header, streamed)
        return [TensorJob(served, request.feeds, encode, deadline, parsing_ms)]

    # gRPC cancels the call's task when the client leaves, so no event has to say so.
    (job,) = await run_jobs(context, target, make_jobs, asyncio.Event().wait, tensors=True)
    return job.future.result()


def _read(message: Any, raw: Sequence[memoryview]) -> InferRequest:
    inputs = message.inputs
    if max(len(inputs), len(message.outputs)) > _MAX_TENSORS:
        raise InputError(f"A request may have at most {_MAX_TENSORS} inputs and outputs.")
    if raw and (len(raw) != len(inputs) or any(tensor.contents.ListFields() for tensor in inputs)):
        raise InputError("Give raw_input_contents one entry for each input, or use contents for all inputs.")
    blobs = [raw[index] if raw else None for index in range(len(inputs))]
    fields = {
        "id": message.id,
        "parameters": _parameters(message.parameters),
        "inputs": [_input(tensor, blob) for tensor, blob in zip(inputs, blobs, strict=True)],
        "outputs": [{"name": one.name, "parameters": _parameters(one.parameters)} for one in message.outputs],
    }
    return read_inputs(validate_header(fields), blobs)


def _input(tensor: Any, blob: memoryview | None) -> dict[str, Any]:
    size = None if blob is None else len(blob)
    lists = [list(values) for _, values in tensor.contents.ListFields()]
    if blob is None and len(lists) != 1 and "shared_memory_region" not in _parameters(tensor.parameters):
        raise InputError(f"The input '{tensor.name[:80]}' needs raw_input_contents, or one list in contents.")
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(tensor.shape),
        "parameters": _parameters(tensor.parameters) | {"binary_data_size": size},
        "data": lists[0] if lists else None,
    }


def _parameters(entries: Iterable[Any]) -> dict[str, Any]:
    """A parameter whose value is zero, false or empty is left out, as if it had not been given."""
    return {entry.key: value for entry in entries for _, value in entry.value.ListFields()}


def _encode(served: ServedModel, header: InferHeader, streamed: bool, outputs: Tensors) -> bytes:
    spec = served.model.bundle.manifest.spec
    selected = list(
        select_outputs(header, outputs, spec.labels if spec else [], batched=served.joins_tensors)
    )
    response = message_class("ModelInferResponse")(
        model_name=served.name,
        model_version=served.location.number,
        id=header.id,
        parameters=_FINAL if streamed else [],
        outputs=[entry for _, entry, _ in selected],
    )
    parts = [response.SerializeToString()]
    for _, _, values in selected:
        blob = tensor_bytes(values)
        parts += [field_header(_RAW_OUTPUT_CONTENTS, len(blob)), blob]
    if streamed:
        parts.insert(0, field_header(_INFER_RESPONSE, sum(map(len, parts))))
    return b"".join(parts)
