"""Restore classes that quantization lost because calibration treated their few samples as outliers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from engine_builder.data.samples import Samples
from engine_builder.evaluate.classes import ClassSurvey
from engine_builder.quantize.plan import edge_tensors
from engine_builder.quantize.recovery.search import Solution
from engine_builder.quantize.steps import observe

_SAMPLES_PER_CLASS = 4


def pin_classes(calibration: Samples, pool: Samples, survey: ClassSurvey, lost: Sequence[int]) -> Samples:
    """Add the clearest samples of the `lost` classes from `pool` to `calibration`, and pin them."""
    available = set(pool.items)
    pinned = {item for each in lost for item in survey.clearest(each, available)[:_SAMPLES_PER_CLASS]}
    wanted = pinned | set(calibration.items)
    return replace(pool, items=[item for item in pool.items if item in wanted], pinned=frozenset(pinned))


def cover_pinned(solution: Solution, calibration: Samples) -> Solution:
    """Widen the calibrated ranges until they clip nothing of the pinned samples.

    Every method but min-max clips a few large values, even if they are all that marks a class.
    """
    pinned = replace(calibration, items=[item for item in calibration.items if item in calibration.pinned])
    scales = {edge: own for edge, own in solution.plan.activations.items() if own.origin != "trained"}
    if not pinned or not scales:
        return solution
    tensors, statistics = edge_tensors(solution.model.graph), observe(solution.model, scales, pinned)
    widened = defaultdict[float, float](float)  # Tensors that share a scale must still share it.
    for edge, own in scales.items():
        widened[own.scale] = max(widened[own.scale], own.scale, statistics[tensors[edge].name].peak / 127)
    scales = {edge: replace(own, scale=widened[own.scale]) for edge, own in scales.items()}
    plan = replace(solution.plan, activations=solution.plan.activations | scales)
    return replace(solution, plan=plan, alternatives=())
