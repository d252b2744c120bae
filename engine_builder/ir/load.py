"""Load and validate an ONNX file as a graphsurgeon graph, and convert a graph to a newer opset."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.version_converter
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from engine_builder.ir.edit import STANDARD_DOMAINS, all_nodes, detach, tidy, unique_name
from engine_builder.ir.export import skeleton
from engine_builder.ir.functions import inline_functions
from quantrt.errors import InputError

gs.logger.G_LOGGER.severity = gs.logger.G_LOGGER.ERROR  # Its warnings would land in --json output.

MAX_MODEL_BYTES = 2**31
_EXPORT_FIRST = "Export it to ONNX first."
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer", "Fetch the model with 'git lfs pull'."),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", _EXPORT_FIRST),
    (0, b"\x80\x02", "a Python pickle", _EXPORT_FIRST),
    (0, b"\x89HDF", "a Keras file", _EXPORT_FIRST),
    (4, b"TFL3", "a TensorFlow Lite file", "Convert it with tf2onnx first."),
    (1, b"trt", "a TensorRT engine", "Pass the ONNX file that it was built from."),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first."),
    (0, b"<", "a web page", "Download the file itself, not the page that shows it."),
)
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def load_graph(path: Path) -> gs.Graph:
    """Load an ONNX file as a validated graph."""
    return to_graph(read_model(path))


def read_model(path: Path) -> onnx.ModelProto:
    """Read an ONNX file with its external data. For a file in another format, the error names it."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
        for offset, magic, kind, fix in _OTHER_FORMATS:
            if head.startswith(magic, offset):
                raise InputError(f"'{path}' is not an ONNX model but {kind}. {fix}")
        _check_size(path, path.stat().st_size)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"Cannot read the model '{path}': {error.strerror}. Pass an ONNX file.") from error
    except DecodeError:
        model = onnx.ModelProto()
    # The opset list is written last, so a file that was cut between two fields lacks it.
    if not (model.graph.output and model.opset_import):
        cut_off = head.startswith(b"\x08")
        cause = "is empty" if not head else "is cut off or damaged" if cut_off else "is not an ONNX model"
        raise InputError(f"'{path}' {cause}. Copy or export the ONNX file again.")
    if not all(isinstance(text, str) for text in _names(model)):  # Protobuf gives bytes for broken UTF-8.
        raise InputError(
            f"'{path}' is damaged: a name in it is not text. Copy or export the ONNX file again."
        )
    _check_size(path, sum(map(_declared_bytes, model.graph.initializer)))
    _load_external_data(model, path)
    return model


def _declared_bytes(tensor: onnx.TensorProto) -> int:
    """Return the size of a tensor without reading it. One of an unknown type is reported later."""
    known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
    return (
        math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        if known
        else 0
    )


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes >= MAX_MODEL_BYTES:
        raise InputError(
            f"The weights of '{path}' take {size_bytes / 2**30:.1f} GiB, and the limit is 2 GiB, "
            "the most that one ONNX file holds. Use a smaller model, or split it."
        )


def _names(model: onnx.ModelProto) -> Iterator[object]:
    graph = model.graph
    yield from (graph.name, *(entry.domain for entry in model.opset_import))
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)
    for info in (*graph.input, *graph.output):
        yield from (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim))


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    for tensor in model.graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
            if not (path.parent / location).is_file():
                raise InputError(
                    f"'{path}' keeps its weights in the external data file '{location}', which is missing. "
                    "Put that file in the same folder as the model."
                )
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"Cannot read the external data of '{path}': {error}. Copy the whole data file beside the model."
        ) from error


def to_graph(model: onnx.ModelProto) -> gs.Graph:
    """Convert a model to a validated graph.

    Inlines functions, turns Constant nodes into constants, makes names unique, sorts the nodes and removes
    dead ones.
    """
    if model.functions:
        model = inline_functions(model)
    try:
        graph = gs.import_onnx(model)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"The model is damaged ({error}). Copy or export the ONNX file again.") from error
    # Anything that still points into the message would keep all of it in memory.
    graph.import_domains = [onnx.helper.make_opsetid(o.domain, o.version) for o in model.opset_import]
    for node in all_nodes(graph):
        _absorb_constant_node(node)
    _load_values(graph)
    _give_outputs_a_producer(graph)
    _make_names_unique(graph)
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        if tensor.name and len(tensor.inputs) > 1:
            raise InputError(
                f"The tensor '{tensor.name}' is written by several nodes. Export the model again."
            )
    tidy(graph)
    _check_connections(graph, {id(tensor) for tensor in graph.inputs})
    for tensor in graph.inputs:
        if tensor.dtype is None or tensor.shape is None or tensor.type != "tensor_type":
            raise InputError(
                f"The input '{tensor.name}' is not a tensor of known type and rank. Export it as one."
            )
    return graph


