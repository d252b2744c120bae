"""Work around ONNX Runtime bugs, so that a source model gives reliable reference outputs."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from engine_builder.ir.edit import Editor, optional_input, tidy, values_of
from engine_builder.ir.operators import QUANTIZE

# Operator -> the slots of its activation's zero point, its weights, and their zero point.
_INTEGER_KERNELS = {
    "QLinearConv": (2, 3, 5),
    "QLinearMatMul": (2, 3, 5),
    "QGemm": (2, 3, 5),
    "ConvInteger": (2, 1, 3),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (None, 1, 3),
}


def with_safe_kernels(graph: gs.Graph) -> gs.Graph:
    """Return an equivalent graph that avoids ONNX Runtime's faulty kernels."""
    return _rounding_in_fp32(without_saturating_kernels(graph))


def _rounding_in_fp32(graph: gs.Graph) -> gs.Graph:
    """Quantize FP16 values in FP32. ONNX Runtime 1.23, the last for Python 3.10, truncates them."""
    if not any(map(_quantizes_fp16, graph.nodes)):
        return graph
    graph = graph.copy()
    editor = Editor(graph)
    for node in list(filter(_quantizes_fp16, graph.nodes)):
        for slot in (0, 1):
            node.inputs[slot] = editor.add(
                "Cast", f"{node.name}/float", [node.inputs[slot]], to=TensorProto.FLOAT
            )
    tidy(graph)
    return graph


def _quantizes_fp16(node: gs.Node) -> bool:
    return bool(node.op == QUANTIZE and node.inputs[1].dtype == np.float16)


def without_saturating_kernels(graph: gs.Graph) -> gs.Graph:
    """Return a graph whose int8 weights on uint8 activations are converted to uint8. Exact.

    ONNX Runtime's uint8-by-int8 kernels overflow on x86 CPUs without VNNI.
    """
    if not any(node.op in _INTEGER_KERNELS for node in graph.nodes):
        return graph
    graph = graph.copy()
    editor = Editor(graph)
    for node in (node for node in graph.nodes if node.op in _INTEGER_KERNELS):
        activation_slot, weight_slot, zero_slot = _INTEGER_KERNELS[node.op]
        activation_zero = (
            None if activation_slot is None else values_of(optional_input(node, activation_slot))
        )
        weights, zero = values_of(node.inputs[weight_slot]), values_of(optional_input(node, zero_slot))
        signed_input = activation_zero is not None and activation_zero.dtype == np.int8
        if weights is None or weights.dtype != np.int8 or signed_input:
            continue
        for slot, values in (
            (weight_slot, weights),
            (zero_slot, np.zeros((), np.int8) if zero is None else zero),
        ):
            editor.set_values(node, slot, values.view(np.uint8) ^ np.uint8(128), "zero_point")
    return graph
