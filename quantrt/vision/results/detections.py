"""Boxes: their JSON, drawing, tracking and merging across tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from quantrt.console import count
from quantrt.tensors import Array
from quantrt.vision.draw import draw_boxes
from quantrt.vision.images import Size
from quantrt.vision.preprocess import Framing
from quantrt.vision.results.base import Result, label_of, scored_labels
from quantrt.vision.tiles import MAX_MERGED, Window, enclosing, find_objects
from quantrt.vision.tracking import Tracker

D = TypeVar("D", bound="Detections")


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
        tags = scored_labels(self.class_ids, self.scores, labels)
        if self.track_ids is None:
            return tags
        return [(tag[0], f"#{track_id} {tag[1]}") for tag, track_id in zip(tags, self.track_ids, strict=True)]

    def draw(self, rgb: Array, labels: Sequence[str]) -> Array:
        return draw_boxes(rgb, self.boxes_xyxy, self._tags(labels))

    def resized(self, factor: float, size_wh: tuple[int, int]) -> "Detections":
        return Detections(self.boxes_xyxy * factor, self.scores, self.class_ids)

    def caption(self) -> str:
        return count(len(self), "object")


def stacked(parts: Sequence[D]) -> D:
    """Concatenate the rows of detections of one type."""
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._columns()}
    return replace(parts[0], **columns)
