"""Reading inference requests and writing replies: JSON, followed by the bytes of binary tensors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import orjson
from pydantic import BaseModel, Field, SkipValidation, ValidationError

from quantrt.errors import InputError, describe_invalid
from quantrt.files import decode_text
from quantrt.tensors import FREE, Array, Tensors, TensorSpec, show_shape

HEADER_LENGTH = "Inference-Header-Content-Length"
DATATYPES = {
    "BOOL": "bool",
    **{f"{kind}{bits}".upper(): f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "f": {int, float}}

_Count = Annotated[int, Field(ge=0, lt=2**31)]


class _Strict(BaseModel, strict=True):
    pass


class _TensorParameters(_Strict):
    binary_data_size: _Count | None = None
    binary_data: bool | None = None
    classification: Annotated[int, Field(ge=0, le=10_000)] = 0
    shared_memory_region: str | None = None


class _Input(_Strict):
    name: str
    datatype: str
    shape: list[_Count] = Field(max_length=16)
    parameters: _TensorParameters = _TensorParameters()
    data: SkipValidation[list[Any] | None] = None


class RequestedOutput(_Strict):
    name: str
    parameters: _TensorParameters = _TensorParameters()


class _Parameters(_Strict):
    binary_data_output: bool = False
    timeout: Annotated[int, Field(ge=0, lt=2**64)] = 0  # Microseconds.


class InferHeader(_Strict):
    id: str | None = None
    parameters: _Parameters = _Parameters()
    inputs: list[_Input] = Field(max_length=256)
    outputs: list[RequestedOutput] | None = Field(default=None, max_length=256)


@dataclass(frozen=True)
class InferRequest:
    header: InferHeader
    feeds: Tensors


def parse_request(body: bytes, header_length: str | None, inputs: Sequence[TensorSpec]) -> InferRequest:
    """Raise InputError for anything malformed. A declared shape alone never allocates memory."""
    split = _split_point(body, header_length)
    if split == 0 and header_length is not None:
        header = _header_for_bare_tensor(len(body), inputs)
    else:
        header = _parse_header(body[:split])
    blobs, rest = [], memoryview(body)[split:]
    for tensor in header.inputs:
        size = tensor.parameters.binary_data_size
        blobs.append(None if size is None else rest[:size])
        rest = rest[size or 0 :]
    request = read_inputs(header, blobs)
    if len(rest):
        raise InputError(f"{len(rest)} bytes follow the last tensor. Check each binary_data_size.")
    return request


def read_inputs(header: InferHeader, blobs: Sequence[memoryview | None]) -> InferRequest:
    """Make each input an array, from its bytes in `blobs` or else from its `data`."""
    feeds = {}
    for tensor, blob in zip(header.inputs, blobs, strict=True):
        if tensor.name in feeds:
            raise InputError(f"The input '{tensor.name[:80]}' is given twice.")
        feeds[tensor.name], tensor.data = _array(tensor, blob), None
    return InferRequest(header, feeds)


def check_outputs(header: InferHeader, outputs: Sequence[TensorSpec]) -> None:
    names = [output.name for output in outputs]
    wanted = [output.name for output in header.outputs or ()]
    if not set(wanted) <= set(names) or len(set(wanted)) < len(wanted):
        raise InputError(f"Ask for outputs once each, and only for the model's own: {', '.join(names)}.")


def _split_point(body: bytes, header_length: str | None) -> int:
    if header_length is None:
        return len(body)
    if not (header_length.isdecimal() and len(header_length) < 20 and int(header_length) <= len(body)):
        raise InputError(
            f"{HEADER_LENGTH} must be the length of the JSON, within the body's {len(body)} bytes."
        )
    return int(header_length)


def _parse_header(text: bytes) -> InferHeader:
    try:
        return validate_header(orjson.loads(decode_text(text)))
    except (orjson.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"The request is not valid JSON ({error}). Binary data needs {HEADER_LENGTH}."
        ) from None


def validate_header(fields: object) -> InferHeader:
    try:
        header = InferHeader.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"The request is invalid: {describe_invalid(error)}.") from None
    tensors: list[_Input | RequestedOutput] = [*header.inputs, *(header.outputs or ())]
    if any(tensor.parameters.shared_memory_region for tensor in tensors):
        raise InputError("Shared memory is not supported. Send the tensors in the body.")
    return header


def _header_for_bare_tensor(size: int, inputs: Sequence[TensorSpec]) -> InferHeader:
    if len(inputs) != 1 or inputs[0].shape[1:].count(FREE) > 1:
        raise InputError("A body with no JSON needs a model of one input with at most one free size.")
    (spec,) = inputs
    shape = [1, *spec.shape[1:]] if spec.shape.count(FREE) == 2 else list(spec.shape)
    free = size // max(1, abs(math.prod(shape)) * np.dtype(spec.dtype).itemsize)
    tensor = _Input(
        name=spec.name,
        datatype=datatype_of(spec.dtype),
        shape=[free if each == FREE else each for each in shape],
        parameters=_TensorParameters(binary_data_size=size),
    )
    return InferHeader(inputs=[tensor], parameters=_Parameters(binary_data_output=True))


def datatype_of(dtype: str) -> str:
    return next((name for name, own in DATATYPES.items() if own == dtype), "BYTES")


def _array(tensor: _Input, raw: memoryview | None) -> Array:
    what = f"The input '{tensor.name[:80]}'"
    if tensor.datatype not in DATATYPES:
        raise InputError(f"{what} has datatype '{tensor.datatype[:20]}'. Use one of: {', '.join(DATATYPES)}.")
    if (raw is None) == (tensor.data is None):
        raise InputError(f"{what} needs either data or parameters.binary_data_size.")
    dtype, count = np.dtype(DATATYPES[tensor.datatype]), math.prod(tensor.shape)
    if not count:
        raise InputError(f"{what} has the empty shape {show_shape(tensor.shape)}.")
    if raw is None:
        values = _from_json(tensor.data, dtype, what)
        if values.size != count:
            raise InputError(
                f"{what} has {values.size} values, but {show_shape(tensor.shape)} needs {count}."
            )
    elif not len(raw) == tensor.parameters.binary_data_size == count * dtype.itemsize:
        raise InputError(
            f"{what} needs {count * dtype.itemsize} bytes for {tensor.datatype} {show_shape(tensor.shape)}, "
            f"but declares {tensor.parameters.binary_data_size} and has {len(raw)}."
        )
    else:
        values = np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)
    return values.reshape(tensor.shape)


def _from_json(data: object, dtype: np.dtype[Any], what: str) -> Array:
    # As objects first: NumPy would pad every value to the length of one long string among them.
    try:
        values = np.array(data, object).ravel()
        allowed = _JSON_TYPES.get(dtype.kind, {int})
        if isinstance(data, list) and set(map(type, values)) <= allowed:
            with np.errstate(over="raise"):
                converted = values.astype(dtype)
            if dtype.kind == "f" or (converted == values).all():  # NumPy 1 wraps integers around.
                return converted
    except (ValueError, OverflowError, FloatingPointError, RuntimeError):
        pass
    raise InputError(f"{what} needs data that is a list, flat or evenly nested, of values that fit {dtype}.")


def encode_reply(
    fields: dict[str, Any], header: InferHeader, outputs: Tensors, labels: Sequence[str], *, batched: bool
) -> tuple[bytes, int | None]:
    """Return the body, and the length of its JSON part if binary tensors follow that."""
    entries: list[dict[str, Any]] = []
    blobs = []
    for wanted, entry, values in select_outputs(header, outputs, labels, batched=batched):
        own = wanted.parameters
        if header.parameters.binary_data_output if own.binary_data is None else own.binary_data:
            blobs.append(tensor_bytes(values))
            entries.append(entry | {"parameters": {"binary_data_size": len(blobs[-1])}})
        else:
            entries.append(entry | {"data": values.ravel().tolist()})
    echoed = {} if header.id is None else {"id": header.id}
    text = orjson.dumps({**fields, **echoed, "outputs": entries})
    if not blobs:
        return text, None
    return b"".join([text, *blobs]), len(text)


def select_outputs(
    header: InferHeader, outputs: Tensors, labels: Sequence[str], *, batched: bool
) -> Iterator[tuple[RequestedOutput, dict[str, Any], Array]]:
    """Yield each output that the request asks for, with its description and its values."""
    for wanted in header.outputs or [RequestedOutput(name=name) for name in outputs]:
        values = outputs[wanted.name]
        if count := wanted.parameters.classification:
            values = _top_classes(values, count, labels, batched=batched)
        entry = {"name": wanted.name, "datatype": datatype_of(values.dtype.name), "shape": values.shape}
        yield wanted, entry, values


def tensor_bytes(values: Array) -> bytes | memoryview:
    if values.dtype != object:
        return values.ravel().view(np.uint8).data
    texts = [str(text).encode() for text in values.ravel()]
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def _top_classes(values: Array, count: int, labels: Sequence[str], *, batched: bool) -> Array:
    """Triton's classification extension: the largest values, each as "value:index" or "value:index:label"."""
    rows = values.reshape(len(values) if batched else 1, -1).astype(np.float64)
    names = [f":{label}" for label in labels] if len(labels) == rows.shape[1] else None
    best = np.argsort(-rows, axis=1, kind="stable")[:, :count].tolist()
    texts = [
        [f"{row[index]:f}:{index}{names[index] if names else ''}" for index in indices]
        for row, indices in zip(rows, best, strict=True)
    ]
    return np.array(texts if batched else texts[0], object)
