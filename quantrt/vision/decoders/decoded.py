"""Decoders for models that decode their own boxes, and often run their own NMS."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder, Fraction
from quantrt.vision.results import Detections

Role = Literal["boxes", "scores", "classes", "count", "unused"]

# In this order, since "num_boxes" is a count and "class_scores" are scores.
_NAMED: dict[Role, str] = {
    "unused": "raw_|multiclass|anchor",
    "count": "num|count|valid",
    "scores": "score|conf",
    "classes": "class|label|categor",
    "boxes": "box|location",
}


class _Decoded(BoxDecoder):
    box_format: Literal["xyxy", "yxyx", "cxcywh"] = "xyxy"
    normalized: bool = False  # Boxes are fractions of the input, not its pixels.

    def _corners(self, boxes: Array, input_hw: tuple[int, int]) -> Array:
        if self.box_format == "yxyx":
            boxes = boxes[:, [1, 0, 3, 2]]
        elif self.box_format == "cxcywh":
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        return boxes * np.tile(input_hw[::-1], 2) if self.normalized else boxes


class Boxes(_Decoded):
    """Boxes [batch, n, 4] or [batch, n, 1, 4], and a score for each class [batch, n, classes]."""

    type: str = "boxes"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._parts(outputs)[1].shape[1])

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        boxes, table = self._parts(outputs)
        scores = table.max(axis=1)
        kept = np.flatnonzero(scores > self.score_threshold)
        return Detections(self._corners(boxes[kept], input_hw), scores[kept], table[kept].argmax(axis=1))

    def _parts(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        for boxes, scores in (outputs, outputs[::-1]) if len(outputs) == 2 else ():
            if scores.ndim == 3 and boxes.shape in ((*scores.shape[:2], 4), (*scores.shape[:2], 1, 4)):
                return boxes[0].reshape(-1, 4), scores[0]
        raise self.misfit(outputs, "boxes [batch, n, 4] and scores [batch, n, classes]")


class Rows(_Decoded):
    """[batch, n, 6] of box, score and class, or YOLOv7's [n, 7] of image, box, class and score."""

    rows_line_up = False

    type: str = "rows"
    iou_threshold: Fraction = 1.0  # The model has applied its own.

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        if len(outputs) != 1 or (outputs[0].ndim, *outputs[0].shape[-1:]) not in ((3, 6), (2, 7)):
            raise self.misfit(outputs, "one output of [batch, n, 6] or [n, 7]")

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        (table,) = outputs
        table = table[0] if table.ndim == 3 else table[table[:, 0] == 0][:, [1, 2, 3, 4, 6, 5]]
        return self.select(table, input_hw)[0]

    def select(self, table: Array, input_hw: tuple[int, int]) -> tuple[Detections, Array]:
        """Return the candidates, and their row indices in `table`."""
        kept = np.flatnonzero((table[:, 4] > self.score_threshold) & (table[:, 5] >= 0))
        rows = table[kept]
        return Detections(self._corners(rows[:, :4], input_hw), rows[:, 4], _to_class_ids(rows[:, 5])), kept


class Final(_Decoded):
    """Final boxes, scores and classes as separate outputs, with or without a batch axis and a count."""

    rows_line_up = False

    type: str = "final"
    iou_threshold: Fraction = 1.0
    # What each output holds. Scores and classes have one shape, so a build reads this from their names.
    outputs: tuple[Role, ...] = ()
    first_class: int = 0  # What the model calls class 0.

    def with_output_names(self, output_names: Sequence[str]) -> "Final":
        if self.outputs:
            return self
        roles = tuple(
            next((role for role, words in _NAMED.items() if re.search(words, name, re.IGNORECASE)), "unused")
            for name in output_names
        )
        return self.model_copy(update={"outputs": roles})

    knowing = with_output_names  # The released name.

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        self._parts(outputs)

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        boxes, scores, classes, count = self._parts(outputs)
        classes = classes - np.float64(self.first_class)
        kept = (np.arange(len(scores)) < count) & (scores > self.score_threshold) & (classes >= 0)
        return Detections(self._corners(boxes[kept], input_hw), scores[kept], _to_class_ids(classes[kept]))

    def _parts(self, outputs: Sequence[Array]) -> tuple[Array, Array, Array, float]:
        needed: tuple[Role, ...] = ("boxes", "scores", "classes")
        if len(self.outputs) != len(outputs) or any(self.outputs.count(role) != 1 for role in needed):
            raise self._roles_error(outputs)
        by_role = dict(zip(self.outputs, outputs, strict=True))
        boxes, scores, classes = (by_role[role] for role in needed)
        if boxes.ndim not in (2, 3) or not boxes.shape == (*scores.shape, 4) == (*classes.shape, 4):
            raise self._roles_error(outputs)
        if boxes.ndim == 3:
            boxes, scores, classes = boxes[0], scores[0], classes[0]
        return boxes, scores, classes, by_role["count"].flat[0] if "count" in by_role else np.inf

    def _roles_error(self, outputs: Sequence[Array]) -> InputError:
        return self.misfit(
            outputs,
            "boxes [batch, n, 4], and scores and classes [batch, n]",
            "If it has them, say under [decoder] what each output holds, "
            'as in outputs = ["boxes", "classes", "scores", "count", "unused"].',
        )


def _to_class_ids(class_ids: Array) -> Array:
    return np.asarray(np.rint(class_ids.clip(0, 1 << 30)).astype(np.intp))
