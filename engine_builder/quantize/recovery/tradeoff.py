"""The recovery steps that slow the engine, ordered by the distortion that they remove per unit of time."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.quantize.cost.estimate import Estimate
from engine_builder.quantize.placement import Placement, Placer
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.recovery.equalize import Equalization, equalize
from engine_builder.quantize.recovery.fallback import (
    MAX_FLOAT_LAYER_SHARE,
    MAX_FLOAT_WORK_SHARE,
    choose_float_layers,
    transformer_head,
)

# Each candidate costs a pass over the graph, so only the most sensitive nodes are considered.
_CANDIDATES, _MAX_RUN_AT_THE_INPUT = 24, 12
# Even a step that is predicted to be free is given this share of FP16's time, so that it must gain something.
_MIN_COST = 0.001
# A step that removes this share of all distortion is taken whatever its rate, in two cases: the model is
# broken without it, or the share is many times its cost.
_DECISIVE_SHARE, _BROKEN_FACTOR, _SHARE_PER_COST = 0.25, 4, 15
_NOTABLE_SHARE = 0.02


@dataclass(frozen=True, eq=False)
class Step:
    """Either nodes that fall back to float, or an equalization that takes a Mul."""

    float_nodes: Sequence[str] = ()
    mul: Equalization | None = None
    gain: float = 0.0  # The distortion that it removes.
    cost: float = 0.0  # The predicted time that it adds, as a share of FP16's.
    added_bytes: float = 0.0  # Likewise, if no unconfirmed fusion happens.

    @property
    def rate(self) -> float:
        return math.inf if self.cost < -_MIN_COST else self.gain / max(self.cost, _MIN_COST)

    def is_decisive(self, distortion: float, aim: float) -> bool:
        cheap = self.gain >= _SHARE_PER_COST * self.cost * distortion
        return self.gain >= _DECISIVE_SHARE * distortion and (cheap or self.gain >= _BROKEN_FACTOR * aim)


def cut_curve(
    curve: Sequence[Step], distortion: float, aim: float, rate: float, spare_bytes: float = math.inf
) -> Sequence[Step]:
    """Keep the first steps, as many as make distortion above the aim plus `rate` times the cost least.

    Unless a step is decisive, the bytes that they add stay within `spare_bytes`.
    """
    totals, cost = [max(distortion, aim)], 0.0
    for step in curve:
        decisive = step.is_decisive(distortion, aim)
        cost += 0 if decisive else step.cost
        distortion, spare_bytes = distortion - step.gain, spare_bytes - step.added_bytes
        totals.append(max(distortion, aim) + rate * cost if decisive or spare_bytes >= 0 else math.inf)
    return curve[: totals.index(min(totals))]


def _priority(step: Step, distortion: float, min_rate: float) -> tuple[bool, bool, float, float]:
    """Steps that gain next to nothing wait, or they would use up the limits on float layers."""
    worthwhile = step.rate >= min_rate or step.gain >= _DECISIVE_SHARE * distortion
    return worthwhile, step.gain >= _NOTABLE_SHARE * distortion, step.rate, -step.cost


class Tradeoff:
    """`sensitivity` holds the nodes that may be changed, and `work` each layer's multiply-adds."""

    def __init__(
        self,
        model: FloatModel,
        plan: Plan,
        placement: Placement,
        placer_of: Callable[[FloatModel], Placer],
        sensitivity: Mapping[str, float],
        work: Mapping[str, int],
    ) -> None:
        self._model, self._plan, self._placement, self._placer_of = model, plan, placement, placer_of
        self._placer, self._left = placer_of(model), dict(sensitivity)
        transposed = {node.name for node in model.graph.nodes if node.op == "ConvTranspose"}
        # A transformer head is one island with a limit of its own, so it uses up none of the others.
        self._head = transformer_head(model.graph, work)
        self._work = {name: own for name, own in work.items() if name not in transposed.union(self._head)}
        self._fp16 = self._placer.estimate_fp16()
        self._start = self._now = self._placer.estimate(placement)
        self.byte_ratio = self._start.bytes / (self._fp16.bytes or 1)
        self._in_float: set[str] = set()

    def curve(self, equalizations: Sequence[Equalization], distortion: float, min_rate: float) -> list[Step]:
        """Order the steps down to `min_rate`. Each one's figures assume that all earlier ones are taken."""
        options = [Step(mul=each) for each in equalizations if not each.folds_into]
        ranked = sorted(options, key=self._gain, reverse=True)[:_CANDIDATES]
        hopeful = [
            s.mul
            for s in ranked
            if s.mul and self._gain(s) >= min(min_rate * _MIN_COST, _DECISIVE_SHARE * distortion)
        ]
        muls, curve = [self._mul_step(each) for each in hopeful], []
        head = Step([name for name in self._head if name in self._left])
        queue = [self._priced(step) for step in (*muls, *self._float_candidates(), head)]
        while queue := [replace(step, gain=gain) for step in queue if (gain := self._gain(step)) > 0]:
            best = max(queue, key=lambda step: _priority(step, distortion, min_rate))
            if not _priority(best, distortion, min_rate)[0]:
                break
            queue.remove(best)
            if self._within_limits(best.float_nodes):
                curve.append(best)
                distortion -= best.gain
                self._take(best)
                if best.float_nodes:  # Its neighbours now share its reformats.
                    queue = [self._priced(step) for step in queue]
        return curve

    def _float_candidates(self) -> list[Step]:
        together = {name: nodes for nodes in self._placement.together for name in nodes}
        worst = sorted(self._left, key=self._left.__getitem__, reverse=True)[:_CANDIDATES]
        layers = [name for name in self._work if name not in self._placement.float_layers]
        runs = [layers[:length] for length in range(2, _MAX_RUN_AT_THE_INPUT + 1)]
        runs += [run[1:] for run in runs]  # The stem is often too much of the work.
        runs.append(
            choose_float_layers(
                self._model.graph, self._left, self._work, set(self._placement.float_layers), 1
            )
        )
        options = dict.fromkeys(tuple(nodes) for nodes in (*(together.get(n, [n]) for n in worst), *runs))
        return [
            Step(nodes) for nodes in options if self._left.keys() >= set(nodes) and self._within_limits(nodes)
        ]

    def _within_limits(self, nodes: Collection[str]) -> bool:
        new = self._work.keys() & set(nodes)
        layers = self._work.keys() & {*self._placement.float_layers, *self._in_float, *new}
        return not new or (
            len(layers) <= MAX_FLOAT_LAYER_SHARE * len(self._work)
            and sum(self._work[name] for name in layers) <= MAX_FLOAT_WORK_SHARE * sum(self._work.values())
        )

    def _gain(self, step: Step) -> float:
        if step.mul is None:
            return math.fsum(self._left[name] for name in step.float_nodes)
        return (1 - self._share_left(step.mul)) * math.fsum(
            self._left.get(name, 0) for name in step.mul.layers
        )

    def _share_left(self, mul: Equalization) -> float:
        entry = self._plan.activations[Edge(mul.layers[0], 0)]
        # The Mul's result has no zero point, so it loses what that gained.
        return min(mul.noise_after / max(mul.noise_before, 1e-30) * (entry.scale / entry.step) ** 2, 1)

    def _mul_step(self, mul: Equalization) -> Step:
        model = self._model.copy()
        equalize(model, [mul])
        return self._with_cost(
            Step(mul=mul), self._placer_of(model).estimate(self._placement).minus(self._start)
        )

    def _priced(self, step: Step) -> Step:
        if step.mul is not None or self._gain(step) <= 0:
            return step
        after = self._placer.estimate(self._placement, self._in_float.union(step.float_nodes))
        return self._with_cost(step, after.minus(self._now))

    def _with_cost(self, step: Step, change: Estimate) -> Step:
        fp16 = self._fp16
        return replace(
            step, cost=change.time / (fp16.time or 1), added_bytes=change.bytes / (fp16.bytes or 1)
        )

    def _take(self, step: Step) -> None:
        if step.mul is None:
            self._in_float.update(step.float_nodes)
            self._left.update(dict.fromkeys(step.float_nodes, 0.0))
            self._now = self._placer.estimate(self._placement, self._in_float)
        else:
            for name in self._left.keys() & step.mul.layers:
                self._left[name] *= self._share_left(step.mul)
