"""Decoders for YOLO models with one output table, which has a row or a column for each cell."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveInt

from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder, bounded_exp, from_centres, grid_cells_xy
from quantrt.vision.results import Detections


class YoloX(BoxDecoder):
    """[batch, cells, 5 + classes], with boxes not yet decoded and scores after their sigmoid."""

    type: str = "yolox"
    strides: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (8, 16, 32)

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        cells = len(_cells_and_strides(input_hw, self.strides))
        if outputs[0].ndim != 3 or outputs[0].shape[1] != cells or outputs[0].shape[2] < 6:
            raise self.misfit(outputs, f"[batch, {cells}, 5 + classes]", "Check the preset and its strides.")
        return int(outputs[0].shape[2]) - 5

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        likely = np.flatnonzero(outputs[0][0, :, 4] > self.score_threshold)
        raw, cells = outputs[0][0, likely], _cells_and_strides(input_hw, self.strides)[likely]
        found = from_centres(
            (raw[:, :2] + cells[:, :2]) * cells[:, 2:],
            bounded_exp(raw[:, 2:4]) * cells[:, 2:],
            raw[:, 4] * raw[:, 5:].max(axis=1),
            raw[:, 5:].argmax(axis=1),
        )
        return found[found.scores > self.score_threshold]


class YoloV5(BoxDecoder):
    """[batch, boxes, 5 + classes] in input pixels, after the sigmoid. Raw grids after it are ignored."""

    type: str = "yolov5"
    # YOLOv7 leaves the score of a lone class untrained.
    ignore_lone_class_score: bool = False

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        first = outputs[0]
        if (
            first.ndim != 3
            or not 5 < first.shape[2] < first.shape[1]
            or any(o.ndim != 5 for o in outputs[1:])
        ):
            raise self.misfit(outputs, "one output of [batch, boxes, 5 + classes]")
        return int(first.shape[2]) - 5

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self.select(outputs[0][0], input_hw)[0]

    def select(self, table: Array, input_hw: tuple[int, int]) -> tuple[Detections, Array]:
        """Return the candidates, and their row indices in `table`."""
        likely = np.flatnonzero(table[:, 4] > self.score_threshold)
        raw = table[likely]
        ignored = self.ignore_lone_class_score and raw.shape[1] == 6
        scores = raw[:, 4] if ignored else raw[:, 4] * raw[:, 5:].max(axis=1)
        kept = scores > self.score_threshold
        return from_centres(raw[:, :2], raw[:, 2:4], scores, raw[:, 5:].argmax(axis=1))[kept], likely[kept]


class YoloV8(BoxDecoder):
    """[batch, 4 + classes, cells], with centres and sizes in input pixels and final scores."""

    type: str = "yolov8"
    normalized: bool = False  # Boxes are fractions of the input.

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        if len(outputs) != 1 or outputs[0].ndim != 3 or not 4 < outputs[0].shape[1] < outputs[0].shape[2]:
            raise self.misfit(outputs, "one output of [batch, 4 + classes, cells]")
        return int(outputs[0].shape[1]) - 4

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self.select(outputs[0][0].T, input_hw)[0]

    def select(self, table: Array, input_hw: tuple[int, int]) -> tuple[Detections, Array]:
        """Return the candidates, and their row indices in `table`."""
        scores = table[:, 4:].max(axis=1)
        kept = np.flatnonzero(scores > self.score_threshold)
        raw = table.T.take(kept, axis=1).T  # In the order of the model's output, which is faster.
        boxes = raw[:, :4] * np.tile(input_hw[::-1], 2) if self.normalized else raw
        return from_centres(boxes[:, :2], boxes[:, 2:4], scores[kept], raw[:, 4:].argmax(axis=1)), kept


@lru_cache(maxsize=16)
def _cells_and_strides(input_hw: tuple[int, int], strides: tuple[int, ...]) -> Array:
    grids = [grid_cells_xy(input_hw[0] // stride, input_hw[1] // stride) for stride in strides]
    return np.column_stack([np.concatenate(grids), np.repeat(strides, [len(grid) for grid in grids])])
