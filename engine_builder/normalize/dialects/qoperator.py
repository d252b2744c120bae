"""QOperator: fused integer operators, as ONNX Runtime's quantizer and the ONNX zoo write them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, detach, optional_input, producer, tidy
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE


def dequantize(
    editor: Editor, name: str, codes: gs.Tensor, scale: gs.Tensor, zero: gs.Tensor | None, axis: int
) -> gs.Variable:
    # Integer operators let one value serve all channels beside a vector; DQ does not.
    if isinstance(scale, gs.Constant) and isinstance(zero, gs.Constant) and scale.shape != zero.shape:
        steps, zeros = (values.copy() for values in np.broadcast_arrays(scale.values, zero.values))
        scale, zero = editor.constant(f"{name}/scale", steps), editor.constant(f"{name}/zero", zeros)
    return editor.add(DEQUANTIZE, name, [codes, scale, *([zero] if zero else [])], axis=axis)


class Expansion:
    """Builds the DQ -> float operator -> Q replacement of one fused node."""

    def __init__(self, editor: Editor, node: gs.Node) -> None:
        self.editor, self.node = editor, node

    def real(self, codes: int, scale: int, zero_point: int, axis: int = 0) -> gs.Variable:
        """Add a DQ that reads the node's inputs at these three indexes."""
        inputs = self.node.inputs
        zero = optional_input(self.node, zero_point)
        return dequantize(
            self.editor, f"{self.node.name}/input{codes}", inputs[codes], inputs[scale], zero, axis
        )

    def add(self, op: str, *inputs: gs.Tensor, **attrs: Any) -> gs.Variable:
        return self.editor.add(op, f"{self.node.name}/{op}", inputs, **attrs)

    def attrs(self, *left_out: str) -> dict[str, Any]:
        return {k: v for k, v in self.node.attrs.items() if k not in ("channels_last", *left_out)}

    def bias(self, index: int, *scales: gs.Tensor) -> list[gs.Variable]:
        """Dequantize an int32 bias, whose scale is the product of the input scales."""
        steps = optional_input(self.node, index)
        if steps is None:
            return []
        bias = self.add("Cast", steps, to=onnx.TensorProto.FLOAT)
        for scale in scales:
            bias = self.add("Mul", bias, scale)
        return [bias]

    def spatial(self, op: str, data: gs.Tensor, *rest: gs.Tensor, spatial_rank: int = 2) -> gs.Variable:
        if not self.node.attrs.get("channels_last"):
            return self.add(op, data, *rest, **self.attrs())
        axes = list(range(1, 1 + len(self.node.attrs.get("kernel_shape", range(spatial_rank)))))
        result = self.add(
            op, self.add("Transpose", data, perm=[0, len(axes) + 1, *axes]), *rest, **self.attrs()
        )
        return self.add("Transpose", result, perm=[0, *(axis + 1 for axis in axes), 1])

    def finish(self, result: gs.Tensor, scale: int | None = None, like: int = 0) -> None:
        """Replace the node with `result`, quantized by inputs `scale` and `scale + 1` if present."""
        name, output = self.node.name, self.node.outputs[0]
        step = None if scale is None else optional_input(self.node, scale)
        inputs = [result]
        if scale is not None and step is not None:
            zero = optional_input(self.node, scale + 1)
            inputs += [
                step,
                zero or self.editor.constant(f"{name}/zero", 0, _code_type(self.node.inputs[like])),
            ]
        detach(self.node)
        self.editor.add_node("Identity" if step is None else QUANTIZE, f"{name}/output", inputs, [output])


def _code_type(tensor: gs.Tensor) -> np.dtype[Any]:
    """Find the input's quantized type, which an output without a zero point shares."""
    while (maker := producer(tensor)) is not None and maker.op != QUANTIZE:
        tensor = maker.inputs[0]
    source = tensor if maker is None else optional_input(maker, 2)
    return np.dtype(np.int8 if source is not None and source.dtype == np.int8 else np.uint8)


def _conv(e: Expansion) -> None:
    bias = e.bias(8, e.node.inputs[1], e.node.inputs[4])
    rank = len(e.node.inputs[3].shape or range(4)) - 2
    e.finish(e.spatial("Conv", e.real(0, 1, 2), e.real(3, 4, 5), *bias, spatial_rank=rank), 6)


def _matmul(e: Expansion) -> None:
    e.finish(e.add("MatMul", e.real(0, 1, 2, axis=-2), e.real(3, 4, 5, axis=-1)), 6)


def _gemm(e: Expansion) -> None:
    alpha = e.editor.constant(f"{e.node.name}/alpha", e.node.attrs.get("alpha", 1), np.float32)
    bias = e.bias(6, e.node.inputs[1], e.node.inputs[4], alpha)
    weights = e.real(3, 4, 5, axis=0 if e.node.attrs.get("transB") else 1)
    e.finish(e.add("Gemm", e.real(0, 1, 2), weights, *bias, **e.attrs()), 7)


def _binary(e: Expansion) -> None:
    e.finish(e.add(e.node.op.removeprefix("QLinear"), e.real(0, 1, 2), e.real(3, 4, 5)), 6)


def _unary(e: Expansion) -> None:
    e.finish(e.spatial(e.node.op.removeprefix("QLinear"), e.real(0, 1, 2)), 3)


def _reduce_mean(e: Expansion) -> None:
    axes = e.node.attrs.get("axes")
    if e.editor.graph.opset >= 18 and axes is not None:
        operand = e.editor.constant(f"{e.node.name}/axes", axes, np.int64)
        e.finish(e.add("ReduceMean", e.real(0, 1, 2), operand, **e.attrs("axes")), 3)
    else:
        _unary(e)


def _softmax(e: Expansion) -> None:
    data, axis = e.real(0, 1, 2), e.node.attrs.get("axis", -1)
    if e.node.attrs.get("opset", 13) >= 13 or axis == -1:
        e.finish(e.add("Softmax", data, axis=axis), 3)
    else:  # Before opset 13, Softmax ran over all the axes from `axis` on.
        flat = e.add("Softmax", e.add("Flatten", data, axis=axis), axis=1)
        e.finish(e.add("Reshape", flat, e.add("Shape", data)), 3)


def _concat(e: Expansion) -> None:
    parts = [e.real(index, index + 1, index + 2) for index in range(2, len(e.node.inputs), 3)]
    e.finish(e.add("Concat", *parts, **e.attrs()), 0, like=2)


def _where(e: Expansion) -> None:
    e.finish(e.add("Where", e.node.inputs[0], e.real(1, 2, 3), e.real(4, 5, 6)), 7, like=1)


def _nhwc_max_pool(e: Expansion) -> None:
    e.node.attrs["channels_last"] = 1
    e.finish(e.spatial("MaxPool", e.node.inputs[0]))


_EXPANDERS: dict[str, Callable[[Expansion], None]] = {
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearMul": _binary,
    "QLinearLeakyRelu": _unary,
    "QLinearSigmoid": _unary,
    "QLinearAveragePool": _unary,
    "QLinearGlobalAveragePool": _unary,
    "QLinearReduceMean": _reduce_mean,
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "NhwcMaxPool": _nhwc_max_pool,
}


def expand_qoperators(graph: gs.Graph) -> list[str]:
    """Rewrite QLinearConv and related operators as DQ, a float operator and Q.

    Exact except for rounding ties. Mutates `graph`.
    """
    editor = Editor(graph)
    nodes = [node for node in graph.nodes if node.op in _EXPANDERS]
    for node in nodes:
        _EXPANDERS[node.op](Expansion(editor, node))
    tidy(graph)
    return [node.name for node in nodes]
