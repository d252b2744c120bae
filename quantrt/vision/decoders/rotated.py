"""YOLO's rotated boxes: a detector's table with one more column, the angle in radians."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder
from quantrt.vision.decoders.decoded import Rows
from quantrt.vision.decoders.yolo import YoloV8
from quantrt.vision.geometry import bounding_boxes, rotated_corners
from quantrt.vision.results import Detections, RotatedBoxes


class WithAngles(BoxDecoder):
    """Mixin for a detector whose `candidates` are `RotatedBoxes`. NMS then compares the turned boxes."""

    def _turned(self, found: Detections, radians: Array) -> RotatedBoxes:
        corners = rotated_corners(found.boxes_xyxy, radians)
        return RotatedBoxes(bounding_boxes(corners), found.scores, found.class_ids, corners)

    def _suppress(self, found: Detections, iou_threshold: float) -> Array:
        left, kept = np.arange(len(found)), list[int]()
        while len(left) and len(kept) < self.max_detections:
            kept.append(left[0])
            best, rest = found[left[:1]], found[left[1:]]
            same = (best.overlaps(rest)[0] > iou_threshold) & (rest.class_ids == best.class_ids)
            left = left[1:][~same]
        return np.array(kept, np.intp)


class YoloV8Rotated(WithAngles, YoloV8):
    """[batch, 4 + classes + 1, cells]."""

    type: str = "yolov8-obb"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        if len(outputs) != 1 or outputs[0].ndim != 3 or not 5 < outputs[0].shape[1] < outputs[0].shape[2]:
            raise self.misfit(outputs, "one output of [batch, 4 + classes + 1, cells]")
        return int(outputs[0].shape[1]) - 5

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> RotatedBoxes:
        table = outputs[0][0].T
        found, rows = self.select(table[:, :-1], input_hw)
        return self._turned(found, table[rows, -1])


class RowsRotated(WithAngles, Rows):
    """[batch, n, 7] of centre, size, score, class and angle."""

    type: str = "rows-obb"
    box_format: Literal["xyxy", "yxyx", "cxcywh"] = "cxcywh"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        if len(outputs) != 1 or outputs[0].ndim != 3 or outputs[0].shape[2] != self._row_width + 1:
            raise self.misfit(outputs, f"one output of [batch, n, {self._row_width + 1}]")

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> RotatedBoxes:
        table = outputs[0][0]
        found, rows = self.select(table[:, :-1], input_hw)
        return self._turned(found, table[rows, -1])
