"""Checks on the scale, zero point and axis of each Q and DQ."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.checks import rules
from engine_builder.checks.findings import Hit, Severity
from engine_builder.checks.survey import Survey, type_name
from engine_builder.ir.edit import optional_input, produced_by
from engine_builder.ir.operators import DEQUANTIZE, QUANTIZE
from quantrt.tensors import FREE, Array, show_shape

_SMALLEST_USEFUL_SCALE = 1e-10
# RTX folds these before it reads a scale. It does not fold reductions, and crashes on them.
_FOLDED_BY_TENSORRT_11 = frozenset(
    {"Identity", "Cast", "Add", "Sub", "Mul", "Div", "Max", "Min", "Abs", "Neg", "Sqrt", "Reciprocal", "Pow"}
    | {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Gather", "Slice", "Concat", "Constant"}
)


def check_parameters(survey: Survey) -> Iterator[Hit]:
    for node in survey.qdq:
        scale = survey.values(node.inputs[1])
        yield from _check_origins(survey, node)
        yield from _check_zero_point(survey, node, scale)
        if scale is not None:
            yield from _check_scale_values(survey, node, scale)
            yield from _check_axis(survey, node, scale)


def check_unit_scales(survey: Survey) -> Iterator[Hit]:
    """Warn if every activation scale is 1.0, which suggests a faulty export."""
    outputs = {tensor.name for tensor in survey.graph.outputs}
    nodes = [n for n in survey.qdq if n.op == QUANTIZE and not survey.is_static(n.inputs[0])]
    nodes = [node for node in nodes if node.outputs[0].name not in outputs]
    if all(has_unit_scale(survey, node) for node in nodes):
        yield from (Hit(rules.UNIT_SCALES, Severity.WARNING, node.name) for node in nodes)


def has_unit_scale(survey: Survey, node: gs.Node) -> bool:
    scale = survey.values(node.inputs[1])
    return scale is not None and bool((scale == 1).all())


def scale_is_folded(survey: Survey, node: gs.Node) -> bool:
    """Check whether the target treats the node's scale as a constant."""
    scale, version = node.inputs[1], survey.limits.tensorrt
    if not survey.is_static(scale):
        return False
    folded = _FOLDED_BY_TENSORRT_11 if version >= (11, 0) else {"Cast"} if version >= (8, 5) else set()
    return survey.operators_behind(scale) <= folded


def _check_origins(survey: Survey, node: gs.Node) -> Iterator[Hit]:
    scale, zero, version = node.inputs[1], optional_input(node, 2), survey.limits.tensorrt
    # From 10.13 on the parser takes any scale. What the builder does then depends on the layer.
    severity = Severity.BLOCKED if version < (10, 13) else Severity.FLOAT
    if not scale_is_folded(survey, node):
        yield Hit(
            rules.COMPUTED_PARAMETER if survey.is_static(scale) else rules.RUNTIME_SCALE, severity, node.name
        )
    if zero is None:
        if version < (10, 0):
            yield Hit(rules.MISSING_ZERO_POINT, Severity.BLOCKED, node.name)
    elif not survey.is_static(zero):
        yield Hit(rules.RUNTIME_ZERO_POINT, Severity.BLOCKED, node.name)
    elif not survey.operators_behind(zero) <= ({"Identity", "Cast"} if version >= (10, 0) else set()):
        yield Hit(rules.COMPUTED_PARAMETER, Severity.BLOCKED, node.name)


def _check_zero_point(survey: Survey, node: gs.Node, scale: Array | None) -> Iterator[Hit]:
    zero = survey.values(optional_input(node, 2))
    if zero is None:
        return
    if zero.astype(np.float64).any():
        # TensorRT 7 takes any zero point, and uses 0.
        severity = Severity.BLOCKED if survey.limits.tensorrt >= (8, 0) else Severity.WRONG
        yield Hit(rules.ASYMMETRIC, severity, node.name)
    if scale is not None and zero.size != scale.size and not _has_stale_reduction(survey, node, scale):
        detail = f"{show_shape(zero.shape)} against {show_shape(scale.shape)}"
        yield Hit(rules.ZERO_POINT_COUNT, Severity.BLOCKED, node.name, detail)


def _check_scale_values(survey: Survey, node: gs.Node, scale: Array) -> Iterator[Hit]:
    steps = scale.astype(np.float64)
    if not (steps > 0).all():
        # The parser looks only at the values of an initializer.
        severity = Severity.BLOCKED if isinstance(node.inputs[1], gs.Constant) else Severity.WRONG
        yield Hit(rules.BAD_SCALE, severity, node.name, _first(steps, ~(steps > 0)))
    elif np.isinf(steps).any():
        yield Hit(rules.BAD_SCALE, Severity.WRONG, node.name, _first(steps, np.isinf(steps)))
    elif (steps < _SMALLEST_USEFUL_SCALE).all() and not survey.is_static(node.inputs[0]):
        yield Hit(rules.TINY_SCALE, Severity.WARNING, node.name)
    if scale.dtype != np.float32 and survey.limits.tensorrt < (10, 0):
        yield Hit(rules.SCALE_TYPE, Severity.BLOCKED, node.name, type_name(scale.dtype))
    quantize = produced_by(node.inputs[0], QUANTIZE) if node.op == DEQUANTIZE else None
    other = survey.values(optional_input(quantize, 1)) if quantize else None
    if other is not None and not np.array_equal(other.astype(np.float64).flat, steps.flat, equal_nan=True):
        yield Hit(rules.SCALES_DIFFER, Severity.WARNING, node.name)


def _first(steps: Array, bad: Array) -> str:
    index = int(np.flatnonzero(bad)[0])
    return f"{steps.flat[index]:g}" + (f" in channel {index}" if steps.size > 1 else "")


def _check_axis(survey: Survey, node: gs.Node, scale: Array) -> Iterator[Hit]:
    if scale.size == 1 or node.attrs.get("block_size"):
        return
    shape, axes = survey.shape(node.inputs[0]), survey.scale_axes(node)
    for axis in axes:
        if shape is not None and not (scale.ndim == 1 and _fits(shape, axis, scale.size)):
            rule = rules.SCALE_REDUCTION if _has_stale_reduction(survey, node, scale) else rules.SCALE_COUNT
            detail = f"scales of {show_shape(scale.shape)} for axis {axis} of {show_shape(shape)}"
            yield Hit(rule, Severity.BLOCKED, node.name, detail)
            return
    if "axis" not in node.attrs and survey.graph.opset >= 13 and 0 in axes:
        ambiguous = shape is None or _fits(shape, 1, scale.size)
        yield Hit(rules.MISSING_AXIS, Severity.WRONG if ambiguous else Severity.WARNING, node.name)


def _fits(shape: tuple[int, ...], axis: int, scales: int) -> bool:
    return -len(shape) <= axis < len(shape) and shape[axis] in (scales, FREE)


def _has_stale_reduction(survey: Survey, node: gs.Node, scale: Array) -> bool:
    if not survey.operators_behind(node.inputs[1]) & {"ReduceMin", "ReduceMax"}:
        return False
    shape = survey.shape(node.inputs[0])
    return shape is not None and not _fits(shape, survey.scale_axes(node)[-1], scale.size)
