"""Tensor types, and the description of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from quantrt.errors import InputError

Array = NDArray[Any]
Tensors = dict[str, Array]
Shape = tuple[int, ...]

FREE = -1


class TensorSpec(BaseModel, frozen=True):
    """A graph input or output. An integer tensor with a `scale` stands for `(code - zero_point) * scale`."""

    name: str
    dtype: str
    shape: Shape
    scale: float | None = None
    zero_point: int = 0

    def fits(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (FREE, found) for wanted, found in zip(self.shape, shape, strict=True)
        )

    def real_values(self, array: Array) -> Array:
        if self.scale is None:
            return array.astype(np.float32) if array.dtype == np.float16 else array
        return (array.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def __str__(self) -> str:
        return f"'{self.name}' {self.dtype} {show_shape(self.shape)}"


def show_shape(shape: Sequence[int]) -> str:
    return "[" + ", ".join("?" if size == FREE else str(size) for size in shape) + "]"


def check_feeds(inputs: Sequence[TensorSpec], feeds: Mapping[str, Array]) -> None:
    """Raise InputError unless `feeds` has exactly these inputs, in their types and shapes."""
    if set(feeds) != {spec.name for spec in inputs}:
        raise InputError(f"The model takes {', '.join(map(str, inputs))}, but was given {sorted(feeds)}.")
    for spec in inputs:
        array = feeds[spec.name]
        if array.dtype != spec.dtype or not spec.fits(array.shape):
            raise InputError(
                f"The model takes {spec}, but was given {array.dtype} {show_shape(array.shape)}."
            )
