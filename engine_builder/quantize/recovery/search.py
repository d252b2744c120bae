"""Search for an accurate plan. Each step is tested on samples outside calibration, and kept if it helps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.checks.targets import Target
from engine_builder.data.samples import Samples
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.quantize.calibration.statistics import Statistics
from engine_builder.quantize.placement import Placement, keep_placement, place
from engine_builder.quantize.plan import Plan, make_plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.recovery.bias import bias_offsets
from engine_builder.quantize.recovery.distortion import Distortion
from engine_builder.quantize.recovery.equalize import Equalization, equalize, find_equalizations
from engine_builder.quantize.recovery.fallback import (
    choose_float_layers,
    measure_sensitivity,
    transformer_head,
)
from engine_builder.quantize.recovery.rounding import learn_rounding
from engine_builder.quantize.steps import observe
from engine_builder.quantize.weights import WeightScales
from quantrt.console import working
from quantrt.options import Effort, Method
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.tasks import task_of

TOO_SENSITIVE = "it is too sensitive to quantization"
# Below this distortion a model is left without the steps that cost time on the GPU.
_AIM_WITH_MULS_DB = 35.0
# A step that costs time on the GPU, or rests on few samples, must gain this much.
_WORTHWHILE_DB = 0.25
# The more a method clips, the worse it can fare on inputs unlike the tuning samples.
_METHOD_MARGINS_DB = {Method.MINMAX: _WORTHWHILE_DB, Method.PERCENTILE: 1.0, Method.ENTROPY: 2.0}
# What a layer costs to run besides its multiply-adds, in multiply-adds.
_LAYER_OVERHEAD = 6e6


@dataclass(frozen=True)
class _Budget:
    tuning_samples: int
    sensitivity_samples: int
    # For ranking the layers. Counted in work and not in time, so that builds can be repeated exactly.
    multiply_adds: float


_BUDGETS = {
    Effort.FAST: _Budget(6, 2, 3e10),
    Effort.DEFAULT: _Budget(16, 8, 1.2e12),
    Effort.BEST: _Budget(32, 16, 6e12),
}


@dataclass(frozen=True)
class SearchSettings:
    method: Method = Method.AUTO
    effort: Effort = Effort.DEFAULT
    recover: bool = True
    keep_placement: bool = False
    keep_float: Mapping[str, str] = field(default_factory=dict)
    aim_db: float | None = None
    touch_trained: bool = False
    # The TensorRT release whose fusion rules decide the placement.
    target: Target = Target.PORTABLE

    def place(self, model: FloatModel, harmful: Sequence[str] = (), *, can_measure: bool = True) -> Placement:
        keep_float = {**dict.fromkeys(harmful, TOO_SENSITIVE), **self.keep_float}
        if self.keep_placement:
            return keep_placement(model, keep_float)
        return place(model, can_measure=can_measure, keep_float=keep_float)


Settings = SearchSettings  # The released name.


class Alternative(NamedTuple):
    """Another point on the curve of cost against accuracy. `portable_graph(model, plan)` builds it."""

    label: str  # "faster" or "more-accurate"
    model: FloatModel
    plan: Plan


@dataclass(frozen=True)
class Solution:
    """A float model with its plan, and the choices that led there."""

    model: FloatModel
    method: Method
    plan: Plan = field(default_factory=Plan)
    statistics: Statistics = field(default_factory=dict)
    equalized: Sequence[str] = ()
    corrects_biases: bool = False
    learned: Mapping[Edge, WeightScales] = field(default_factory=dict)
    # Nodes that fell back to float.
    harmful: Sequence[str] = ()
    # Sensitivity: node -> the distortion that its pairs cause alone.
    harms: Mapping[str, float] = field(default_factory=dict)
    # At most two. The gate has not seen them.
    alternatives: Sequence[Alternative] = ()


def solve(
    model: FloatModel,
    reference: gs.Graph,
    samples: Samples,
    pipeline: Pipeline | None,
    work: Mapping[str, int],
    settings: SearchSettings,
) -> Solution:
    """Search for a plan. `work` is each layer's multiply-adds. Does not mutate `model`."""
    search = _Search(model, reference, samples, pipeline, work, settings)
    recover = settings.recover and not settings.keep_placement
    if recover:
        search.equalize_channels()
    if settings.method is Method.AUTO and settings.effort is not Effort.FAST:
        search.choose_method()
    if recover:
        search.correct_biases()
    if recover and settings.effort is Effort.BEST:
        search.learn_rounding()
    search.rank_layers()
    if recover:
        search.return_layers_to_float()
    return search.finish()


def _promises_enough(equalization: Equalization, plan: Plan) -> bool:
    """A Mul must halve the noise, unless it gives back scales that the source had for each channel."""
    merged = plan.activations[Edge(equalization.layers[0], 0)].origin == "merged"
    return (
        equalization.noise_after
        < (0.8 if equalization.folds_into or merged else 0.5) * equalization.noise_before
    )


