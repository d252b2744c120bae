"""What a model found in one picture, in that picture's pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.masks import encode_classes, label_png, outline


def label_of(class_id: int, labels: Sequence[str]) -> str:
    return labels[class_id] if 0 <= class_id < len(labels) else str(class_id)


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, one row for each box."""

    boxes_xyxy: Array
    scores: Array
    class_ids: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Detections":
        return Detections(self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows])

    def to_dict(self, labels: Sequence[str]) -> dict[str, Any]:
        boxes = self.boxes_xyxy.astype(np.float64).round(2).tolist()
        scores = self.scores.astype(np.float64).round(5).tolist()
        return {
            "detections": [
                {"box": box, "score": score, "class_id": class_id, "label": label_of(class_id, labels)}
                for box, score, class_id in zip(boxes, scores, self.class_ids.tolist(), strict=True)
            ]
        }


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A class for every pixel: uint8, or uint16 for more than 256 classes."""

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

    def to_png(self) -> bytes:
        """A grey PNG whose pixel values are class ids."""
        return label_png(self.label_map)


def outline_classes(label_map: Array, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The `segments` of a reply, with polygons in place of RLE."""
    areas = np.bincount(label_map.ravel())
    return [
        {
            "class_id": class_id,
            "label": label_of(class_id, labels),
            "area": int(areas[class_id]),
            "polygons": outline(label_map == class_id),
        }
        for class_id in np.flatnonzero(areas).tolist()
    ]
