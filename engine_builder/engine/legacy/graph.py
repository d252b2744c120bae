"""Convert a bundle's graph to one that an old TensorRT can parse."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.checks.findings import Severity
from engine_builder.checks.support import check_operators
from engine_builder.checks.survey import Survey
from engine_builder.checks.targets import LIMITS, Target
from engine_builder.engine.legacy.opset import lower_for
from engine_builder.ir.edit import detach, optional_input, producer, tidy, values_of
from engine_builder.ir.export import skeleton, tensor_spec
from engine_builder.ir.fold import fold_constants
from engine_builder.ir.operators import DEQUANTIZE
from engine_builder.ir.run import Runner
from engine_builder.ir.sqnr import Agreement
from quantrt.errors import InputError
from quantrt.tensors import Tensors

_CODES = ("uint8", "int8")
_SAME_DB, _SAME_SHARE = 30, 0.99
_COORDINATES = "coordinate_transformation_mode"
# What the 7.1 parser takes: (nearest, sizes are given) -> coordinate modes.
_RESIZES_OF_7 = {
    (True, True): ("asymmetric", "align_corners"),
    (True, False): ("asymmetric",),
    (False, True): ("half_pixel", "pytorch_half_pixel", "align_corners"),
    (False, False): ("half_pixel", "pytorch_half_pixel", "asymmetric"),
}


def graph_for(target: Target, source: gs.Graph, feeds: Tensors) -> gs.Graph:
    """Return a copy of `source` for `target`, with shapes fixed to those of `feeds`.

    Raises InputError if the target cannot parse it, or if its outputs would change.
    """
    limits, graph, wanted = LIMITS[target], source.copy(), Runner(source)(feeds)
    for tensor in (*graph.inputs, *graph.outputs):
        tensor.shape = list({**wanted, **feeds}[tensor.name].shape)
    if limits.tensorrt < (8, 5):
        _make_boundary_float(graph)
    feeds = {spec.name: feeds[spec.name].astype(spec.dtype) for spec in map(tensor_spec, graph.inputs)}
    _fold_sizes(graph, feeds)
    lower_for(graph, limits, feeds)
    problem = _problem(graph, target)
    if problem is None:
        found = Runner(graph)(feeds)
        differing = (
            n for n in wanted if not Agreement.of(wanted[n], found[n]).reaches(_SAME_DB, _SAME_SHARE)
        )
        problem = next((f"its output '{name}' would change" for name in differing), None)
    if problem is not None:
        raise InputError(
            f"This model cannot be written for {limits.title}: {problem}.\n"
            "Export it without that operator or setting, or choose a newer --target."
        )
    return graph


def _make_boundary_float(graph: gs.Graph) -> None:
    """8-bit and FP16 inputs and outputs -> float32 with the same values. uint8 came with TensorRT 8.5."""
    for tensor in graph.inputs:
        if tensor_spec(tensor).dtype in (*_CODES, "float16"):
            tensor.dtype = np.dtype(np.float32)
            for node in [node for node in tensor.outputs if node.op in ("Cast", DEQUANTIZE)]:
                node.op, node.attrs, node.inputs = "Identity", {}, [tensor]
    for tensor in graph.outputs:
        maker = producer(tensor)
        if tensor_spec(tensor).dtype in (*_CODES, "float16") and maker is not None and maker.op == "Cast":
            tensor.dtype = np.dtype(np.float32)
            maker.attrs["to"] = onnx.TensorProto.FLOAT
        elif tensor_spec(tensor).dtype == "int8" and maker is not None and maker.op == "QuantizeLinear":
            tensor.dtype = np.dtype(np.float32)  # Its scale is one: it only saturates whole numbers.
            ends = [gs.Constant(f"{maker.name}/{end}", np.array(end, np.float32)) for end in (-128, 127)]
            maker.op, maker.attrs, maker.inputs = "Clip", {}, [maker.inputs[0], *ends]


def _fold_sizes(graph: gs.Graph, feeds: Tensors) -> None:
    """Fold Shape and Size nodes to constants, which old parsers require for most operands."""
    varying = any(node.op in ("NonMaxSuppression", "NonZero") for node in graph.nodes)
    sizes = [node.outputs[0] for node in graph.nodes if node.op in ("Shape", "Size") and not varying]
    sizes = [tensor for tensor in sizes if not any(tensor is output for output in graph.outputs)]
    values = Runner(graph, [tensor.name for tensor in sizes])(feeds)
    for tensor in sizes:
        detach(tensor.inputs[0])
        tensor.to_constant(values[tensor.name])
    tidy(graph)
    fold_constants(graph)


def _problem(graph: gs.Graph, target: Target) -> str | None:
    for hit in check_operators(Survey(graph, target)):
        if hit.severity == Severity.BLOCKED:
            return (
                f"its parser does not support {hit.detail or 'the setting'} at '{hit.node or 'the boundary'}'"
            )
    for node in graph.nodes if LIMITS[target].tensorrt < (8, 0) else ():
        if setting := _refused_by_7(node):
            return f"its parser does not support {node.op} with {setting} at '{node.name}'"
    try:
        onnx.checker.check_model(skeleton(graph)[0], full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return f"it has no form at opset {graph.opset} ({' '.join(str(error).split())[:300]})"
    return None


def _refused_by_7(node: gs.Node) -> str | None:
    if node.op == "Resize":
        kind = (node.attrs.get("mode", "nearest") == "nearest", optional_input(node, 3) is not None)
        mode = str(node.attrs.get(_COORDINATES, "half_pixel"))
        return None if mode in _RESIZES_OF_7[kind] else mode
    if node.op == "Pad":
        pads, fill = values_of(node.inputs[1]), values_of(optional_input(node, 2))
        if pads is None or pads.reshape(2, -1)[:, :-2].any() or (fill is not None and fill.any()):
            return "anything but zeros on the last two axes"
    return None
