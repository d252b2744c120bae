"""Results that describe the whole image: a label map, or its top classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.draw import draw_legend, tint
from quantrt.vision.images import Size
from quantrt.vision.masks import encode_classes, label_png
from quantrt.vision.results.base import Result, label_of, scored_labels
from quantrt.vision.tiles import Window, cores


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
        return draw_legend(rgb, scored_labels(self.class_ids[:10], self.scores[:10], labels))
