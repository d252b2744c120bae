"""Store an alternative plan as its difference from the bundle's graphs, and restore it exactly.

The file is a gzipped ONNX model. A tensor that `model.onnx` or `float.onnx` also has is replaced by its hash.
Other INT8 weights are stored as the steps from the nearest such tensor's rounding, which are mostly zero.
"""

import gzip
import hashlib
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import numpy_helper

from engine_builder.ir.export import serialize
from engine_builder.ir.load import read_model
from engine_builder.ir.operators import QUANTIZE
from quantrt.bundle import ALTERNATIVES, FLOAT_MODEL, MODEL, PROBE, Bundle
from quantrt.bundle.manifest import AlternativePlan
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.tensors import Array

# A reference to anything smaller would save nothing.
_MIN_BYTES = 128
_COMPARED_VALUES = 256


def alternative_path(folder: Path, label: str) -> Path:
    return folder / ALTERNATIVES / f"{label}.diff.gz"


def write_alternative(graph: gs.Graph, folder: Path, label: str) -> str:
    """Add a Q/DQ graph to a bundle folder that already has its two graphs. Return the file's hash."""
    model, bases = onnx.load_from_string(serialize(graph)), _base_tensors(folder)
    scales = _weight_scales(model.graph)
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) < _MIN_BYTES:
            continue
        if (digest := _digest(tensor)) in bases:
            tensor.ClearField("raw_data")
            tensor.external_data.add(key="same", value=digest)
        elif tensor.name in scales:
            _store_steps(tensor, scales[tensor.name], bases)
    path = alternative_path(folder, label)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(model.SerializeToString(), compresslevel=6, mtime=0))
    return sha256_of(path)


def read_alternative(folder: Path, plan: AlternativePlan) -> onnx.ModelProto:
    """Restore the Q/DQ model that `write_alternative` was given."""
    path, fix = alternative_path(folder, plan.label), "Copy the whole bundle again, or rebuild it."
    if not path.is_file() or sha256_of(path) != plan.sha256:
        raise InputError(f"'{path}' is missing or is not the file that was built. {fix}")
    model, bases = onnx.load_from_string(gzip.decompress(path.read_bytes())), _base_tensors(folder)

    def stored_as(key: str) -> Iterator[tuple[onnx.TensorProto, Array]]:
        for tensor in model.graph.initializer:
            if tensor.external_data and tensor.external_data[0].key == key:
                digest = tensor.external_data.pop().value
                if digest not in bases:
                    raise InputError(f"'{folder / FLOAT_MODEL}' is missing or is not the one built. {fix}")
                yield tensor, bases[digest]

    for tensor, base in stored_as("same"):
        tensor.raw_data = base.tobytes()
    scales = _weight_scales(model.graph)
    for tensor, base in stored_as("near"):
        steps, scale = np.frombuffer(tensor.raw_data, np.int8).reshape(base.shape), scales[tensor.name]
        tensor.raw_data = _values(_codes(base, scale) + steps, scale).tobytes()
    return model


@contextmanager
def unpacked(bundle: Bundle) -> Iterator[Bundle]:
    """Yield `bundle`, or for one from `Bundle.with_alternative`, a temporary one with that plan's model."""
    manifest = bundle.manifest
    plan = next((one for one in manifest.alternatives if one.sha256 == manifest.model_sha256), None)
    if plan is None:
        yield bundle
        return
    with tempfile.TemporaryDirectory(prefix="quantrt-plan-") as name:
        Path(name, MODEL).write_bytes(read_alternative(bundle.path, plan).SerializeToString())
        for shared in (FLOAT_MODEL, PROBE):
            Path(name, shared).symlink_to((bundle.path / shared).absolute())
        yield Bundle(Path(name), manifest)


def _digest(tensor: onnx.TensorProto) -> str:
    header = f"{tensor.data_type}{list(tensor.dims)}".encode()
    return hashlib.sha256(header + tensor.raw_data).hexdigest()[:32]


def _base_tensors(folder: Path) -> dict[str, Array]:
    return {
        _digest(tensor): numpy_helper.to_array(tensor)
        for name in (MODEL, FLOAT_MODEL)
        for tensor in read_model(folder / name).graph.initializer
        if len(tensor.raw_data) >= _MIN_BYTES
    }


def _weight_scales(graph: onnx.GraphProto) -> dict[str, Array]:
    """Map each quantized constant to its scales, shaped to broadcast against it."""
    constants, scales = {tensor.name: tensor for tensor in graph.initializer}, {}
    for node in graph.node:
        if node.op_type == QUANTIZE and node.input[0] in constants:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
            shape = [-1 if index == axis else 1 for index in range(len(constants[node.input[0]].dims))]
            scales[node.input[0]] = numpy_helper.to_array(constants[node.input[1]]).reshape(shape)
    return scales


def _store_steps(tensor: onnx.TensorProto, scale: Array, bases: Mapping[str, Array]) -> None:
    values = numpy_helper.to_array(tensor)
    codes, start = _codes(values, scale), values.ravel()[:_COMPARED_VALUES]
    distances = {
        digest: np.abs(base.ravel()[:_COMPARED_VALUES] - start).sum()
        for digest, base in bases.items()
        if (base.shape, base.dtype) == (values.shape, values.dtype)
    }
    if distances and _values(codes, scale).tobytes() == tensor.raw_data:
        nearest = min(distances, key=distances.__getitem__)
        tensor.raw_data = (codes - _codes(bases[nearest], scale)).tobytes()  # Wraps, as the sum will.
        tensor.external_data.add(key="near", value=nearest)


def _codes(values: Array, scale: Array) -> Array:
    return np.asarray(np.rint(np.nan_to_num(values / scale)).clip(-128, 127), np.int8)


def _values(codes: Array, scale: Array) -> Array:
    return codes.astype(np.float32) * scale
