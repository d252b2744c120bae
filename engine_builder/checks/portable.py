"""Check the portable form that `quantrt build` writes, using the rules of `quantrt inspect`."""

from collections.abc import Iterator
from itertools import chain

import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Severity, gather, some_names
from engine_builder.checks.layers import judge_layers
from engine_builder.checks.parameters import check_parameters
from engine_builder.checks.support import check_quantized_operators
from engine_builder.checks.survey import Survey
from engine_builder.checks.tensor_types import check_codes, check_integer_tensors
from engine_builder.ir.edit import STANDARD_DOMAINS, optional_input, produced_by, values_of
from engine_builder.ir.operators import DEQUANTIZE

# Which layers are quantized is the user's choice; how they are is not.
_LAYER_FORM = (rules.CHANNEL_ACTIVATION, rules.WEIGHT_AXIS, rules.NOT_INT8)


def portable_form_problems(graph: gs.Graph) -> list[str]:
    """List where the quantization is not portable. Ignores the opset and other operators."""
    survey = Survey(graph)
    faults = (layer.fault for layer in judge_layers(survey) if layer.fault)
    hits = chain(
        check_quantized_operators(survey),
        (hit for hit in check_parameters(survey) if hit.rule != rules.TINY_SCALE),
        check_codes(survey),
        check_integer_tensors(survey),
        (hit for hit in faults if hit.rule in _LAYER_FORM or hit.severity == Severity.WRONG),
        _check_spelling(survey),
    )
    return [f"{finding.problem} At {some_names(finding.nodes)}." for finding in gather(hits, "quantrt build")]


def _check_spelling(survey: Survey) -> Iterator[Hit]:
    """Report Q/DQ variants that RTX accepts but the portable form does not allow."""
    for node in survey.qdq:
        scale, zero = values_of(node.inputs[1]), values_of(optional_input(node, 2))
        if node.domain not in STANDARD_DOMAINS:
            yield Hit(rules.VENDOR_DOMAIN, Severity.WARNING, node.name)
        if scale is None:
            continue
        if zero is not None and zero.shape != scale.shape:
            yield Hit(rules.ZERO_POINT_COUNT, Severity.BLOCKED, node.name)
        if scale.size > 1 and "axis" not in node.attrs:
            yield Hit(rules.MISSING_AXIS, Severity.WRONG, node.name)
        if scale.ndim and not survey.is_static(node.inputs[0]):
            rule = rules.ONE_ELEMENT_SCALE if scale.size == 1 else rules.CHANNEL_ACTIVATION
            yield Hit(rule, Severity.FLOAT, node.name)
    for node in survey.nodes:
        bias = optional_input(node, 2) if node.op in ("Conv", "ConvTranspose") else None
        if bias is not None and produced_by(bias, DEQUANTIZE):
            yield Hit(rules.QUANTIZED_BIAS, Severity.WARNING, node.name)
