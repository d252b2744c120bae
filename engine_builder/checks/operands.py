"""Trace which float tensors TensorRT can still treat as quantized.

TensorRT propagates a DQ forward through operators that only select values, so a layer need not read the DQ
directly.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.checks.survey import Survey
from engine_builder.ir.edit import optional_input
from engine_builder.ir.operators import DEQUANTIZE, RESHAPES, selected_inputs

# The scales no longer follow a single axis of the tensor.
SCATTERED = -1


@dataclass(frozen=True)
class Operand:
    """A quantized tensor: the DQ that it comes from, and the axis of its scales."""

    dequantize: gs.Node
    axis: int | None = None  # None for one scale
    casts: int = 0


def trace_operands(survey: Survey) -> dict[str, Operand]:
    """Map each tensor name to the DQ that TensorRT can propagate to it."""
    known: dict[str, Operand] = {}
    for node in survey.nodes:
        if node.op == DEQUANTIZE and len(node.inputs) >= 2:
            operand: Operand | None = Operand(node, _scale_axis(survey, node))
        elif node.inputs and node.inputs[0].name in known:
            operand = _carry(survey, node, known)
        else:
            continue
        if operand is not None:
            results = node.outputs if node.op == "Split" else node.outputs[:1]
            known.update({tensor.name: operand for tensor in results})
    return known


def _scale_axis(survey: Survey, node: gs.Node) -> int | None:
    scale = survey.values(node.inputs[1])
    if scale is None or scale.size == 1:
        return None
    axis = survey.scale_axes(node)[-1]
    if axis >= 0:
        return axis
    shape = survey.shape(node.inputs[0])
    return axis % len(shape) if shape else SCATTERED


def _carry(survey: Survey, node: gs.Node, known: dict[str, Operand]) -> Operand | None:
    operand = known[node.inputs[0].name]
    if node.op in ("Identity", "Dropout"):
        return operand
    if node.op == "Cast":
        to_float = survey.stored_type(node.outputs[0]) in ("float", "float16")
        return replace(operand, casts=1) if to_float and not operand.casts else None
    if node.op in ("Mul", "Div"):
        return (
            operand if survey.limits.tensorrt >= (11, 0) and _only_rescales(survey, node, operand) else None
        )
    if node.op == "Concat":
        alike = all(_same_scale(survey, operand, known.get(tensor.name)) for tensor in node.inputs)
        return operand if alike else None
    if node.op == "Pad":
        return operand if _pads_spatially_with_zero(survey, node) else None
    if node.op == "Resize" or not selected_inputs(node):
        return None
    return operand if operand.axis is None else replace(operand, axis=_moved_axis(survey, node, operand.axis))


def _moved_axis(survey: Survey, node: gs.Node, axis: int) -> int:
    before, after = survey.shape(node.inputs[0]) or (), survey.shape(node.outputs[0]) or ()
    if node.op == "Transpose":
        order = list(node.attrs.get("perm") or reversed(range(len(before))))
        return order.index(axis) if axis in order else SCATTERED
    kept = node.op in RESHAPES and 0 <= axis < len(before) and before[: axis + 1] == after[: axis + 1]
    return axis if kept else SCATTERED


def _only_rescales(survey: Survey, node: gs.Node, operand: Operand) -> bool:
    factor = survey.values(node.inputs[1])
    if factor is None:
        return False
    rank = len(survey.shape(node.inputs[0]) or ())
    return factor.size == 1 or (operand.axis == 0 and factor.ndim == rank and factor.size == len(factor))


def _same_scale(survey: Survey, first: Operand, other: Operand | None) -> bool:
    if other is None or first.axis is not None:
        return False
    scales = [survey.values(operand.dequantize.inputs[1]) for operand in (first, other)]
    return scales[0] is not None and scales[1] is not None and np.array_equal(scales[0], scales[1])


def _pads_spatially_with_zero(survey: Survey, node: gs.Node) -> bool:
    """Check that a Pad fills with 0 and leaves the batch and channel axes alone."""
    pads = np.asarray(node.attrs.get("pads", survey.values(optional_input(node, 1))))
    fill = optional_input(node, 2)
    value = node.attrs.get("value", 0) if fill is None else survey.values(fill)
    if pads.ndim != 1 or value is None or np.any(value) or optional_input(node, 3):
        return False
    return not pads.reshape(2, -1)[:, :2].any()
