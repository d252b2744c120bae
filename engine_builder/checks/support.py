"""Checks on operators and their settings."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Rule, Severity
from engine_builder.checks.survey import Survey
from engine_builder.checks.targets import ABSENT_FROM_RTX, FIRST_RELEASE, Target, Version
from engine_builder.ir.edit import all_nodes, optional_input
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from engine_builder.ir.plugins import final_nms_plugins

_MAX_TOP_K = 3840
_COORDINATES = "coordinate_transformation_mode"
_TF_NEAREST = "tf_half_pixel_for_nn"

_POOLS, _RESIZE, _REDUCTIONS = ("MaxPool", "AveragePool", "LpPool"), ("Resize",), ("add", "mul", "max", "min")


class Restriction(NamedTuple):
    """A use of an operator that is unsupported before release `since`, or in all releases if None."""

    ops: tuple[str, ...]
    words: str
    since: Version | None
    applies: Callable[[Survey, gs.Node], object]
    on_rtx: bool = True
    rule: Rule = rules.UNSUPPORTED_SETTING


def _attribute(name: str, *refused: object) -> Callable[[Survey, gs.Node], object]:
    return lambda _, node: node.attrs.get(name) in refused


def _runtime_input(index: int) -> Callable[[Survey, gs.Node], object]:
    return lambda survey, node: (t := optional_input(node, index)) is not None and not survey.is_static(t)


def _large_k(survey: Survey, node: gs.Node) -> bool:
    k = survey.values(optional_input(node, 1))
    return int(node.attrs.get("k", 0) if k is None else k.max(initial=0)) > _MAX_TOP_K


def _rounds_to_nearest(survey: Survey, node: gs.Node) -> bool:
    nearest = node.attrs.get("mode", "nearest") == "nearest"
    return bool(nearest and survey.graph.opset >= 11 and node.attrs.get("nearest_mode") != "floor")


_RESTRICTIONS = (
    Restriction(_RESIZE, "cubic mode", (8, 5), _attribute("mode", "cubic")),
    Restriction(_RESIZE, "a nearest_mode other than floor", (8, 0), _rounds_to_nearest),
    Restriction(_RESIZE, "scales computed at run time", (8, 5), _runtime_input(2)),
    Restriction(_RESIZE, "tf_crop_and_resize", None, _attribute(_COORDINATES, "tf_crop_and_resize")),
    Restriction(_RESIZE, "half_pixel_symmetric", None, _attribute(_COORDINATES, "half_pixel_symmetric")),
    Restriction(_RESIZE, "antialias", None, _attribute("antialias", 1), rule=rules.ANTIALIAS),
    Restriction(
        _RESIZE,
        "a kept aspect ratio",
        None,
        _attribute("keep_aspect_ratio_policy", "not_larger", "not_smaller"),
    ),
    Restriction(_POOLS, "dilations", None, lambda _, node: set(node.attrs.get("dilations", ())) - {1}),
    Restriction(("MaxPool",), "an output of indices", None, lambda _, node: len(node.outputs) > 1),
    Restriction(("TopK",), f"K above {_MAX_TOP_K}", None, _large_k),
    Restriction(("TopK",), "K computed at run time", (8, 5), _runtime_input(1)),
    Restriction(("Pad",), "a mode other than constant", (8, 2), _attribute("mode", "reflect", "edge")),
    Restriction(("ScatterND",), "a reduction", None, _attribute("reduction", *_REDUCTIONS)),
    Restriction(
        ("ScatterElements",), "a reduction", (10, 1), _attribute("reduction", *_REDUCTIONS), on_rtx=False
    ),
    Restriction(("BatchNormalization",), "training_mode", None, _attribute("training_mode", 1)),
    Restriction(("Squeeze", "Unsqueeze"), "axes as an input", (8, 0), lambda _, node: len(node.inputs) > 1),
)


def quantized_operator_rule(node: gs.Node) -> Rule | None:
    """Return the rule for a quantized operator that TensorRT cannot import, or None."""
    if node.op.startswith("DynamicQuantize") or "Integer" in node.op:
        return rules.DYNAMIC_OPERATOR
    if node.op.startswith(("QLinear", "QOrdered")) or node.op in ("QGemm", "QAttention", "MatMulNBits"):
        return rules.INTEGER_OPERATOR
    return rules.FAKE_QUANT if node.op.startswith(("FakeQuantWith", "QuantizeAndDequantize")) else None


def check_quantized_operators(survey: Survey) -> Iterator[Hit]:
    for node in survey.nodes:
        if rule := quantized_operator_rule(node):
            yield Hit(rule, Severity.BLOCKED, node.name, node.op)


def check_operators(survey: Survey) -> Iterator[Hit]:
    replaceable = {node.name for node in final_nms_plugins(survey.graph)}
    # The parser goes by the name alone, whatever the domain.
    for node in survey.nodes:
        if quantized_operator_rule(node):
            continue
        if node.name in replaceable:
            absent = survey.target == Target.RTX or not node.op.endswith("_TRT")
            yield Hit(rules.NMS_PLUGIN, Severity.BLOCKED if absent else Severity.WARNING, node.name, node.op)
            continue
        if node.op.endswith("_TRT") and survey.target != Target.RTX:
            yield Hit(rules.PLUGIN, Severity.WARNING, node.name, node.op)
            continue
        since, on_rtx = FIRST_RELEASE.get(node.op), node.op not in ABSENT_FROM_RTX
        yield from _judge(survey, rules.UNSUPPORTED, node.name, node.op, since, on_rtx)
        for restriction in _RESTRICTIONS:
            if node.op in restriction.ops and restriction.applies(survey, node):
                what = f"{node.op} with {restriction.words}"
                yield from _judge(
                    survey, restriction.rule, node.name, what, restriction.since, restriction.on_rtx
                )
        if node.op == "Resize" and node.attrs.get(_COORDINATES) == _TF_NEAREST:
            rounding = node.attrs.get("nearest_mode", "round_prefer_floor")
            if rounding != "round_prefer_floor" or survey.limits.tensorrt < (8, 0):
                yield Hit(rules.RESIZE_MODE, Severity.BLOCKED, node.name)
    for tensor in (*survey.graph.inputs, *survey.graph.outputs):
        if survey.stored_type(tensor) == "uint8":
            yield from _judge(survey, rules.TENSOR_TYPE, None, f"uint8 for '{tensor.name}'", (8, 5), True)


def _judge(
    survey: Survey, rule: Rule, node: str | None, what: str, since: Version | None, on_rtx: bool
) -> Iterator[Hit]:
    limits = survey.limits
    if since is None:
        yield Hit(rule, Severity.BLOCKED, node, what)
        return
    gaps = [f"from TensorRT {since[0]}.{since[1]}"] if limits.tensorrt < since else []
    gaps += ["not on RTX"] if limits.rtx_gaps and not on_rtx else []
    if gaps and survey.target == Target.PORTABLE:
        yield Hit(rules.NOT_EVERYWHERE, Severity.WARNING, node, f"{what} ({', '.join(gaps)})")
    elif gaps:
        yield Hit(rule, Severity.BLOCKED, node, f"{what} ({', '.join(gaps)})")


def check_release(survey: Survey) -> Iterator[Hit]:
    """Check model-wide limits of the target: opset, Q/DQ support and control flow."""
    opset, limits = survey.graph.opset, survey.limits
    if opset > limits.max_opset:
        yield Hit(rules.NEW_OPSET, Severity.WARNING, None, f"opset {opset}, against {limits.max_opset}")
    if survey.qdq and limits.tensorrt < (8, 0):
        yield Hit(rules.EMULATED, Severity.WARNING)
    if survey.qdq and survey.target in (Target.JETPACK_4_4, Target.JETPACK_4_6):
        yield Hit(rules.OLD_BOARDS, Severity.WARNING)
    for node in survey.graph.nodes:
        for inner in (inner for body in node.subgraphs() for inner in all_nodes(body)):
            if inner.op in (QUANTIZE, DEQUANTIZE) or quantized_operator_rule(inner):
                yield Hit(rules.CONTROL_FLOW, Severity.WARNING, inner.name, f"in {node.op} '{node.name}'")
