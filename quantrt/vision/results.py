"""What a model found in one image, in that image's pixels, with its JSON and its drawing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from quantrt.console import count
from quantrt.tensors import Array
from quantrt.vision.draw import draw_boxes, draw_keypoints, draw_legend, draw_polygons, tint
from quantrt.vision.geometry import polygon_iou
from quantrt.vision.masks import encode_classes, label_png
from quantrt.vision.preprocess import Framing


class Result:
    """The base class of what decoders return."""

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return the task's fields of the JSON reply. `labels` names the class ids."""
        raise NotImplementedError

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        """Return a copy of the uint8 RGB image `rgb` with the result drawn on it."""
        raise NotImplementedError

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Result":
        """Return the result for the image scaled by `factor` to `size_wh`, to draw a thumbnail."""
        return self

    def caption(self) -> str | None:
        """Return a few words to print under a drawing."""
        return None


def draw(rgb: Array, result: Result, labels: Sequence[str]) -> Array:
    """Return a copy of `rgb` with `result` drawn on it."""
    return result.draw(rgb, labels)


def label_of(class_id: int, labels: Sequence[str]) -> str:
    return labels[class_id] if 0 <= class_id < len(labels) else str(class_id)


def paired_iou(first_xyxy: Array, second_xyxy: Array) -> Array:
    """Compute intersection over union, broadcast over all but the last axis."""
    low, high = (
        np.maximum(first_xyxy[..., :2], second_xyxy[..., :2]),
        np.minimum(first_xyxy[..., 2:], second_xyxy[..., 2:]),
    )
    shared = (high - low).clip(0).prod(axis=-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) for boxes in (first_xyxy, second_xyxy))
    return np.asarray(shared / np.maximum(areas - shared, 1e-12))


@dataclass(frozen=True, eq=False)
class Detections(Result):
    """Boxes as parallel arrays, the highest score first. Index it with a mask or a slice to select rows.

    Args:
        boxes_xyxy: [n, 4] left, top, right and bottom in the image's pixels.
        scores: [n] confidences from 0 to 1.
        class_ids: [n] indices into the model's labels.
    """

    boxes_xyxy: Array
    scores: Array
    class_ids: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Detections":
        return Detections(self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows])

    def overlaps(self, other: "Detections") -> Array:
        """Return the IoU of each box with each box of `other`, as [n, m]."""
        return paired_iou(self.boxes_xyxy[:, None], other.boxes_xyxy[None])

    def in_image(self, framing: Framing) -> "Detections":
        """Map the detections from the pixels of the model's input to those of the image."""
        return replace(self, boxes_xyxy=framing.to_image(self.boxes_xyxy))

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        boxes = self.boxes_xyxy.astype(np.float64).round(2).tolist()
        scores = self.scores.astype(np.float64).round(5).tolist()
        return {
            "detections": [
                {"box": box, "score": score, "class_id": class_id, "label": label_of(class_id, labels)}
                for box, score, class_id in zip(boxes, scores, self.class_ids.tolist(), strict=True)
            ]
        }

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_boxes(rgb, self.boxes_xyxy, _scored_labels(self.class_ids, self.scores, labels))

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Detections":
        return Detections(self.boxes_xyxy * factor, self.scores, self.class_ids)

    def caption(self) -> str:
        return count(len(self), "object")


@dataclass(frozen=True, eq=False)
class Segmentation(Result):
    """A class for every pixel.

    Args:
        label_map: [height, width] class ids, as uint8, or uint16 for more than 256 classes.
    """

    label_map: Array

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        size = list(self.label_map.shape)
        return {
            "segments": [
                {
                    "class_id": class_id,
                    "label": label_of(class_id, labels),
                    "area": area,
                    "rle": {"size": size, "counts": counts},
                }
                for class_id, area, counts in encode_classes(self.label_map)
            ]
        }

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        present = [
            class_id
            for class_id in np.flatnonzero(np.bincount(self.label_map.ravel())).tolist()
            if class_id or label_of(0, labels).strip("_").lower() not in ("background", "0")
        ]
        tinted = tint(rgb, ((class_id, self.label_map == class_id) for class_id in present))
        return draw_legend(tinted, [(class_id, label_of(class_id, labels)) for class_id in present])

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Segmentation":
        return Segmentation(cv2.resize(self.label_map, size_wh, interpolation=cv2.INTER_NEAREST_EXACT))

    def to_png(self) -> bytes:
        """Return a greyscale PNG whose pixel values are class ids."""
        return label_png(self.label_map)


@dataclass(frozen=True, eq=False)
class Instances(Detections):
    """Detections that each have a mask.

    Masks stay at the model's resolution until one is requested: hundreds at full size would fill memory.

    Args:
        mask_logits: [n, height, width] over the model's whole input.
        framing: Where the image lies in that input.
    """

    mask_logits: Array
    framing: Framing

    def __getitem__(self, rows: Array | slice) -> "Instances":
        parts = (self.boxes_xyxy, self.scores, self.class_ids, self.mask_logits)
        boxes, scores, class_ids, logits = (part[rows] for part in parts)
        return Instances(boxes, scores, class_ids, logits, self.framing)

    def mask(self, row: int) -> Array:
        """Return the mask of detection `row`: booleans at the image's size, false outside the box."""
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

    def __getitem__(self, rows: Array | slice) -> "Poses":
        return Poses(self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows], self.keypoints[rows])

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

    def __getitem__(self, rows: Array | slice) -> "RotatedBoxes":
        return RotatedBoxes(
            self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows], self.corners[rows]
        )

    def overlaps(self, other: Detections) -> Array:
        if isinstance(other, RotatedBoxes):
            return polygon_iou(self.corners, other.corners)
        return super().overlaps(other)

    def in_image(self, framing: Framing) -> "RotatedBoxes":
        corners = _points_in_image(np.nan_to_num(self.corners, posinf=0, neginf=0), framing)
        return RotatedBoxes(framing.to_image(self.boxes_xyxy), self.scores, self.class_ids, corners)

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        reply, rounded = super().to_dict(labels), self.corners.astype(np.float64).round(2)
        for detection, corners in zip(reply["detections"], rounded.tolist(), strict=True):
            detection["corners"] = corners
        return reply

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_polygons(rgb, self.corners, _scored_labels(self.class_ids, self.scores, labels))

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "RotatedBoxes":
        return RotatedBoxes(self.boxes_xyxy * factor, self.scores, self.class_ids, self.corners * factor)


@dataclass(frozen=True, eq=False)
class Classification(Result):
    """The top classes as parallel arrays, the highest score first.

    Args:
        scores: [k] confidences.
        class_ids: [k] indices into the model's labels.
    """

    scores: Array
    class_ids: Array

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        return {
            "classes": [
                {"score": round(score, 5), "class_id": class_id, "label": label_of(class_id, labels)}
                for score, class_id in zip(self.scores.tolist(), self.class_ids.tolist(), strict=True)
            ]
        }

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_legend(rgb, _scored_labels(self.class_ids[:10], self.scores[:10], labels))


def _points_in_image(points_xy: Array, framing: Framing) -> Array:
    return np.asarray((points_xy - np.array(framing.offset_xy)) / framing.factor_xy, np.float32)


def _scored_labels(class_ids: Array, scores: Array, labels: Sequence[str]) -> list[tuple[int, str]]:
    pairs = zip(class_ids.astype(int).tolist(), scores, strict=True)
    return [(class_id, f"{label_of(class_id, labels)} {score:.2f}") for class_id, score in pairs]
