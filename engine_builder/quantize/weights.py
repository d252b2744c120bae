"""Symmetric INT8 scales for weights, one for each output channel."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.operators import output_channel_axis
from engine_builder.normalize.dialects.repair import usable
from engine_builder.quantize.calibration.statistics import by_channel
from quantrt.errors import InputError
from quantrt.tensors import Array


@dataclass(frozen=True, eq=False)
class WeightScales:
    scales: Array  # A scalar where `axis` is None.
    axis: int | None
    origin: Literal["trained", "requantized", "measured"]
    # The integers to use, where they were learned and are not simply the nearest.
    learned: Array | None = None

    def spread(self, rank: int) -> Array:
        return self.scales.reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def rounded(self, weights: Array) -> Array:
        """Return the weights after quantizing and dequantizing them."""
        scales = self.spread(weights.ndim)
        codes = np.rint(weights / scales).clip(-128, 127) if self.learned is None else self.learned
        return np.asarray(codes * scales + 0, np.float32)  # Adding zero turns -0.0 into 0.0.


def weight_scales(layer: gs.Node, slot: int, steps: Array | None) -> WeightScales:
    """Choose a layer's weight scales. Channels whose trained `steps` fit INT8 keep them."""
    weights = layer.inputs[slot].values
    per_channel = slot == 1 and weights.ndim > 1 and layer.op != "ConvTranspose"
    axis = output_channel_axis(layer, weights.ndim) if per_channel else None

    def rows(values: Array) -> Array:
        return values.reshape(1, -1) if axis is None else by_channel(values, axis)

    low, high = rows(weights).min(axis=1), rows(weights).max(axis=1)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError(
            f"The weights of '{layer.name}' hold NaN or infinity. Train or export the model again."
        )
    scales = np.maximum(-low, high) / np.float32(127)
    # An empty channel borrows a scale: TensorRT refuses zero, and divides the bias by it.
    scales = np.where(usable(scales), scales, scales.max() if usable(scales).any() else np.float32(1))
    origin: Literal["trained", "requantized", "measured"] = "measured"
    if steps is not None:
        own = rows(steps.reshape((1,) * (weights.ndim - steps.ndim) + steps.shape))
        step = own.max(axis=1)
        kept = usable(step) & (own.min(axis=1) == step) & (-low < 128.5 * step) & (high < 127.5 * step)
        scales = np.where(kept, step, scales)
        origin = "trained" if (kept | ((low == 0) & (high == 0))).all() else "requantized"
    return WeightScales(scales.astype(np.float32).reshape(() if axis is None else -1), axis, origin)