class _Search:
    def __init__(
        self,
        model: FloatModel,
        reference: gs.Graph,
        samples: Samples,
        pipeline: Pipeline | None,
        work: Mapping[str, int],
        settings: SearchSettings,
    ) -> None:
        self.settings, self.pipeline, self.work = settings, pipeline, work
        self.budget = _BUDGETS[settings.effort]
        self.apart = len(samples) >= 12
        self.observed, self.tuning = samples, samples
        if self.apart:
            self.observed, self.tuning = samples.split(min(self.budget.tuning_samples, len(samples) // 3))
        self.feeds = list(self.tuning)
        self.distortion = Distortion(reference, self.feeds, pipeline)
        self.best = self._planned(
            Solution(model, Method.MSE if settings.method is Method.AUTO else settings.method)
        )
        self.best_db = self._decibels(self.best)

    def equalize_channels(self) -> None:
        start = self.best
        found = find_equalizations(start.model, start.plan, start.statistics)
        found = [each for each in found if self.settings.touch_trained or not each.requantizes]
        found = [each for each in found if _promises_enough(each, start.plan)]
        free, paid = ([each for each in found if bool(each.folds_into) == folds] for folds in (True, False))
        paid.sort(key=lambda each: each.noise_after - each.noise_before)
        counts = {len(paid)} if self.settings.effort is Effort.FAST else {0, (len(paid) + 3) // 4, len(paid)}
        known: Statistics = {}
        for muls in sorted(counts):
            if not (free or muls) or (
                muls and self.best_db >= max(_AIM_WITH_MULS_DB, self.settings.aim_db or 0)
            ):
                continue
            model, chosen = start.model.copy(), [*free, *paid[:muls]]
            changed = equalize(model, chosen)
            known = known or {name: own for name, own in start.statistics.items() if name not in changed}
            layers = [name for each in chosen for name in each.layers]
            candidate = replace(start, model=model, statistics=known, equalized=layers)
            known = self._try(candidate).statistics

    def choose_method(self) -> None:
        start = self.best
        if any(entry.origin != "trained" for entry in start.plan.activations.values()):
            with working("Comparing calibration methods"):
                for method, margin_db in _METHOD_MARGINS_DB.items():
                    self._try(replace(start, method=method), margin_db)

    def correct_biases(self) -> None:
        with working("Correcting biases"):
            self._try(replace(self.best, corrects_biases=True))

    def learn_rounding(self) -> None:
        learned = learn_rounding(self.best.model, self.best.plan, self.observed.spread(64))
        self._try(replace(self.best, learned=learned), margin_db=0)

    def rank_layers(self) -> None:
        model, plan = self.best.model, self.best.plan
        run_cost = sum(self.work.values()) + _LAYER_OVERHEAD * len(self.work) or 1
        runs = self.budget.multiply_adds / run_cost
        samples = int(np.clip(runs / max(len(plan.nodes), 1), 2, self.budget.sensitivity_samples))
        alone = Distortion(model.graph, self.feeds[:samples], self.pipeline)
        trials = max(int(runs / samples), 4)
        sensitivity = measure_sensitivity(
            plan.nodes, lambda nodes: alone(portable_graph(model, plan.only(nodes))), trials
        )
        self.best = replace(self.best, harms=sensitivity)

    def return_layers_to_float(self) -> None:
        task = task_of(self.pipeline.spec.decoder if self.pipeline else None)
        aim_db = max(task.target_sqnr_db, self.settings.aim_db or 0)
        start = self.best
        if self.best_db >= aim_db:
            return
        trained = {edge.node for edge, entry in start.plan.activations.items() if entry.origin == "trained"}
        sensitivity = {
            n: error for n, error in start.harms.items() if self.settings.touch_trained or n not in trained
        }
        # Sensitivities add up only roughly, so the aim is set a little beyond what is needed.
        excess = 1 - 10 ** ((self.best_db - aim_db - 1) / 10)
        harmful = choose_float_layers(
            start.model.graph, sensitivity, self.work, set(start.plan.float_layers), excess
        )
        if harmful:
            self._try(replace(start, harmful=harmful))
        head = [name for name in transformer_head(start.model.graph, self.work) if name in sensitivity]
        if head and self.best_db < aim_db:
            self._try(replace(start, harmful=head))

    def finish(self) -> Solution:
        """The tuning samples count towards the ranges in the end, unless time is short."""
        best = self.best
        if not self.apart or self.settings.effort is Effort.FAST:
            return best
        more = observe(best.model, best.plan.activations, self.tuning)
        return self._planned(
            replace(best, statistics={name: best.statistics[name] + own for name, own in more.items()})
        )

    def _try(self, candidate: Solution, margin_db: float = _WORTHWHILE_DB) -> Solution:
        candidate = self._planned(candidate)
        decibels = self._decibels(candidate)
        if decibels > self.best_db + margin_db:
            self.best, self.best_db = candidate, decibels
        return candidate

    def _planned(self, solution: Solution) -> Solution:
        model, placement = solution.model, self.settings.place(solution.model, solution.harmful)
        statistics = observe(model, placement.activations, self.observed, solution.statistics)
        plan = make_plan(model, placement, statistics, solution.method)
        plan = replace(
            plan, weights={edge: solution.learned.get(edge, own) for edge, own in plan.weights.items()}
        )
        if solution.corrects_biases:
            # Not from the tuning samples: a correction always looks good on those that it was fitted to.
            samples = self.observed.spread(self.budget.tuning_samples)
            plan = replace(plan, bias_offsets=bias_offsets(model, plan, samples))
        return replace(solution, plan=plan, statistics=statistics)

    def _decibels(self, solution: Solution) -> float:
        distortion = self.distortion(portable_graph(solution.model, solution.plan))
        return float(-10 * np.log10(np.clip(distortion, 1e-15, 1e15)))
