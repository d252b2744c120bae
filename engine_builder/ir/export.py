"""Serialize a graph to ONNX without keeping a second copy of its weights in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper

from engine_builder.ir.edit import STANDARD_DOMAINS, all_nodes
from quantrt.errors import InputError
from quantrt.tensors import FREE, Tensors, TensorSpec

# Shapes, axes and the like are smaller than this, and shape inference has to see them.
_LARGE_ELEMENTS = 2048
_PROTOBUF_LIMIT_BYTES = 2**31 - 1
_MODEL_GRAPH_TAG, _GRAPH_INITIALIZER_TAG = b"\x3a", b"\x2a"


def onnx_type(dtype: Any) -> int:
    """Convert a dtype to its ONNX number. graphsurgeon already uses the number for types NumPy lacks."""
    return dtype if isinstance(dtype, int) else int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def tensor_spec(tensor: gs.Tensor) -> TensorSpec:
    shape = tuple(size if isinstance(size, int) and size > 0 else FREE for size in tensor.shape or ())
    return TensorSpec(
        name=tensor.name, dtype=helper.tensor_dtype_to_np_dtype(onnx_type(tensor.dtype)).name, shape=shape
    )


def skeleton(graph: gs.Graph, outputs: Sequence[str] = ()) -> tuple[onnx.ModelProto, Tensors]:
    """Export a model whose large constants are extra inputs, and return it with their values.

    `outputs` names intermediate tensors to add as graph outputs.
    """
    model, large = _bare_model(graph, outputs), {}
    for name, values in _constants(graph).items():
        if values.size > _LARGE_ELEMENTS and values.dtype.kind in "fiu":
            large[name] = values
            model.graph.input.append(
                helper.make_tensor_value_info(name, onnx_type(values.dtype), values.shape)
            )
        else:
            model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model, large


def serialize(graph: gs.Graph, outputs: Sequence[str] = ()) -> bytes:
    """Serialize the graph, adding the tensors named in `outputs` as graph outputs."""
    return b"".join(_chunks(graph, outputs))


def graph_digest(graph: gs.Graph) -> str:
    """Compute the SHA-256 of the serialized graph."""
    digest = hashlib.sha256()
    for chunk in _chunks(graph, ()):
        digest.update(chunk)
    return digest.hexdigest()


def write_model(graph: gs.Graph, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(_chunks(graph, ()))


def _chunks(graph: gs.Graph, outputs: Sequence[str]) -> Iterator[bytes]:
    """Yield the model's bytes, one initializer at a time. Protobuf accepts fields in any order."""
    model, constants = _bare_model(graph, outputs), _constants(graph)
    body = model.graph.SerializeToString()
    model.ClearField("graph")
    size = len(body) + sum(map(len, _initializer_fields(constants)))
    if size > _PROTOBUF_LIMIT_BYTES:
        raise InputError("The model's float weights exceed 2 GiB, which is the limit of one ONNX file.")
    yield model.SerializeToString() + _MODEL_GRAPH_TAG + _varint(size) + body
    yield from _initializer_fields(constants)


def _initializer_fields(constants: Tensors) -> Iterator[bytes]:
    for name, values in constants.items():
        data = numpy_helper.from_array(values, name).SerializeToString()
        yield _GRAPH_INITIALIZER_TAG + _varint(len(data))
        yield data


def _varint(number: int) -> bytes:
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes((number >> shift) & 0x7F | (0x80 if shift != shifts[-1] else 0) for shift in shifts)


def _constants(graph: gs.Graph) -> Tensors:
    return {t.name: t.values for node in all_nodes(graph) for t in node.inputs if isinstance(t, gs.Constant)}


def _bare_model(graph: gs.Graph, outputs: Sequence[str]) -> onnx.ModelProto:
    used = {node.domain for node in all_nodes(graph)} - set(STANDARD_DOMAINS)
    versions = {entry.domain: entry.version for entry in graph.import_domains or ()}
    standard = helper.make_opsetid("", graph.opset)
    model = helper.make_model(
        _graph_proto(graph),
        opset_imports=[
            standard,
            *(helper.make_opsetid(name, versions.get(name, 1)) for name in sorted(used)),
        ],
        ir_version=max(helper.find_min_ir_version_for([standard], ignore_unknown=True), 7),
        producer_name="quantrt",
    )
    known = {tensor.name for tensor in graph.outputs}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in dict.fromkeys(outputs) if n not in known)
    return model


def _graph_proto(graph: gs.Graph) -> onnx.GraphProto:
    return helper.make_graph(
        [node_proto(node) for node in graph.nodes],
        graph.name or "model",
        [_value_info(tensor) for tensor in graph.inputs],
        [_value_info(tensor) for tensor in graph.outputs],
    )


def node_proto(node: gs.Node) -> onnx.NodeProto:
    domain = None if node.domain in STANDARD_DOMAINS else node.domain
    inputs, outputs = [t.name for t in node.inputs], [t.name for t in node.outputs]
    proto = helper.make_node(node.op, inputs, outputs, node.name, domain=domain)
    for name, value in sorted(node.attrs.items()):
        if isinstance(value, gs.Graph):
            value = _graph_proto(value)
        elif isinstance(value, gs.Constant):
            value = numpy_helper.from_array(value.values)
        empty = isinstance(value, list) and not value
        proto.attribute.append(
            helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if empty else None)
        )
    return proto


def _value_info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    if getattr(tensor, "type", None) == "sequence_type":
        return helper.make_tensor_sequence_value_info(tensor.name, onnx_type(tensor.dtype), tensor.shape)
    return helper.make_tensor_value_info(tensor.name, onnx_type(tensor.dtype), tensor.shape)
