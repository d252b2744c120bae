"""Detectors that give keypoints with each box: YOLO's poses, and the landmarks of face detectors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder
from quantrt.vision.decoders.cells import Cells, Level
from quantrt.vision.decoders.decoded import Rows
from quantrt.vision.decoders.yolo import YoloV8
from quantrt.vision.results import Detections, Poses

_FIX = "Check the preset, and keypoints and keypoint_values under [decoder]."


class WithKeypoints(BoxDecoder):
    """Mixin for a detector whose `candidates` are `Poses`. List it before the detector in a class's bases."""

    keypoints: PositiveInt = 17
    # 3 is x, y and a score. With 2, every keypoint gets a score of 1.
    keypoint_values: Literal[2, 3] = 3

    @property
    def _keypoint_columns(self) -> int:
        return self.keypoints * self.keypoint_values

    def _poses(
        self, found: Detections, columns: Array, factor_xy: Array, offset_xy: Array | int = 0
    ) -> Poses:
        points = np.ones((len(found), self.keypoints, 3), np.float32)
        points[..., : self.keypoint_values] = columns.reshape(-1, self.keypoints, self.keypoint_values)
        points[..., :2] = (points[..., :2] + offset_xy) * factor_xy
        return Poses(found.boxes_xyxy, found.scores, found.class_ids, points)


class YoloV8Pose(WithKeypoints, YoloV8):
    """[batch, 4 + classes + keypoints * values, cells]."""

    type: str = "yolov8-pose"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        known = 4 + self._keypoint_columns
        if len(outputs) != 1 or outputs[0].ndim != 3 or not known < outputs[0].shape[1] < outputs[0].shape[2]:
            expected = f"one output of [batch, 4 + classes + {self._keypoint_columns}, cells]"
            raise self.misfit(outputs, expected, _FIX)
        return int(outputs[0].shape[1]) - known

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Poses:
        table, columns = np.hsplit(outputs[0][0].T, [-self._keypoint_columns])
        found, rows = self.select(table, input_hw)
        return self._poses(found, columns[rows], np.array(input_hw[::-1] if self.normalized else 1))


class RowsPose(WithKeypoints, Rows):
    """[batch, n, 6 + keypoints * values]: final rows, then their keypoints."""

    type: str = "rows-pose"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        width = self._row_width + self._keypoint_columns
        if len(outputs) != 1 or outputs[0].ndim != 3 or outputs[0].shape[2] != width:
            raise self.misfit(outputs, f"one output of [batch, n, {width}]", _FIX)

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Poses:
        table, columns = np.hsplit(outputs[0][0], [-self._keypoint_columns])
        found, rows = self.select(table, input_hw)
        return self._poses(found, columns[rows], np.array(input_hw[::-1] if self.normalized else 1))


class CellsPose(WithKeypoints, Cells):
    """For each stride, one more output: the keypoints' offsets from the cell, in strides."""

    type: str = "cells-pose"
    keypoints: PositiveInt = 5
    keypoint_values: Literal[2, 3] = 2

    def _widths_after_boxes(self) -> list[int]:
        return [self._keypoint_columns]

    def _detections(self, level: Level, rows: Array, scores: Array, class_ids: Array) -> Poses:
        found = super()._detections(level, rows, scores, class_ids)
        origins = level.cells_xy[rows, None] + self.cell_offset
        return self._poses(found, level.after_boxes[0][rows], np.array(level.stride), origins)
