"""Predict what a build would change, without data and without writing files."""

from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from engine_builder.checks.targets import Target
from engine_builder.ir.changes import ChangeLog
from engine_builder.normalize.steps import normalize
from engine_builder.quantize.calibration.statistics import TensorStatistics
from engine_builder.quantize.cost.summary import predicted_cost
from engine_builder.quantize.placement import place
from engine_builder.quantize.plan import edge_tensors, make_plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.steps import record_plan
from quantrt.bundle.manifest import Change, PredictedCost
from quantrt.errors import InputError
from quantrt.options import Method
from quantrt.tensors import Shape


@dataclass(frozen=True)
class Preview:
    changes: list[Change]
    needs_data: str | None
    graph: gs.Graph = field(default_factory=gs.Graph)  # The normalized float graph.
    predicted_cost: PredictedCost | None = None


def preview_build(
    graph: gs.Graph, target: Target = Target.PORTABLE, shapes: dict[str, Shape] | None = None
) -> Preview:
    """List the changes that a build would make, assuming data only if it needs some. Mutates `graph`."""
    log = ChangeLog()
    model = normalize(graph, log).model
    try:
        plan, needs_data = (
            make_plan(
                model, place(model, can_measure=False, target=target, shapes=shapes), None, Method.MINMAX
            ),
            None,
        )
    except InputError as error:
        # Only the kinds of change are reported, so the ranges that data would give do not matter.
        unseen = TensorStatistics()
        statistics = {tensor.name: unseen for tensor in edge_tensors(graph).values()}
        plan = make_plan(
            model, place(model, can_measure=True, target=target, shapes=shapes), statistics, Method.MINMAX
        )
        needs_data = str(error).split("\n")[0]
    record_plan(log, model, plan)
    cost = predicted_cost(portable_graph(model, plan), target, shapes, model.graph) if plan.nodes else None
    return Preview(log.changes, needs_data, model.graph, cost)
