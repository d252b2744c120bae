"""Search for the fastest plan that keeps the accuracy.

The steps that cost no time on the GPU come first. Each is tested on samples that it was not fitted to.
Steps that break a fusion follow, as far as the accuracy that they win is worth their predicted time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.data.samples import Samples
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.quantize.cost.dataflow import tensor_shapes
from engine_builder.quantize.placement import Placer
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.recovery.distortion import Distortion
from engine_builder.quantize.recovery.equalize import Equalization, equalize, find_equalizations
from engine_builder.quantize.recovery.fallback import measure_sensitivity, transformer_head
from engine_builder.quantize.recovery.noise import layer_noises
from engine_builder.quantize.recovery.planner import Planner
from engine_builder.quantize.recovery.solution import Alternative, SearchSettings, Solution
from engine_builder.quantize.recovery.tradeoff import Step, Tradeoff, cut_curve
from engine_builder.quantize.steps import observe
from quantrt.console import working
from quantrt.options import Effort, Method
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.tasks import task_of

__all__ = ["Alternative", "SearchSettings", "Settings", "Solution", "solve"]

Settings = SearchSettings  # The released name.

# Two measurements on the tuning samples must differ by this much to count as different.
_WORTHWHILE_DB = 0.25
# A step that reduces every layer's own error is kept, unless the outputs get clearly worse.
_SURE_GAIN_DB = -1.0
# The more a method clips, the worse it can fare on inputs unlike the tuning samples.
_METHOD_MARGINS_DB = {Method.MINMAX: _WORTHWHILE_DB, Method.PERCENTILE: 1.0, Method.ENTROPY: 2.0}
# What a layer costs to run besides its multiply-adds, in multiply-adds.
_LAYER_OVERHEAD = 6e6
# Free steps stop this far beyond the target, which saves build time.
_AMPLE_DB = 10
# A layer this noisy will get a Mul or fall back to float. Until then it would hide what other steps gain.
_HOPELESS_NOISE, _MAX_HOPELESS_SHARE = 0.02, 0.05
# A step must remove this many times the target distortion for each 100% of FP16's time that it adds.
_MIN_RATE, _MIN_RATE_IF_REQUIRED = 150, 1
# Steps stop before the engine moves this share of FP16's bytes, even if no unconfirmed fusion happens.
_MAX_BYTE_RATIO = 0.84
# The alternatives have a higher and a lower aim and rate. Each must differ in cost to be worth storing.
_ALTERNATIVE_FACTOR, _MIN_COST_APART = 4, 0.015
_ALTERNATIVES = {"more-accurate": 1 / _ALTERNATIVE_FACTOR, "faster": _ALTERNATIVE_FACTOR}


@dataclass(frozen=True)
class _Budget:
    tuning_samples: int
    sensitivity_samples: int
    # A constant number of runs keeps the time linear in the size of the model.
    sensitivity_trials: int
    # For measuring sensitivity. Counted in work and not in time, so that builds can be repeated exactly.
    multiply_adds: float
    fitting_samples: int
    max_fitted_depth: int


_BUDGETS = {
    Effort.FAST: _Budget(6, 2, 16, 3e10, 1, 0),
    Effort.DEFAULT: _Budget(16, 8, 48, 1.2e12, 32, 1200),
    Effort.BEST: _Budget(32, 16, 160, 6e12, 64, 4608),
}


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
    recover, thorough = settings.recover and not settings.keep_placement, settings.effort is not Effort.FAST
    if recover:
        search.spare_transformer_head()
        search.fold_equalizations()
        search.ignore_hopeless_layers()
    if settings.method is Method.AUTO and thorough:
        search.choose_method()
    if recover:
        search.refine_ranges()
    if thorough:
        search.calibrate_on_all_samples()
    if recover:
        search.reconstruct()
    search.measure_sensitivity()
    if recover:
        search.trade_time_for_accuracy()
    return search.best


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
        task = task_of(pipeline.spec.decoder if pipeline else None)
        self.aim_db = max(task.target_sqnr_db, settings.aim_db or 0)
        self.samples = fitting = self.tuning = samples
        if len(samples) >= 12:
            fitting, self.tuning = samples.split(min(self.budget.tuning_samples, len(samples) // 3))
        self.feeds = list(self.tuning)
        self.distortion = Distortion(reference, self.feeds, pipeline)
        self.shapes = tensor_shapes(model.graph, {name: x.shape for name, x in self.feeds[0].items()})
        few = fitting.spread(self.budget.fitting_samples), fitting.spread(self.budget.tuning_samples)
        self.planner = Planner(settings, self.shapes, fitting, *few, self.budget.max_fitted_depth)
        self.ignored: set[str] = set()
        method = Method.MSE if settings.method is Method.AUTO else settings.method
        self.best = self.planner.plan(Solution(model, method))
        self.best_db = self._decibels(self.best)

    def spare_transformer_head(self) -> None:
        """Return a DETR's decoder to float if it misses the aim on its own.

        This comes first, because its error would hide what every other step gains.
        """
        best = self.best
        head = [name for name in transformer_head(best.model.graph, self.work) if name in best.plan.nodes]
        trained = {edge.node for edge, entry in best.plan.activations.items() if entry.origin == "trained"}
        if (
            not head
            or self.best_db >= self.aim_db
            or (trained & set(head) and not self.settings.touch_trained)
        ):
            return
        if self._decibels(replace(best, plan=best.plan.only(set(head)))) < self.aim_db:
            self._try(replace(best, harmful=head), -np.inf)

    def fold_equalizations(self) -> None:
        start = self.best
        found = [e for e in self._equalizations() if e.folds_into and e.noise_after < 0.8 * e.noise_before]
        if found:
            model = start.model.copy()
            changed = set(equalize(model, found))
            known = {name: own for name, own in start.statistics.items() if name not in changed}
            layers = [name for each in found for name in each.layers]
            self._try(replace(start, model=model, statistics=known, equalized=layers), 0)

    def choose_method(self) -> None:
        start = self.best
        if any(entry.origin != "trained" for entry in start.plan.activations.values()):
            with working("Comparing calibration methods"):
                for method, margin_db in _METHOD_MARGINS_DB.items():
                    self._try(replace(start, method=method), margin_db)

    def ignore_hopeless_layers(self) -> None:
        if self.best_db < self.aim_db:
            noises = self._expected_noise()
            worst = sorted(noises, key=lambda name: -noises[name])[: int(_MAX_HOPELESS_SHARE * len(noises))]
            self._ignore({name for name in worst if noises[name] > _HOPELESS_NOISE})

    def refine_ranges(self) -> None:
        if self.best_db < self.aim_db or self.ignored:
            with working("Refining the ranges"):
                self._try(replace(self.best, shifts_ranges=True), _SURE_GAIN_DB)
                if self.settings.method is Method.AUTO:
                    self._try(replace(self.best, fits_ranges=True))

    def calibrate_on_all_samples(self) -> None:
        """The choices about ranges are made, so the tuning samples can count towards them."""
        if self.tuning is not self.samples:
            best = self.best
            more = observe(best.model, best.plan.activations, self.tuning)
            self.planner.range_samples = self.samples
            self._try(
                replace(best, statistics={n: best.statistics[n] + own for n, own in more.items()}), -np.inf
            )

    def reconstruct(self) -> None:
        needed = self.best_db < self.aim_db + _AMPLE_DB or self.ignored or self.settings.effort is Effort.BEST
        if needed and self.budget.max_fitted_depth:
            self._try(replace(self.best, reconstructs_weights=True), _SURE_GAIN_DB)
        with working("Correcting biases"):
            self._try(replace(self.best, corrects_biases=True), 0)
        self._ignore(set())

    def measure_sensitivity(self) -> None:
        model, plan = self.best.model, self.best.plan
        together = {nodes[0]: nodes for nodes in self.planner.place(self.best).together}
        followers = {name for nodes in together.values() for name in nodes[1:]}
        placed = set(plan.nodes) - followers
        units = [node.name for node in model.graph.nodes if node.name in placed]
        runs = self.budget.multiply_adds / (sum(self.work.values()) + _LAYER_OVERHEAD * len(self.work) or 1)
        trials = min(len(units), self.budget.sensitivity_trials)
        samples = int(np.clip(runs / max(trials, 1), 2, self.budget.sensitivity_samples))
        alone, noises = Distortion(model.graph, self.feeds[:samples], self.pipeline), self._expected_noise()
        usual = float(np.median(list(noises.values()))) if noises else 1.0

        def distortion_of(names: Sequence[str]) -> float:
            return alone(
                portable_graph(model, plan.only({n for name in names for n in together.get(name, [name])}))
            )

        expected = {name: noises.get(name, usual) for name in units}
        measured = measure_sensitivity(
            units, distortion_of, min(trials, max(int(runs / samples), 4)), expected
        )
        decoder, total = self.pipeline and self.pipeline.spec.decoder, sum(measured.values())
        if decoder and not decoder.rows_line_up and total > (distortion := 10 ** (-self.best_db / 10)):
            # Any one layer's noise changes which rows are selected, so the sum counts that error many times.
            measured = {name: own * distortion / total for name, own in measured.items()}
        self.best = replace(
            self.best,
            harms={
                n: own / len(nodes)
                for name, own in measured.items()
                for nodes in [together.get(name, [name])]
                for n in nodes
            },
        )

    def trade_time_for_accuracy(self) -> None:
        if self.best_db >= self.aim_db:
            return
        start, distortion = self.best, 10 ** (-self.best_db / 10)
        # Sensitivities add up only roughly, so the aim is set a little beyond what is needed.
        aim = 0.8 * 10 ** (-self.aim_db / 10)
        insists = self.settings.accuracy_first or bool(self.settings.aim_db)
        rate, tradeoff = aim * (_MIN_RATE_IF_REQUIRED if insists else _MIN_RATE), self._tradeoff()
        with working("Weighing accuracy against speed"):
            curve = tradeoff.curve(self._equalizations(), distortion, rate / _ALTERNATIVE_FACTOR)
        spare = _MAX_BYTE_RATIO - tradeoff.byte_ratio
        # A model that starts above the limit has no clear gain over FP16 to protect.
        spare = spare if spare > 0 and not insists else np.inf
        chosen, alternatives = cut_curve(curve, distortion, aim, rate, spare), []
        self.best = start = replace(
            start, traded_accuracy=not insists and distortion - sum(s.gain for s in chosen) > aim
        )
        for label, factor in _ALTERNATIVES.items() if self.settings.effort is not Effort.FAST else ():
            steps = cut_curve(curve, distortion, factor * aim, factor * rate, spare if factor > 1 else np.inf)
            if abs(sum(step.cost for step in steps) - sum(step.cost for step in chosen)) >= _MIN_COST_APART:
                other = self.planner.plan(_with_steps(start, steps))
                start = replace(start, statistics=other.statistics)
                alternatives.append(Alternative(label, other.model, other.plan))
        if not chosen or self._try(_with_steps(start, chosen), 0):
            self.best = replace(self.best, alternatives=alternatives)

    def _tradeoff(self) -> Tradeoff:
        best, settings = self.best, self.settings
        trained = {edge.node for edge, entry in best.plan.activations.items() if entry.origin == "trained"}
        movable = {
            name: own for name, own in best.harms.items() if settings.touch_trained or name not in trained
        }
        placer_of = partial(Placer, can_measure=True, target=settings.target, shapes=self.shapes)
        return Tradeoff(best.model, best.plan, self.planner.place(best), placer_of, movable, self.work)

    def _equalizations(self) -> list[Equalization]:
        found = find_equalizations(self.best.model, self.best.plan, self.best.statistics, self.shapes)
        return [each for each in found if self.settings.touch_trained or not each.requantizes]

    def _expected_noise(self) -> dict[str, float]:
        best = self.best
        return {
            name: noise.of_input(best.plan.activations[Edge(name, 0)].step)
            for name, noise in layer_noises(best.model.graph, best.plan, best.statistics).items()
        }

    def _ignore(self, layers: set[str]) -> None:
        if layers != self.ignored:
            self.ignored = layers
            self.best_db = self._decibels(self.best)

    def _try(self, candidate: Solution, margin_db: float = _WORTHWHILE_DB) -> bool:
        candidate = self.planner.plan(candidate)
        same = candidate.model is self.best.model and _same_plan(candidate.plan, self.best.plan)
        decibels = self.best_db if same else self._decibels(candidate)
        if better := decibels > self.best_db + margin_db:
            self.best, self.best_db = candidate, decibels
        return better

    def _decibels(self, solution: Solution) -> float:
        plan = solution.plan.only(set(solution.plan.nodes) - self.ignored) if self.ignored else solution.plan
        distortion = self.distortion(portable_graph(solution.model, plan))
        return float(-10 * np.log10(np.clip(distortion, 1e-15, 1e15)))


def _same_plan(first: Plan, second: Plan) -> bool:
    """True if two plans of one model are certain to give the same graph."""
    fitted = any(
        plan.bias_offsets or any(w.learned is not None for w in plan.weights.values())
        for plan in (first, second)
    )
    return not fitted and first.activations == second.activations


def _with_steps(start: Solution, steps: Sequence[Step]) -> Solution:
    in_float = list(dict.fromkeys(name for step in steps for name in step.float_nodes))
    muls = [step.mul for step in steps if step.mul and not set(step.mul.layers) <= set(in_float)]
    model = start.model.copy() if muls else start.model
    if muls:
        equalize(model, muls)
    equalized = [*start.equalized, *(name for mul in muls for name in mul.layers)]
    return replace(start, model=model, equalized=equalized, harmful=[*start.harmful, *in_float])
