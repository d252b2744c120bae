"""Detections that carry more than a box: a mask, keypoints or rotated corners."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.draw import draw_keypoints, draw_polygons, tint
from quantrt.vision.geometry import keypoint_similarity, paired_polygon_iou, polygon_iou
from quantrt.vision.images import Size
from quantrt.vision.masks import encode_classes
from quantrt.vision.preprocess import Framing
from quantrt.vision.results.detections import Detections


@dataclass(frozen=True, eq=False)
class Instances(Detections):
    """Detections that each have a mask.

    Masks stay at the model's resolution until one is requested: hundreds at full size would fill memory.

    Args:
        mask_logits: [n, height, width] over the model's whole input.
        framing: Where the image lies in that input.
        pieces: After tiling, the detections that make up each mask. Only `mask` then gives the masks.
    """

    mask_logits: Array
    framing: Framing
    pieces: Array | None = field(default=None, kw_only=True)

    def _moved(self, offset_xy: tuple[int, int], image_hw: Size) -> "Instances":
        x, y = np.subtract(self.framing.offset_xy, np.multiply(offset_xy, self.framing.factor_xy)).tolist()
        framing = replace(self.framing, image_hw=image_hw, offset_xy=(x, y))
        return replace(super()._moved(offset_xy, image_hw), framing=framing)

    def _joined(self, pieces: Sequence["Instances"]) -> "Instances":
        column = np.empty(1, object)
        column[0] = pieces
        return replace(super()._joined(pieces), pieces=column)

    def mask(self, row: int) -> Array:
        """Return the mask of detection `row`: booleans at the image's size, false outside the box."""
        if self.pieces is not None:
            return np.asarray(reduce(np.logical_or, (piece.mask(0) for piece in self.pieces[row])))
        mask, logits = np.zeros(self.framing.image_hw, bool), self.mask_logits[row]
        left, top, right, bottom = self.boxes_xyxy[row].round().astype(int).tolist()
        if right > left and bottom > top:
            # From the centres of the box's pixels, through the input, to the logits' cells.
            shrink_xy = np.divide(logits.shape, self.framing.input_hw)[::-1]
            step_xy = shrink_xy * self.framing.factor_xy
            start_xy = step_xy * (left + 0.5, top + 0.5) + shrink_xy * self.framing.offset_xy - 0.5
            inside = cv2.warpAffine(
                logits,
                np.column_stack([np.diag(step_xy), start_xy]),
                (right - left, bottom - top),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            mask[top:bottom, left:right] = inside > 0
        return mask

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        reply = super().to_dict(labels)
        for row, detection in enumerate(reply["detections"]):
            detection |= {"area": 0, "rle": None}
            for inside, area, counts in encode_classes(self.mask(row).view(np.uint8)):
                if inside:
                    detection |= {
                        "area": area,
                        "rle": {"size": list(self.framing.image_hw), "counts": counts},
                    }
        return reply

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        masks = ((int(self.class_ids[row]), self.mask(row)) for row in reversed(range(len(self))))
        return super().draw(tint(rgb, masks), labels)


@dataclass(frozen=True, eq=False)
class Poses(Detections):
    """Detections that each have keypoints, such as a person's joints or a face's landmarks.

    Args:
        keypoints: [n, keypoints, 3] x and y in the image's pixels, and a score from 0 to 1.
    """

    keypoints: Array

    def _moved(self, offset_xy: tuple[int, int], image_hw: Size) -> "Poses":
        keypoints = self.keypoints + np.array([*offset_xy, 0], np.float32)
        return replace(super()._moved(offset_xy, image_hw), keypoints=keypoints)

    def _joined(self, pieces: Sequence["Poses"]) -> "Poses":
        keypoints = np.concatenate([piece.keypoints for piece in pieces])
        surest = keypoints[..., 2:].argmax(axis=0, keepdims=True)
        return replace(super()._joined(pieces), keypoints=np.take_along_axis(keypoints, surest, axis=0))

    def misplacement(self, other: Detections) -> Array:
        assert isinstance(other, Poses)
        # 1 - OKS already grows with the square of the distance, and ten times as fast as (1 - IoU) squared.
        moved = (1 - keypoint_similarity(self.keypoints, other.keypoints, self.boxes_xyxy)) / 10
        rescored = np.square(self.keypoints[..., 2] - other.keypoints[..., 2]).mean(axis=1)
        return np.asarray(super().misplacement(other) + moved + rescored)

    def in_image(self, framing: Framing) -> "Poses":
        keypoints = np.nan_to_num(self.keypoints)
        keypoints[..., :2] = _points_in_image(keypoints[..., :2], framing).clip(0, framing.image_hw[::-1])
        return Poses(framing.to_image(self.boxes_xyxy), self.scores, self.class_ids, keypoints)

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        reply, exact = super().to_dict(labels), self.keypoints.astype(np.float64)
        rounded = np.dstack([exact[..., :2].round(2), exact[..., 2:].round(5)])
        for detection, keypoints in zip(reply["detections"], rounded.tolist(), strict=True):
            detection["keypoints"] = keypoints
        return reply

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_keypoints(super().draw(rgb, labels), self.keypoints)

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Poses":
        keypoints = self.keypoints * (factor, factor, 1)
        return Poses(self.boxes_xyxy * factor, self.scores, self.class_ids, keypoints)


@dataclass(frozen=True, eq=False)
class RotatedBoxes(Detections):
    """Detections whose boxes are turned. `boxes_xyxy` holds the upright box around each, cut to the image.

    Args:
        corners: [n, 4, 2] x and y in the image's pixels, clockwise. They may lie outside the image.
    """

    corners: Array

    def _moved(self, offset_xy: tuple[int, int], image_hw: Size) -> "RotatedBoxes":
        corners = self.corners + np.array(offset_xy, np.float32)
        return replace(super()._moved(offset_xy, image_hw), corners=corners)

    def _joined(self, pieces: Sequence["RotatedBoxes"]) -> "RotatedBoxes":
        if len(pieces) == 1:
            return self
        points = np.vstack([piece.corners[0] for piece in pieces]).astype(np.float32)
        return replace(super()._joined(pieces), corners=cv2.boxPoints(cv2.minAreaRect(points))[None])

    def overlaps(self, other: Detections) -> Array:
        if isinstance(other, RotatedBoxes):
            return polygon_iou(self.corners, other.corners)
        return super().overlaps(other)

    def misplacement(self, other: Detections) -> Array:
        assert isinstance(other, RotatedBoxes)
        return np.asarray((1 - paired_polygon_iou(self.corners, other.corners)) ** 2)

    def in_image(self, framing: Framing) -> "RotatedBoxes":
        corners = _points_in_image(np.nan_to_num(self.corners, posinf=0, neginf=0), framing)
        return RotatedBoxes(framing.to_image(self.boxes_xyxy), self.scores, self.class_ids, corners)

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        reply, rounded = super().to_dict(labels), self.corners.astype(np.float64).round(2)
        for detection, corners in zip(reply["detections"], rounded.tolist(), strict=True):
            detection["corners"] = corners
        return reply

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_polygons(rgb, self.corners, self._tags(labels))

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "RotatedBoxes":
        return RotatedBoxes(self.boxes_xyxy * factor, self.scores, self.class_ids, self.corners * factor)


def _points_in_image(points_xy: Array, framing: Framing) -> Array:
    return np.asarray((points_xy - np.array(framing.offset_xy)) / framing.factor_xy, np.float32)
