"""Put the search's other plans through the gate, and store those that pass for `quantrt tune`."""

from collections.abc import Mapping
from pathlib import Path

from engine_builder.checks.portable import portable_form_problems
from engine_builder.checks.targets import Target
from engine_builder.engine.alternatives import write_alternative
from engine_builder.pipeline.convert import Conversion, reference_of, run_gate
from engine_builder.pipeline.prepare import PreparedModel
from engine_builder.quantize.cost.summary import predicted_cost
from engine_builder.quantize.coverage import coverage
from engine_builder.quantize.portable import portable_graph
from quantrt.bundle.manifest import AlternativePlan
from quantrt.tensors import Shape


def write_alternatives(
    folder: Path, prepared: PreparedModel, conversion: Conversion, target: Target, shapes: Mapping[str, Shape]
) -> list[AlternativePlan]:
    """Add the plans that pass the same gate as the bundle's own. `folder` must hold the bundle's graphs."""
    if conversion.accuracy.verdict != "pass" or prepared.held_out is None:
        return []
    stored = []
    for label, model, plan in conversion.solution.alternatives:
        graph = portable_graph(model, plan)
        if not plan.nodes or portable_form_problems(graph):  # With no INT8, it would be the FP16 candidate.
            continue
        accuracy = run_gate(prepared, prepared.held_out, graph).verdict()
        reference_of(prepared).record(accuracy)
        if accuracy.verdict == "pass":
            entry = AlternativePlan(
                label=label,
                sha256=write_alternative(graph, folder, label),
                coverage=coverage(prepared.work, plan),
                accuracy=accuracy,
                predicted_cost=predicted_cost(graph, target, shapes, prepared.model.graph),
            )
            stored.append(entry)
    return stored
