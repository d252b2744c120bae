"""The decoder interface, the base of all box decoders, and activation functions."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, ClassVar, Literal

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from quantrt.errors import InputError
from quantrt.tensors import Array, Shape, show_shape
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Result

# NMS is quadratic in the number of boxes, so only the best ones enter it.
MAX_CANDIDATES = 2000

Fraction = Annotated[float, Field(ge=0, le=1)]

# The activation that the decoder must apply to a model's scores.
Activation = Literal["none", "sigmoid", "softmax"]


class Decoder(BaseModel):
    """A decoder's fields are the keys of the spec's [decoder] table."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # The name of a task in `quantrt.vision.tasks`.
    task: ClassVar[str]
    # Whether an output row stands for the same place in every image. Sorted or selected rows do not.
    rows_line_up: ClassVar[bool] = True
    # Whether the outputs of a batch can be cut along their first axis, if they have a batch axis.
    splits_by_image: ClassVar[bool] = True
    # Whether an engine may replace the first output's logits by their argmax. If so, it has a `layout` field.
    takes_label_map: ClassVar[bool] = False

    type: str

    @abstractmethod
    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int | None:
        """Return the number of classes, if the outputs show it. Raise InputError if they do not fit."""

    @abstractmethod
    def decode(self, outputs: Sequence[Array], framing: Framing) -> Result:
        """Decode the first image of the batch."""

    def with_output_names(self, output_names: Sequence[str]) -> "Decoder":
        """Return the decoder with any settings that follow from the model's output names filled in."""
        return self

    def every_anchor(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections | None:
        """Return all boxes with no threshold, if it gives boxes. A build measures small errors on them."""
        return None

    def misfit(
        self, outputs: Sequence[Array], expected: str, fix: str = "Choose another preset."
    ) -> InputError:
        """Return the error for outputs whose shapes do not match this decoder."""
        shapes: list[Shape] = [output.shape for output in outputs]
        found = ", ".join(map(show_shape, shapes))
        return InputError(f"The '{self.type}' decoder expects {expected}, but the model gives {found}. {fix}")


class BoxDecoder(Decoder):
    task = "detection"

    score_threshold: Fraction = 0.25
    iou_threshold: Fraction = 0.45
    max_detections: Annotated[int, Field(ge=1, le=MAX_CANDIDATES)] = 100
    # The ids to keep. None keeps all.
    classes: tuple[Annotated[int, Field(ge=0)], ...] | None = None

    @abstractmethod
    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        """Return the boxes above the score threshold, in input pixels, each with its best class."""

    def every_anchor(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self.model_copy(update={"score_threshold": -1.0}).candidates(outputs, input_hw)

    def decode(self, outputs: Sequence[Array], framing: Framing) -> Detections:
        found = self.candidates(outputs, framing.input_hw)
        if self.classes is not None:
            found = found[np.isin(found.class_ids, self.classes)]
        found = found.in_image(framing)
        # This also drops boxes that lie wholly in the padding, and NaNs.
        left, top, right, bottom = found.boxes_xyxy.T
        rows = np.flatnonzero((right > left) & (bottom > top))
        found = found[rows[np.argsort(-found.scores[rows], kind="stable")[:MAX_CANDIDATES]]]
        if len(found) > 1 and (threshold := self._nms_threshold(outputs, framing.input_hw)) < 1:
            return found[self._suppress(found, threshold)[: self.max_detections]]
        return found[: self.max_detections]

    def class_values(self, outputs: Sequence[Array]) -> Array:
        """Return the candidates' class ids before rounding, if the model gives ids and not class scores."""
        return np.zeros(0)

    def _nms_threshold(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> float:
        return self.iou_threshold

    def _suppress(self, found: Detections, iou_threshold: float) -> Array:
        """Return the rows that per-class NMS keeps. `found` is sorted by score."""
        left, top, right, bottom = found.boxes_xyxy.T
        xywh = list(zip(*(side.tolist() for side in (left, top, right - left, bottom - top)), strict=True))
        kept = cv2.dnn.NMSBoxesBatched(
            xywh, found.scores.tolist(), found.class_ids.tolist(), 0, iou_threshold
        )
        return np.asarray(kept, np.intp).ravel()


def from_centres(centres_xy: Array, sizes_wh: Array, scores: Array, class_ids: Array) -> Detections:
    return Detections(np.hstack([centres_xy - sizes_wh / 2, centres_xy + sizes_wh / 2]), scores, class_ids)


def sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * logits))


def bounded_exp(values: Array) -> Array:
    return np.asarray(np.exp(np.minimum(values, 20)))


@lru_cache(maxsize=64)
def grid_cells_xy(rows: int, columns: int) -> Array:
    """Return the (x, y) of every grid cell, in row-major order."""
    return np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), axis=-1).reshape(-1, 2)


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def activate(values: Array, activation: Activation) -> Array:
    if activation == "none":
        return values
    return softmax(values) if activation == "softmax" else sigmoid(values)
