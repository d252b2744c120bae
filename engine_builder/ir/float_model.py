"""The one form that every dialect is lifted into: a float graph plus what the source knew of its ranges."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from quantrt.tensors import Array

Interval = tuple[float, float]
EVERYTHING: Interval = (-math.inf, math.inf)


class Edge(NamedTuple):
    """One input of one node. Ranges are keyed by it, since one tensor can have two."""

    node: str
    slot: int

    @classmethod
    def output(cls, position: int) -> "Edge":
        return cls("", position)


@dataclass(frozen=True)
class Grid:
    """The values that the source let an activation take: `step` apart, from `low` to `high`."""

    low: float
    high: float
    step: float | None  # None: computed at run time, or unusable.
    origin: str  # The source's Q node.
    run_time: bool = False
    # It reached this edge through nodes that keep the grid, and has no pair of its own here.
    inherited: bool = False
    # On the way it was averaged: the range still holds, but is likely too wide.
    averaged: bool = False
    # Several grids met in it, or it had a step for each channel; `step` is then the largest.
    merged: bool = False

    @property
    def fits_int8(self) -> bool:
        return self.step is not None and -self.low / self.step < 128.5 and self.high / self.step < 127.5

    @property
    def scale(self) -> float | None:
        """The symmetric INT8 scale that covers the range: the source's own, wherever that does."""
        if self.step is None or self.fits_int8:
            return self.step
        return float(np.float32(max(-self.low / 128, self.high / 127)))

    def within(self, bounds: Interval) -> "Grid":
        return replace(self, low=max(self.low, bounds[0]), high=min(self.high, bounds[1]))


@dataclass
class FloatModel:
    graph: gs.Graph
    grids: dict[Edge, Grid] = field(default_factory=dict)
    # The distance between a weight's values, shaped to broadcast over it.
    weight_steps: dict[Edge, Array] = field(default_factory=dict)
    # Relu and Clip nodes that do what a source quantizer's saturation did, by node name.
    saturations: dict[str, Grid] = field(default_factory=dict)

    def copy(self) -> "FloatModel":
        """Arrays are shared: passes replace them and never write into them."""
        return FloatModel(
            self.graph.copy(),
            dict(self.grids),
            dict(self.weight_steps),
            dict(self.saturations),
        )
