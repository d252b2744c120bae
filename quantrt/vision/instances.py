"""Boxes that each have a mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.masks import encode_classes
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections


@dataclass(frozen=True, eq=False)
class Instances(Detections):
    """Masks stay at the model's resolution until one is asked for: hundreds of whole ones fill memory."""

    mask_logits: Array  # [boxes, height, width], over the whole input.
    framing: Framing

    def __getitem__(self, rows: Array | slice) -> "Instances":
        parts = (self.boxes_xyxy, self.scores, self.class_ids, self.mask_logits)
        boxes, scores, class_ids, logits = (part[rows] for part in parts)
        return Instances(boxes, scores, class_ids, logits, self.framing)

    def mask(self, row: int) -> Array:
        """Booleans at the picture's size, false outside the box."""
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
