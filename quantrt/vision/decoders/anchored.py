"""The raw heads of torchvision's SSD, SSDlite and RetinaNet. The spec holds their anchors."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder, from_centres, grid_cells_xy, sigmoid, softmax
from quantrt.vision.results import Detections

_MAX_LOG_GROWTH = math.log(1000 / 16)  # torchvision's limit.


class AnchorGrid(BaseModel):
    """The anchors of one feature map, in input pixels."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    cells_hw: tuple[PositiveInt, PositiveInt]
    first_xy: tuple[float, float]
    step_xy: tuple[float, float]
    sizes_wh: Annotated[tuple[tuple[PositiveFloat, PositiveFloat], ...], Field(min_length=1)]

    @property
    def count(self) -> int:
        return math.prod(self.cells_hw) * len(self.sizes_wh)

    def boxes_xywh(self) -> Array:
        """Return the anchors' centres and sizes, in row-major cell order and then by size."""
        centres = grid_cells_xy(*self.cells_hw) * self.step_xy + self.first_xy
        return np.hstack(
            [centres.repeat(len(self.sizes_wh), axis=0), np.tile(self.sizes_wh, (len(centres), 1))]
        )


class _Anchored(BoxDecoder):
    """Offsets [batch, anchors, 4] as x, y, w, h, and logits [batch, anchors, classes]."""

    anchors: Annotated[tuple[AnchorGrid, ...], Field(min_length=1)]
    box_scales: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1, 1)
    top_candidates: PositiveInt = 1000

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._heads(outputs)[1].shape[1])

    def _heads(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        anchors = sum(grid.count for grid in self.anchors)
        if len(outputs) == 2 and all(out.ndim == 3 and out.shape[1] == anchors for out in outputs):
            offsets, logits = outputs if outputs[0].shape[2] == 4 else outputs[::-1]
            if offsets.shape[2] == 4:
                return offsets[0], logits[0]
        expected = f"[batch, {anchors}, 4] and [batch, {anchors}, classes]"
        raise self.misfit(
            outputs, expected, "quantrt export writes the anchors that fit the model and its size."
        )

    def _boxes(self, offsets: Array, rows: Array, scores: Array, class_ids: Array) -> Detections:
        offsets, anchors = offsets[rows] / self.box_scales, _all_anchors(self.anchors)[rows]
        sizes = np.exp(np.minimum(offsets[:, 2:], _MAX_LOG_GROWTH)) * anchors[:, 2:]
        return from_centres(offsets[:, :2] * anchors[:, 2:] + anchors[:, :2], sizes, scores, class_ids)

    def _best_in_each_group(self, scores: Array, groups: Array) -> Array:
        order = np.lexsort((-scores, groups))
        rank = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return np.asarray(order[rank < self.top_candidates])


class Ssd(_Anchored):
    """A softmax whose class 0 is the background. Each class keeps its `top_candidates` best anchors."""

    type: str = "ssd"
    box_scales: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (10, 10, 5, 5)
    top_candidates: PositiveInt = 400

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        offsets, logits = self._heads(outputs)
        table = softmax(logits)[:, 1:]
        rows, columns = np.nonzero(table > self.score_threshold)
        kept = self._best_in_each_group(table[rows, columns], columns)
        return self._boxes(offsets, rows[kept], table[rows[kept], columns[kept]], columns[kept] + 1)

    def every_anchor(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        offsets, logits = self._heads(outputs)
        table = softmax(logits)[:, 1:]
        return self._boxes(offsets, np.arange(len(table)), table.max(axis=1), table.argmax(axis=1) + 1)


class RetinaNet(_Anchored):
    """A sigmoid for each class. Each feature map keeps its `top_candidates` best boxes."""

    type: str = "retinanet"

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        offsets, logits = self._heads(outputs)
        # There are ten million logits, so the sigmoid is taken only of anchors that can pass.
        likely = np.flatnonzero(sigmoid(logits.max(axis=1)) > self.score_threshold)
        table = sigmoid(logits[likely])
        places, class_ids = np.nonzero(table > self.score_threshold)
        rows, scores = likely[places], table[places, class_ids]
        levels = np.searchsorted(np.cumsum([grid.count for grid in self.anchors]), rows, side="right")
        kept = self._best_in_each_group(scores, levels)
        return self._boxes(offsets, rows[kept], scores[kept], class_ids[kept])

    def every_anchor(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        offsets, logits = self._heads(outputs)
        return self._boxes(
            offsets, np.arange(len(logits)), sigmoid(logits.max(axis=1)), logits.argmax(axis=1)
        )


@lru_cache(maxsize=16)
def _all_anchors(grids: tuple[AnchorGrid, ...]) -> Array:
    return np.concatenate([grid.boxes_xywh() for grid in grids])
