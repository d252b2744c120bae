"""Repair malformed Q/DQ nodes, and reject quantization that cannot be normalized."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, optional_input, producer, values_of
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, WEIGHTED, output_channel_axis
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.tensors import Array, show_shape

_SCALE_ARITHMETIC = ("Div", "Mul", "Max", "Min", "Abs", "Neg", "Identity")


def usable(scale: Array) -> Array:
    """Return a mask of the finite, non-zero scales. A negative scale only flips the sign."""
    return np.asarray(np.isfinite(scale) & (np.abs(scale.astype(np.float32)) >= np.finfo(np.float32).tiny))


def repair_scale_reductions(graph: gs.Graph) -> list[str]:
    """Make per-channel weight scales reduce over all axes but Q's. Mutates `graph`.

    tf2onnx transposes the kernel and moves Q's axis, but leaves the reductions as they were. The result
    matches the trained model exactly.
    """
    editor, repaired = Editor(graph), []
    for node in graph.nodes:
        if node.op != QUANTIZE or (weights := values_of(node.inputs[0])) is None or weights.ndim < 2:
            continue
        wanted = [axis for axis in range(weights.ndim) if axis != node.attrs.get("axis", 1) % weights.ndim]
        for reduction in _reductions_behind(node.inputs[1]):
            given = reduction.attrs.get("axes", values_of(optional_input(reduction, 1)))
            axes = sorted(int(axis) % weights.ndim for axis in (() if given is None else given))
            reduced = values_of(reduction.inputs[0])
            of_the_weights = reduced is not None and np.array_equal(reduced, weights)
            if len(axes) != len(wanted) or axes == wanted or not of_the_weights:
                continue
            if "axes" in reduction.attrs:
                reduction.attrs["axes"] = wanted
            else:
                editor.set_values(reduction, 1, np.array(wanted, np.int64))
            repaired.append(reduction.name)
    return repaired


def _reductions_behind(tensor: gs.Tensor, depth: int = 6) -> list[gs.Node]:
    maker = producer(tensor)
    if maker is not None and maker.op in ("ReduceMin", "ReduceMax"):
        return [maker]
    if maker is None or maker.op not in _SCALE_ARITHMETIC or not depth:
        return []
    return [node for operand in maker.inputs for node in _reductions_behind(operand, depth - 1)]


def repair_parameters(graph: gs.Graph) -> list[str]:
    """Fix a missing or invalid axis, a mismatched zero point shape or a vendor domain.

    Exact. Mutates `graph`.
    """
    editor, repaired = Editor(graph), []
    for node in graph.nodes:
        if node.op not in (QUANTIZE, DEQUANTIZE):
            continue
        before = (node.domain or "", node.attrs.get("axis"), [tensor.shape for tensor in node.inputs])
        node.domain = None
        scale, zero = values_of(node.inputs[1]), values_of(optional_input(node, 2))
        if scale is not None and not node.attrs.get("block_size"):
            if zero is not None and zero.shape != scale.shape and 1 in (zero.size, scale.size):
                shape = (max(zero.size, scale.size),) if zero.size != scale.size else ()
                editor.set_values(node, 1, np.resize(scale, shape))
                editor.set_values(node, 2, np.resize(zero, shape))
            if node.inputs[1].values.size > 1:
                node.attrs["axis"] = _channel_axis(graph, node)
        if before != ("", node.attrs.get("axis"), [tensor.shape for tensor in node.inputs]):
            repaired.append(node.name)
    return repaired


def _channel_axis(graph: gs.Graph, node: gs.Node) -> int:
    channels, weights = node.inputs[1].values.size, _constant_behind(node.inputs[0])
    shape = None if weights is None else weights.shape
    # Before opset 13 there was no axis, so ONNX's default of 1 says nothing.
    declared = node.attrs.get("axis", 1 if graph.opset >= 13 or shape is None else None)
    if shape is None:
        return int(declared)
    fitting = [axis for axis, size in enumerate(shape) if size == channels]
    layer = _layer_after(node)
    usual = None if layer is None else output_channel_axis(layer, len(shape))
    if declared is not None and (declared in fitting or declared + len(shape) in fitting):
        open_question = "axis" not in node.attrs and usual in fitting and usual != declared
        return (
            _likelier_axis(node, int(declared), usual)
            if open_question and usual is not None
            else int(declared)
        )
    if usual is not None and usual in fitting:
        return usual
    if len(fitting) != 1:
        raise InputError(
            f"{node.op} '{node.name}' has {channels} scales for a tensor of {show_shape(shape)}, and no axis "
            "is clearly theirs. Export the model again at opset 13 or later, or with per-tensor scales."
        )
    return fitting[0]


def _likelier_axis(node: gs.Node, default: int, usual: int) -> int:
    """Choose between two axes that fit: ONNX's default, unless the weights match `usual` better."""
    weights, scale = _constant_behind(node.inputs[0]), node.inputs[1].values.astype(np.float64)
    if weights is not None and weights.dtype.kind == "f" and usable(scale).all():
        peaks = [
            np.abs(np.moveaxis(weights, axis, 0)).reshape(scale.size, -1).max(axis=1)
            for axis in (default, usual)
        ]
        spreads = [np.std(np.log(own / np.abs(scale) + 1e-30)) for own in peaks]
        return usual if spreads[1] < 0.25 * spreads[0] else default
    warn(f"'{node.name}' has no axis. It is read as {default}, as ONNX says; its layer's is {usual}.")
    return default


def _constant_behind(tensor: gs.Tensor) -> Array | None:
    while (maker := producer(tensor)) is not None and maker.op in (QUANTIZE, "Cast", "Clip"):
        tensor = maker.inputs[0]
    return values_of(tensor)


def _layer_after(node: gs.Node) -> gs.Node | None:
    while node.op in (QUANTIZE, DEQUANTIZE, "Cast", "Clip") and node.outputs[0].outputs:
        node = node.outputs[0].outputs[0]
    return node if node.op in WEIGHTED else None


def refuse_unreadable(graph: gs.Graph) -> None:
    """Raise for FP8 or FP4 quantization, and for quantization inside control flow."""
    for node in graph.nodes:
        if node.op in (QUANTIZE, DEQUANTIZE) and _has_float_codes(node):
            raise InputError(
                f"{node.op} '{node.name}' quantizes to FP8 or FP4, which has no INT8 form. "
                "Build from the float model instead."
            )
        for body in node.subgraphs(recursive=True):
            inner = next((inner for inner in body.nodes if is_quantization(inner)), None)
            if inner is not None:
                raise InputError(
                    f"{inner.op} '{inner.name}' is inside {node.op} '{node.name}', where quantization "
                    "cannot be normalized. Export the model without that control flow, or its body in float."
                )


def _has_float_codes(node: gs.Node) -> bool:
    codes = [values_of(optional_input(node, 2)), values_of(node.inputs[0]) if node.op == DEQUANTIZE else None]
    declared = node.attrs.get("output_dtype") if node.op == QUANTIZE else None
    names = [values.dtype.name for values in codes if values is not None]
    return any("float" in name.lower() for name in (*names, onnx.TensorProto.DataType.Name(declared or 0)))


def is_quantization(node: gs.Node) -> bool:
    words = ("QLinear", "Integer", "Quant", "quantize", "NBits", "QOrdered")
    return node.op in ("QGemm", "QAttention") or any(word in node.op for word in words)