def _absorb_constant_node(node: gs.Node) -> None:
    if node.op != "Constant" or node.domain not in STANDARD_DOMAINS or len(node.attrs) != 1:
        return
    ((kind, value),) = node.attrs.items()
    if isinstance(value, gs.Constant) or kind in _CONSTANT_TYPES:
        values = _read(value) if isinstance(value, gs.Constant) else np.array(value, _CONSTANT_TYPES[kind])
        output = node.outputs[0]
        detach(node)
        output.to_constant(values)


def _load_values(graph: gs.Graph) -> None:
    for node in all_nodes(graph):
        for tensor in (*node.inputs, *node.attrs.values()):
            if isinstance(tensor, gs.Constant):
                tensor.values = _read(tensor)


def _read(constant: gs.Constant) -> np.ndarray:
    # graphsurgeon's own reader copies twice and warns about 4-bit types.
    proto = getattr(constant._values, "tensor", None)
    try:
        return (
            numpy_helper.to_array(proto)
            if isinstance(proto, onnx.TensorProto)
            else np.asarray(constant.values)
        )
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"The constant '{constant.name}' is damaged ({error}). Export the model again."
        ) from error


def _give_outputs_a_producer(graph: gs.Graph) -> None:
    """Insert an Identity before each graph output that is a constant."""
    for index, output in enumerate(graph.outputs):
        if isinstance(output, gs.Constant):
            output.values = _read(output)
            graph.outputs[index] = result = gs.Variable(output.name, output.dtype, output.shape)
            output.name += "/value"
            graph.nodes.append(gs.Node("Identity", inputs=[output], outputs=[result]))
    for body in graph.subgraphs():
        _give_outputs_a_producer(body)


def _make_names_unique(graph: gs.Graph) -> None:
    node_names: set[str] = set()
    tensor_names = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    seen = {id(tensor) for tensor in (*graph.inputs, *graph.outputs)}
    for node in all_nodes(graph):
        if node.outputs:
            node.name = unique_name(node.name or f"{node.op}_{node.outputs[0].name}", node_names)
        for tensor in (*node.inputs, *node.outputs):
            if tensor.name and id(tensor) not in seen:
                seen.add(id(tensor))
                tensor.name = unique_name(tensor.name, tensor_names)


def _check_connections(graph: gs.Graph, inputs: set[int]) -> None:
    for node in graph.nodes:
        for body in node.subgraphs():
            _check_connections(body, inputs | {id(tensor) for tensor in body.inputs})
    for tensor in (*(t for node in graph.nodes for t in node.inputs), *graph.outputs):
        given = not tensor.name or isinstance(tensor, gs.Constant) or id(tensor) in inputs
        if not given and not tensor.inputs:
            raise InputError(
                f"The graph uses the tensor '{tensor.name}', but no node, input or initializer defines it. "
                "Export the model again."
            )


def convert_opset(graph: gs.Graph, opset: int) -> gs.Graph:
    """Return a copy at `opset` or later, using ONNX's version converter. Exact. Keeps names."""
    if graph.opset >= opset:
        return graph.copy()
    model, weights = skeleton(graph)
    for info in model.graph.output:  # A wrongly declared shape would stop the converter's inference.
        info.type.tensor_type.ClearField("shape")
    try:
        raised = to_graph(onnx.version_converter.convert_version(model, opset))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"ONNX cannot convert the graph to opset {opset} ({error})") from error
    for tensor in raised.inputs:
        if tensor.name in weights:
            tensor.to_constant(weights[tensor.name])
    raised.inputs = [tensor for tensor in raised.inputs if tensor.name not in weights]
    for old, new in zip(graph.outputs, raised.outputs, strict=True):
        new.shape = old.shape
    return raised
