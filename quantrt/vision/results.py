"""What a model found in one image, in that image's pixels, with its JSON and its drawing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar, TypeVar

import cv2
import numpy as np

from quantrt.console import count
from quantrt.tensors import Array
from quantrt.vision.draw import draw_boxes, draw_keypoints, draw_legend, draw_polygons, tint
from quantrt.vision.geometry import keypoint_similarity, paired_polygon_iou, polygon_iou
from quantrt.vision.images import Size
from quantrt.vision.masks import encode_classes, label_png
from quantrt.vision.preprocess import Framing
from quantrt.vision.tiles import MAX_MERGED, Window, cores, enclosing, find_objects
from quantrt.vision.tracking import Tracker

D = TypeVar("D", bound="Detections")


class Result:
    """The base class of what decoders return."""

    # What `merged` can put together, and whether it wants the whole image's result before the tiles'.
    takes_roi: ClassVar[bool] = False
    takes_tiles: ClassVar[bool] = False
    needs_whole: ClassVar[bool] = False
    # Whether it implements `tracked`.
    takes_tracks: ClassVar[bool] = False

    @classmethod
    def merged(
        cls, parts: Sequence[Any], windows: Sequence[Window], image_hw: Size, limit: int | None
    ) -> "Result":
        """Return the image's result, of at most `limit` objects, from the result in each of its `windows`."""
        raise NotImplementedError

    def tracked(self, tracker: Tracker) -> "Result":
        """Return the result of a video's next frame with track ids."""
        raise NotImplementedError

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
        track_ids: [n] ids that stay the same through a video, if it is tracked.
    """

    takes_roi = takes_tiles = needs_whole = takes_tracks = True

    boxes_xyxy: Array
    scores: Array
    class_ids: Array
    track_ids: Array | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self: D, rows: Array | slice) -> D:
        return replace(self, **{name: column[rows] for name, column in self._columns().items()})

    def _columns(self) -> dict[str, Any]:
        """Return the fields that have a row for each detection, which are all the arrays."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @classmethod
    def merged(
        cls, parts: Sequence["Detections"], windows: Sequence[Window], image_hw: Size, limit: int | None
    ) -> "Detections":
        parts = [part._moved(window[:2], image_hw) for part, window in zip(parts, windows, strict=True)]
        places = [(index, row) for index, part in enumerate(parts) for row in range(len(part))]
        if len(parts) == 1 or not places:
            return parts[0]
        places = sorted(places, key=lambda place: -parts[place[0]].scores[place[1]])[:MAX_MERGED]
        singles = [parts[index][row : row + 1] for index, row in places]
        boxes, seen_in = (
            np.vstack([one.boxes_xyxy for one in singles]),
            [windows[index] for index, _ in places],
        )
        class_ids = np.concatenate([one.class_ids for one in singles])
        objects = []
        for best, rows in find_objects(boxes, class_ids, np.array(seen_in))[:limit]:
            joined = singles[rows[0]]._joined([singles[row] for row in rows])
            objects.append(replace(joined, scores=singles[best].scores))
        return stacked(objects)

    def _moved(self: D, offset_xy: tuple[int, int], image_hw: Size) -> D:
        """Map the detections from a window's pixels to those of the image."""
        return replace(self, boxes_xyxy=self.boxes_xyxy + np.array(2 * offset_xy, np.float32))

    def _joined(self: D, pieces: Sequence[D]) -> D:
        """Extend this one detection to the whole object. `pieces` has it and the rest, each of one row."""
        return replace(self, boxes_xyxy=enclosing(np.vstack([piece.boxes_xyxy for piece in pieces]))[None])

    def tracked(self, tracker: Tracker) -> "Detections":
        return replace(self, track_ids=tracker.update(self.boxes_xyxy, self.class_ids))

    def overlaps(self, other: "Detections") -> Array:
        """Return the IoU of each box with each box of `other`, as [n, m]."""
        return paired_iou(self.boxes_xyxy[:, None], other.boxes_xyxy[None])

    def misplacement(self, other: "Detections") -> Array:
        """Return a squared error of position for each detection against the same row of `other`."""
        return np.asarray((1 - paired_iou(self.boxes_xyxy, other.boxes_xyxy)) ** 2)

    def in_image(self, framing: Framing) -> "Detections":
        """Map the detections from the pixels of the model's input to those of the image."""
        return replace(self, boxes_xyxy=framing.to_image(self.boxes_xyxy))

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        boxes = self.boxes_xyxy.astype(np.float64).round(2).tolist()
        scores = self.scores.astype(np.float64).round(5).tolist()
        detections = [
            {"box": box, "score": score, "class_id": class_id, "label": label_of(class_id, labels)}
            for box, score, class_id in zip(boxes, scores, self.class_ids.tolist(), strict=True)
        ]
        if self.track_ids is not None:
            for detection, track_id in zip(detections, self.track_ids.tolist(), strict=True):
                detection["track_id"] = track_id
        return {"detections": detections}

    def _tags(self, labels: Sequence[str]) -> list[tuple[int, str]]:
        tags = _scored_labels(self.class_ids, self.scores, labels)
        if self.track_ids is None:
            return tags
        return [(tag[0], f"#{track_id} {tag[1]}") for tag, track_id in zip(tags, self.track_ids, strict=True)]

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_boxes(rgb, self.boxes_xyxy, self._tags(labels))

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

    takes_roi = takes_tiles = True

    label_map: Array

    @classmethod
    def merged(
        cls, parts: Sequence["Segmentation"], windows: Sequence[Window], image_hw: Size, limit: int | None
    ) -> "Segmentation":
        """Each pixel comes from the tile whose centre is nearest. Outside the windows it is class 0."""
        label_map = np.zeros(image_hw, np.result_type(*{part.label_map.dtype for part in parts}))
        for part, (x, y, _, _), (left, top, right, bottom) in zip(
            parts, windows, cores(windows), strict=True
        ):
            label_map[top:bottom, left:right] = part.label_map[top - y : bottom - y, left - x : right - x]
        return cls(label_map)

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


@dataclass(frozen=True, eq=False)
class Classification(Result):
    """The top classes as parallel arrays, the highest score first.

    Args:
        scores: [k] confidences.
        class_ids: [k] indices into the model's labels.
    """

    takes_roi = True

    scores: Array
    class_ids: Array

    @classmethod
    def merged(
        cls, parts: Sequence["Classification"], windows: Sequence[Window], image_hw: Size, limit: int | None
    ) -> "Classification":
        return parts[0]

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        return {
            "classes": [
                {"score": round(score, 5), "class_id": class_id, "label": label_of(class_id, labels)}
                for score, class_id in zip(self.scores.tolist(), self.class_ids.tolist(), strict=True)
            ]
        }

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_legend(rgb, _scored_labels(self.class_ids[:10], self.scores[:10], labels))


def stacked(parts: Sequence[D]) -> D:
    """Concatenate the rows of detections of one type."""
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._columns()}
    return replace(parts[0], **columns)


def _points_in_image(points_xy: Array, framing: Framing) -> Array:
    return np.asarray((points_xy - np.array(framing.offset_xy)) / framing.factor_xy, np.float32)


def _scored_labels(class_ids: Array, scores: Array, labels: Sequence[str]) -> list[tuple[int, str]]:
    pairs = zip(class_ids.astype(int).tolist(), scores, strict=True)
    return [(class_id, f"{label_of(class_id, labels)} {score:.2f}") for class_id, score in pairs]
