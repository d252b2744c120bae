"""The settings and the result of the search for a plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_builder.checks.targets import Target
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.quantize.calibration.statistics import Statistics
from engine_builder.quantize.placement import Placement, keep_placement, place
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.weights import WeightScales
from quantrt.options import Effort, Method
from quantrt.tensors import Shape

TOO_SENSITIVE = "it is too sensitive to quantization"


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
    # Reach the target SQNR at almost any predicted cost, as with `aim_db`.
    accuracy_first: bool = False

    def place(
        self,
        model: FloatModel,
        harmful: Sequence[str] = (),
        *,
        can_measure: bool = True,
        shapes: Mapping[str, Shape] | None = None,
    ) -> Placement:
        keep_float = {**dict.fromkeys(harmful, TOO_SENSITIVE), **self.keep_float}
        if self.keep_placement:
            return keep_placement(model, keep_float)
        return place(model, can_measure=can_measure, keep_float=keep_float, target=self.target, shapes=shapes)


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
    fits_ranges: bool = False
    shifts_ranges: bool = False
    reconstructs_weights: bool = False
    # Speed limited the recovery, so `accuracy_first` may give a more accurate plan.
    traded_accuracy: bool = False
