"""Turn a solution's choices into its plan, and reuse what was fitted for earlier ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from engine_builder.data.samples import Samples
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.quantize.placement import Placement
from engine_builder.quantize.plan import Plan, edge_tensors, make_plan
from engine_builder.quantize.recovery.bias import bias_offsets
from engine_builder.quantize.recovery.ranges import fit_ranges
from engine_builder.quantize.recovery.rounding import learn_rounding
from engine_builder.quantize.recovery.solution import SearchSettings, Solution
from engine_builder.quantize.steps import observe
from engine_builder.quantize.weights import WeightScales
from engine_builder.quantize.zero_points import choose_zero_points
from quantrt.tensors import Array, Shape

# A layer's name, its input's, and whether that has a zero point. A fit stays valid while these stay.
_Key = tuple[str, str, bool]


@dataclass
class Planner:
    settings: SearchSettings
    shapes: Mapping[str, Shape]
    range_samples: Samples
    weight_samples: Samples
    bias_samples: Samples
    max_fitted_depth: int
    _placed: tuple[FloatModel, list[str], Placement] | None = None
    _weights: dict[_Key, WeightScales] = field(default_factory=dict)
    _offsets: dict[_Key, Array | None] = field(default_factory=dict)

    def place(self, solution: Solution) -> Placement:
        model, in_float = solution.model, list(solution.harmful)
        if self._placed is None or self._placed[0] is not model or self._placed[1] != in_float:
            self._placed = model, in_float, self.settings.place(model, in_float, shapes=self.shapes)
        return self._placed[2]

    def plan(self, solution: Solution) -> Solution:
        """Return `solution` with the plan and the statistics that its choices lead to."""
        model, placement = solution.model, self.place(solution)
        statistics = observe(model, placement.activations, self.range_samples, solution.statistics)
        plan = make_plan(model, placement, statistics, solution.method)
        if solution.fits_ranges:
            plan = fit_ranges(model.graph, plan, statistics)
        if solution.shifts_ranges:
            plan = choose_zero_points(model.graph, plan)
        tensors = edge_tensors(model.graph)
        keys = {
            edge.node: (edge.node, tensors[edge].name, bool(entry.zero_point))
            for edge, entry in plan.activations.items()
            if edge.slot == 0 and Edge(edge.node, 1) in plan.weights
        }
        if solution.reconstructs_weights:
            plan = replace(plan, weights=plan.weights | self._reconstructed(model, plan, keys))
        if solution.corrects_biases:
            plan = replace(plan, bias_offsets=self._corrections(model, plan, keys))
        learned = {edge: own for edge, own in plan.weights.items() if own.learned is not None}
        return replace(solution, plan=plan, statistics=statistics, learned=learned)

    def _reconstructed(
        self, model: FloatModel, plan: Plan, keys: Mapping[str, _Key]
    ) -> dict[Edge, WeightScales]:
        if new := {name for name, key in keys.items() if key not in self._weights}:
            fitted = learn_rounding(model, plan.only(new), self.weight_samples, self.max_fitted_depth)
            self._weights |= {keys[name]: fitted[Edge(name, 1)] for name in new}
        return {Edge(name, 1): self._weights[key] for name, key in keys.items()}

    def _corrections(self, model: FloatModel, plan: Plan, keys: Mapping[str, _Key]) -> dict[str, Array]:
        if new := {name for name, key in keys.items() if key not in self._offsets}:
            offsets = bias_offsets(model, plan.only(new), self.bias_samples)
            self._offsets |= {keys[name]: offsets.get(name) for name in new}
        return {name: own for name, key in keys.items() if (own := self._offsets[key]) is not None}
