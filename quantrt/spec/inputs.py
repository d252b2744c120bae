"""A model's inputs besides the image, which tell it the image's size.

They get the size of the model's own input, whatever the image was. The boxes then come in input pixels, as
every decoder expects, and the value is the same for all images of a batch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from quantrt.errors import InputError
from quantrt.tensors import FREE, Array, Shape, TensorSpec

Holds = Literal["width_height", "height_width", "scale"]

_KNOWN: dict[str, Holds] = {
    "orig_target_sizes": "width_height",  # RT-DETR, D-FINE and DEIM.
    "image_shape": "height_width",  # The ONNX Model Zoo's YOLOv3.
    "im_shape": "height_width",  # This and the next are PaddleDetection's.
    "scale_factor": "scale",
}
_DTYPES = ("int32", "int64", "float16", "float32", "float64")


class SizeInput(BaseModel):
    """An entry of the spec's [inputs] table. A build fills in `dtype` and `shape` from the model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    holds: Holds
    dtype: Literal["int32", "int64", "float16", "float32", "float64"] = "float32"
    shape: Shape = (FREE, 2)

    @model_validator(mode="before")
    @classmethod
    def _a_word_says_what_it_holds(cls, value: Any) -> Any:
        return {"holds": value} if isinstance(value, str) else value

    def values(self, size_hw: tuple[int, int], batch: int) -> Array:
        pair = {"width_height": size_hw[::-1], "height_width": size_hw, "scale": (1, 1)}[self.holds]
        rows = [batch if size == FREE else size for size in self.shape[:-1]]
        return np.tile(np.array(pair, self.dtype), (*rows, 1))


def split_inputs(
    inputs: Sequence[TensorSpec], given: Mapping[str, SizeInput]
) -> tuple[TensorSpec, dict[str, SizeInput]]:
    """Return a model's image input, and the others: as `given` in a spec, or as their names show."""
    listing = ", ".join(map(str, inputs))
    holds = {**_KNOWN, **{name: each.holds for name, each in given.items()}}
    sizes = {
        one.name: SizeInput.model_validate({"holds": holds[one.name], "dtype": one.dtype, "shape": one.shape})
        for one in inputs
        if one.name in holds
        and one.dtype in _DTYPES
        and one.shape[-1:] in ((2,), (FREE,))
        and len(one.shape) < 3
    }
    if missing := next((name for name in given if name not in sizes), None):
        raise InputError(
            f"The spec fills in '{missing}', but that is no input of two numbers: the model takes {listing}. "
            "Correct it under [inputs]."
        )
    images = [one for one in inputs if one.name not in sizes]
    if len(images) != 1:
        raise InputError(
            f"A spec describes one image input, but the model takes {listing}. If another input is the "
            'image\'s size, add NAME = "width_height" or "height_width" under [inputs]. '
            "Otherwise build it from arrays in an .npz file, with no spec."
        )
    return images[0], sizes
