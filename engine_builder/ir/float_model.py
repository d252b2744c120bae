"""The form that every dialect is converted to: a float graph plus the source's quantization ranges."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from quantrt.tensors import Array

Interval = tuple[float, float]
EVERYTHING: Interval = (-math.inf, math.inf)


class Edge(NamedTuple):
    """One input of one node. Ranges are keyed by edge, since two consumers of a tensor can differ."""

    node: str
    slot: int

    @classmethod
    def output(cls, position: int) -> "Edge":
        return cls("", position)


@dataclass(frozen=True)
class Grid:
    """The source's quantization grid for an activation: values `step` apart, from `low` to `high`."""

    low: float
    high: float
    step: float | None  # None: computed at run time, or unusable.
    origin: str  # The source's Q node.
    run_time: bool = False
    # Propagated through nodes that preserve the grid: this edge had no Q/DQ pair of its own.
    inherited: bool = False
    # Propagated through an average: the range still holds, but is likely too wide.
    averaged: bool = False
    # Combined from several grids or from per-channel scales; `step` is then the largest.
    merged: bool = False

    @property
    def fits_int8(self) -> bool:
        return self.step is not None and -self.low / self.step < 128.5 and self.high / self.step < 127.5

    @property
    def scale(self) -> float | None:
        """The symmetric INT8 scale that covers the range. It is the source's scale if that fits."""
        if self.step is None or self.fits_int8:
            return self.step
        return float(np.float32(max(-self.low / 128, self.high / 127)))

    def within(self, bounds: Interval) -> "Grid":
        """Return the grid with its range clamped to `bounds`."""
        return replace(self, low=max(self.low, bounds[0]), high=min(self.high, bounds[1]))


@dataclass
class FloatModel:
    """A float graph, with the activation grids and weight scales of the source."""

    graph: gs.Graph
    grids: dict[Edge, Grid] = field(default_factory=dict)
    # Each weight's quantization scale, shaped to broadcast over it.
    weight_steps: dict[Edge, Array] = field(default_factory=dict)
    # Relu and Clip nodes that reproduce the saturation of a source quantizer, by node name.
    saturations: dict[str, Grid] = field(default_factory=dict)

    def copy(self) -> "FloatModel":
        """Copy the model. Arrays are shared, so passes must replace them and never write into them."""
        return FloatModel(
            self.graph.copy(),
            dict(self.grids),
            dict(self.weight_steps),
            dict(self.saturations),
        )
