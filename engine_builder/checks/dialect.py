"""Identify the quantization dialects that a graph uses."""

from collections.abc import Iterator

import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.operands import trace_operands
from engine_builder.checks.support import quantized_operator_rule
from engine_builder.checks.survey import Survey
from engine_builder.ir.edit import optional_input, produced_by
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE, WEIGHTED

_BY_OPERATOR = {
    rules.INTEGER_OPERATOR: "QOperator",
    rules.DYNAMIC_OPERATOR: "dynamic quantization",
    rules.FAKE_QUANT: "TensorFlow FakeQuant nodes",
}


def name_dialects(graph: gs.Graph) -> list[str]:
    """List the graph's quantization dialects, the main one first, or `["float"]` if it has none."""
    survey = Survey(graph)
    found = {quantized_operator_rule(node) for node in survey.nodes}
    names = [name for rule, name in _BY_OPERATOR.items() if rule in found]
    operands = trace_operands(survey)
    layers = [node for node in survey.nodes if node.op in WEIGHTED]
    read = [t for node in layers for t in node.inputs[:2] if t.name in operands]
    # The Q at the start of a QOperator graph and the DQ at its end are part of that dialect.
    if survey.qdq and (read or not names):
        names += _families(survey)
        names += _exporter_quirks(survey)
        if read and all(map(survey.is_static, read)):
            names.append("weights only")
        elif any(survey.is_static(t) for node in layers for t in node.inputs[:2]) and not any(
            map(survey.is_static, read)
        ):
            names.append("activations only")
    return names or ["float"]


def _families(survey: Survey) -> list[str]:
    """Classify Q/DQ nodes by their activations, since nearly all exporters use symmetric int8 weights."""
    nodes = [node for node in survey.qdq if not survey.is_static(node.inputs[0])] or survey.qdq
    fixed = [node for node in nodes if survey.is_static(node.inputs[1])]
    names = ["Q/DQ with run-time scales"] if len(fixed) < len(nodes) else []
    asymmetric: dict[str, bool] = {}
    for node in fixed:
        kind, zero = survey.code_type(node) or "int8", survey.values(optional_input(node, 2))
        asymmetric[kind] = asymmetric.get(kind) or (zero is not None and bool(zero.astype(float).any()))
    asymmetric.pop("int32", None)
    return names + [f"{'a' if shifted else ''}symmetric {kind} Q/DQ" for kind, shifted in asymmetric.items()]


def _exporter_quirks(survey: Survey) -> Iterator[str]:
    dequantizers = [node for node in survey.qdq if node.op == DEQUANTIZE]
    casts = [cast for node in dequantizers if (cast := produced_by(node.inputs[0], "Cast"))]
    if any(produced_by(cast.inputs[0], QUANTIZE) for cast in casts):
        yield "Cast between Q and DQ (PyTorch)"
    if any(produced_by(node.inputs[0], "Clip") for node in dequantizers):
        yield "ranges reduced by Clip"
    if any(survey.code_type(node) == "int32" for node in dequantizers):
        yield "int32 biases"
    if any(survey.stored_type(node.inputs[1]) == "float16" for node in dequantizers):
        yield "FP16 scales"
