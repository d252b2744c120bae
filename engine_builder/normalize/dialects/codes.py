"""Describe quantized integer tensors by their real values, and recover the scale of integer outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import produced_by, producer, values_of
from engine_builder.ir.float_model import Grid
from engine_builder.normalize.dialects.repair import usable
from quantrt.errors import InputError
from quantrt.tensors import Array

_COMPARED_DEPTH = 8


@dataclass(frozen=True)
class Codes:
    """A quantized tensor: the integers `real / scale + zero`."""

    real: gs.Tensor
    scale: Array | gs.Variable
    zero: Array | None  # None: computed at run time.
    limits: tuple[int, int]
    dtype: np.dtype[Any]
    origin: str
    # False where scales by channel are not known to broadcast over `real`.
    aligned: bool = True

    def ends(self) -> Array | None:
        """Return [lows, highs] of the real range per channel, or None without usable constant scales."""
        if not isinstance(self.scale, np.ndarray) or self.zero is None or not usable(self.scale).all():
            return None
        return np.sort(
            np.array([(limit - self.zero) * self.scale for limit in self.limits], np.float32), axis=0
        )

    def grid(self) -> Grid:
        ends = self.ends()
        if ends is None:
            unsigned = self.zero is not None and bool((self.zero <= self.limits[0]).all())
            run_time = not isinstance(self.scale, np.ndarray) or self.zero is None
            return Grid(0.0 if unsigned else -np.inf, np.inf, None, self.origin, run_time)
        step = float(np.abs(self.scale).max())
        return Grid(float(ends.min()), float(ends.max()), step, self.origin, merged=bool(np.ptp(self.scale)))

    def constants(self) -> tuple[Array, Array]:
        """Return the scale and zero point. Raises if they are not usable constants."""
        if self.zero is None or self.ends() is None or not (self.aligned or np.size(self.scale) == 1):
            raise InputError(
                f"Cannot normalize '{self.origin}': its integers are used as numbers or with another "
                "scale, and its own scale is not a usable constant. Build from the float model."
            )
        return self.scale, self.zero

    def reads_like(self, other: "Codes") -> bool:
        """Check whether both have the same scale and zero point."""
        if isinstance(self.scale, np.ndarray) and isinstance(other.scale, np.ndarray):
            same_scale = np.array_equal(self.scale.ravel(), other.scale.ravel(), equal_nan=True)
        else:
            same_scale = _computed_alike(self.scale, other.scale, _COMPARED_DEPTH)
        if self.zero is None or other.zero is None:
            return same_scale and self.zero is other.zero
        return same_scale and bool((self.zero.ravel() == other.zero.ravel()).all())


def _computed_alike(first: Any, second: Any, depth: int) -> bool:
    """Compare two subgraphs. Exporters may duplicate a run-time scale's nodes for Q and DQ."""
    if first is second:
        return True
    if isinstance(first, gs.Constant) and isinstance(second, gs.Constant):
        return np.array_equal(first.values, second.values)
    if not (depth and isinstance(first, gs.Variable) and isinstance(second, gs.Variable)):
        return False
    one, other = producer(first), producer(second)
    if one is None or other is None or len(one.outputs) > 1:
        return False
    same_node = (one.op, one.attrs, len(one.inputs)) == (other.op, other.attrs, len(other.inputs))
    return same_node and all(
        _computed_alike(*pair, depth - 1) for pair in zip(one.inputs, other.inputs, strict=True)
    )


def rounding_parameters(tensor: gs.Tensor) -> tuple[float, int] | None:
    """Return (scale, zero point) if `tensor` is Round(x / scale) plus an optional integer."""
    zero = 0.0
    if (add := produced_by(tensor, "Add")) and (offset := _scalar(add.inputs[1])) is not None:
        tensor, zero = add.inputs[0], offset
    rounding = produced_by(tensor, "Round")
    division = produced_by(rounding.inputs[0], "Div") if rounding else None
    scale = _scalar(division.inputs[1]) if division else None
    return None if scale is None or not zero.is_integer() else (scale, int(zero))


def output_coding(output: gs.Tensor) -> tuple[float, int] | None:
    """Return (scale, zero point) of a quantized graph output, or None."""
    cast = produced_by(output, "Cast")
    clip = produced_by(cast.inputs[0], "Clip") if cast else None
    return rounding_parameters(clip.inputs[0]) if clip else None


def _scalar(tensor: gs.Tensor) -> float | None:
    values = values_of(tensor)
    return float(values.item()) if values is not None and values.size == 1 else None
