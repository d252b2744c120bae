"""Collect the statistics that a plan needs, and record its changes in the change log."""

from collections.abc import Iterable, Mapping

from engine_builder.data.samples import Samples
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import input_channel_axis
from engine_builder.normalize.dialects.lift import with_source_rounding
from engine_builder.quantize.calibration.statistics import Statistics
from engine_builder.quantize.calibration.store import cached_statistics
from engine_builder.quantize.plan import Plan, edge_tensors
from engine_builder.quantize.portable import portable_graph

_ACTIVATION_CHANGES: Mapping[str, tuple[str, str]] = {
    "frozen": ("freeze_scales", "Froze run-time or unusable scales into one constant each"),
    "recentred": ("recentre_ranges", "Made asymmetric and unsigned ranges symmetric"),
    "merged": ("merge_scales", "Gave one scale to tensors or channels that TensorRT needs to share it"),
    "measured": ("calibrate_activations", "Calibrated activations that had no range"),
}
_WEIGHT_CHANGES: Mapping[str, tuple[str, str]] = {
    "requantized": ("requantize_weights", "Requantized weights to symmetric INT8 by output channel"),
    "measured": ("quantize_weights", "Quantized float weights by output channel"),
}


def observe(
    model: FloatModel, edges: Iterable[Edge], samples: Samples, known: Statistics | None = None
) -> Statistics:
    """Collect statistics of the tensors at `edges`, skipping those already in `known`."""
    tensors, nodes = edge_tensors(model.graph), {node.name: node for node in model.graph.nodes}
    axes: dict[str, int] = {}
    for edge in (edge for edge in edges if tensors[edge].name not in (known or {})):
        axes.setdefault(tensors[edge].name, input_channel_axis(nodes[edge.node]) if edge.node else 1)
    return {**(known or {}), **(cached_statistics(model.graph, axes, samples) if axes else {})}


def record_plan(log: ChangeLog, model: FloatModel, plan: Plan) -> None:
    """Log each kind of change in `plan`, with its effect measured alone against the float graph."""

    def record(name: str, description: str, only: Plan) -> None:
        nodes = [
            edge.node or model.graph.outputs[edge.slot].name for edge in (*only.activations, *only.weights)
        ]
        log.step_with_variant(name, description, "lossy", nodes, lambda: portable_graph(model, only))

    for origin, (name, description) in _ACTIVATION_CHANGES.items():
        record(name, description, Plan({e: s for e, s in plan.activations.items() if s.origin == origin}))
    for origin, (name, description) in _WEIGHT_CHANGES.items():
        record(
            name,
            description,
            Plan(weights={e: w for e, w in plan.weights.items() if w.origin == origin}),
        )
    moved = [edge.node for edge, entry in plan.activations.items() if entry.zero_point]
    log.aside("shift_ranges", "Shifted one-sided ranges to use all 256 codes", "exact", moved, None)
    shifted = Plan(bias_offsets=plan.bias_offsets)
    description = "Corrected biases for the mean error of rounding"
    log.step_with_variant(
        "correct_biases",
        description,
        "lossy",
        list(plan.bias_offsets),
        lambda: portable_graph(model, shifted),
    )
    dropped = _dropped_pairs(model, plan)
    constant = any(model.grids[edge].step for edge in dropped)  # A run-time scale cannot be played back.
    log.step_with_variant(
        "drop_pairs",
        "Dropped Q/DQ pairs that block a fusion or only cost a conversion",
        "lossy",
        [model.grids[edge].origin for edge in dropped],
        (lambda: with_source_rounding(model, dropped)) if constant else None,
    )


def _dropped_pairs(model: FloatModel, plan: Plan) -> list[Edge]:
    placed = {model.grids[edge].origin for edge in plan.activations if edge in model.grids}
    return [edge for edge, grid in model.grids.items() if not grid.inherited and grid.origin not in placed]
