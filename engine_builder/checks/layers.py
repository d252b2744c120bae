"""Predict which layers the target runs in INT8, and why the others fall back to float."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Rule, Severity
from engine_builder.checks.operands import Operand, trace_operands
from engine_builder.checks.parameters import has_unit_scale, scale_is_folded
from engine_builder.checks.survey import Survey
from engine_builder.ir.operators import DEQUANTIZE, WEIGHTED, output_channel_axis


class Layer(NamedTuple):
    node: gs.Node
    int8: bool
    fault: Hit | None = None


def judge_layers(survey: Survey) -> list[Layer]:
    """Decide for each weighted layer whether it runs in INT8."""
    operands = trace_operands(survey)
    graphs = [survey.graph, *survey.graph.subgraphs(recursive=True)]
    scopes = {id(node): id(graph) for graph in graphs for node in graph.nodes}
    nodes = [node for node in survey.nodes if node.op in WEIGHTED and len(node.inputs) >= 2]
    pairs = [[operands.get(tensor.name) for tensor in node.inputs[:2]] for node in nodes]
    # A layer left in float on purpose may read a DQ that is there for its neighbour.
    in_use = {id(operand.dequantize) for pair in pairs if all(pair) for operand in pair if operand}
    layers = []
    for node, (first, second) in zip(nodes, pairs, strict=True):
        if any(o and scopes[id(o.dequantize)] != scopes[id(node)] for o in (first, second)):
            layers.append(_not_int8(node, rules.OUTER_DEQUANTIZE))
        elif first and second:
            layers.append(_judge_quantized(survey, node, first, second))
        else:
            layers.append(_judge_half_quantized(survey, node, first or second, in_use))
    return layers


def check_layers(survey: Survey, layers: Sequence[Layer]) -> Iterator[Hit]:
    """Yield the layers' problems, and report a quantized model with no INT8 layer."""
    yield from (layer.fault for layer in layers if layer.fault)
    quantized = any(node.op == DEQUANTIZE and not _is_a_cast(survey, node) for node in survey.qdq)
    if quantized and not any(layer.int8 or layer.fault for layer in layers):
        yield from (Hit(rules.NO_INT8_LAYER, Severity.FLOAT, layer.node.name) for layer in layers)


def _is_a_cast(survey: Survey, dequantize: gs.Node) -> bool:
    """Detect a DQ with scale 1 on a graph input, used as a cast because TensorRT 8 cannot Cast int8."""
    return any(dequantize.inputs[0] is t for t in survey.graph.inputs) and has_unit_scale(survey, dequantize)


def _not_int8(node: gs.Node, rule: Rule, severity: Severity = Severity.FLOAT, detail: str = "") -> Layer:
    return Layer(node, False, Hit(rule, severity, node.name, detail))


def _judge_half_quantized(survey: Survey, node: gs.Node, operand: Operand | None, in_use: set[int]) -> Layer:
    if operand is None or _is_a_cast(survey, operand.dequantize):
        return Layer(node, False)
    if survey.is_static(operand.dequantize.inputs[0]):
        return _not_int8(node, rules.CONV_TRANSPOSE if node.op == "ConvTranspose" else rules.FLOAT_ACTIVATION)
    if node.op == "ConvTranspose" or id(operand.dequantize) in in_use:
        return Layer(node, False)
    has_weights = any(map(survey.is_static, node.inputs[:2]))
    return _not_int8(node, rules.FLOAT_WEIGHTS if has_weights else rules.ONE_OPERAND)


def _judge_quantized(survey: Survey, node: gs.Node, first: Operand, second: Operand) -> Layer:
    for dequantize in (first.dequantize, second.dequantize):
        if not scale_is_folded(survey, dequantize):
            rule = rules.COMPUTED_PARAMETER if survey.is_static(dequantize.inputs[1]) else rules.RUNTIME_SCALE
            crash = (
                "the builder of TensorRT-RTX crashes on this" if survey.limits.tensorrt >= (10, 13) else ""
            )
            return _not_int8(node, rule, Severity.BLOCKED, crash)
        kind = survey.code_type(dequantize) or "int8"
        if kind.startswith("float") or kind == "int4" or dequantize.attrs.get("block_size"):
            no_kernel = kind == "int4" and node.op == "Conv"
            return _not_int8(node, rules.NOT_INT8, Severity.BLOCKED if no_kernel else Severity.FLOAT)
    if node.op == "ConvTranspose":
        return _judge_transposed(survey, node, second)
    if first.axis is not None and first.axis != _row_axis(survey, node):
        return _not_int8(node, rules.CHANNEL_ACTIVATION)
    if second.axis is not None:
        rank = len(survey.shape(node.inputs[1]) or (0, 0)) if node.op == "MatMul" else 2
        if second.axis != output_channel_axis(node, rank):
            return _not_int8(node, rules.WEIGHT_AXIS)
    scale = survey.values(first.dequantize.inputs[1])
    if node.op == "Conv" and scale is not None and scale.ndim:
        if survey.limits.strongly_typed:
            return _not_int8(node, rules.ONE_ELEMENT_SCALE)
        return Layer(node, True, Hit(rules.ONE_ELEMENT_SCALE, Severity.WARNING, node.name))
    return Layer(node, True)


def _judge_transposed(survey: Survey, node: gs.Node, weights: Operand) -> Layer:
    if weights.axis is not None and survey.limits.tensorrt < (8, 5):
        return _not_int8(node, rules.CONV_TRANSPOSE, Severity.WRONG)
    if survey.limits.rtx_gaps:
        return _not_int8(node, rules.CONV_TRANSPOSE)
    return Layer(node, True, Hit(rules.CONV_TRANSPOSE, Severity.WARNING, node.name))


def _row_axis(survey: Survey, node: gs.Node) -> int | None:
    """Return the row axis of a matrix product's first input, which may have per-row scales."""
    if node.op == "Gemm":
        return 1 if node.attrs.get("transA") else 0
    rank = len(survey.shape(node.inputs[0]) or ()) if node.op == "MatMul" else 0
    return rank - 2 if rank >= 2 else None
