"""Decoders for models that decode their own boxes, and often run their own NMS."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
from pydantic import NonNegativeInt, field_validator

from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder, Fraction
from quantrt.vision.results import Detections

Role = Literal["boxes", "scores", "classes", "count", "unused"]
Column = Literal["image", "box", "score", "class", "unused"]

# In this order, since "num_boxes" is a count and "class_scores" are scores.
_NAMED: dict[Role, str] = {
    "unused": "raw_|multiclass|anchor",
    "count": "num|count|valid",
    "scores": "score|conf",
    "classes": "class|label|categor",
    "boxes": "box|location|dets",
}

# By the width of a row, the orders that exporters use. The usual one is first.
_COLUMN_ORDERS: dict[int, tuple[tuple[Column, ...], ...]] = {
    6: (("box", "score", "class"), ("box", "class", "score"), ("class", "score", "box")),
    7: (
        ("image", "box", "class", "score"),
        ("image", "box", "score", "class"),
        ("image", "class", "score", "box"),
    ),
}
_YOLO_STRIDES = ((16, 32), (8, 16, 32), (4, 8, 16, 32), (8, 16, 32, 64))
_YOLO_IOU_THRESHOLD = 0.45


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
    # "joined" is one output of [batch, n, 4 + classes].
    heads: Literal["separate", "joined"] = "separate"
    # The column that means "no object". The other classes keep their ids.
    background_class: NonNegativeInt | None = None

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        classes = int(self._parts(outputs)[1].shape[1])
        if self.background_class is not None and classes <= max(self.background_class, 1):
            expected = f"scores for the background, in column {self.background_class}, and for other classes"
            raise self.misfit(outputs, expected, "Check background_class under [decoder].")
        return classes

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        boxes, table = self._parts(outputs)
        if self.background_class is not None:
            table = np.where(np.arange(table.shape[1]) == self.background_class, -1, table)
        scores = table.max(axis=1)
        kept = np.flatnonzero(scores > self.score_threshold)
        return Detections(self._corners(boxes[kept], input_hw), scores[kept], table[kept].argmax(axis=1))

    def _parts(self, outputs: Sequence[Array]) -> tuple[Array, Array]:
        if self.heads == "joined":
            if len(outputs) != 1 or outputs[0].ndim != 3 or not 4 < outputs[0].shape[2] < outputs[0].shape[1]:
                raise self.misfit(outputs, "one output of [batch, n, 4 + classes]")
            return outputs[0][0, :, :4], outputs[0][0, :, 4:]
        for boxes, scores in (outputs, outputs[::-1]) if len(outputs) == 2 else ():
            if scores.ndim == 3 and boxes.shape in ((*scores.shape[:2], 4), (*scores.shape[:2], 1, 4)):
                return boxes[0].reshape(-1, 4), scores[0]
        raise self.misfit(outputs, "boxes [batch, n, 4] and scores [batch, n, classes]")


class QueryScores(Boxes):
    """[batch, queries, 4 + classes] from a transformer, which ranks its queries and needs no NMS."""

    rows_line_up = False

    type: str = "queries"
    heads: Literal["separate", "joined"] = "joined"
    iou_threshold: Fraction = 1.0


class Rows(_Decoded):
    """[batch, n, 6] or [n, 6] rows of a box, a score and a class; or [n, 7], with the image's index first.

    A second output, if it is one number for each image, counts the valid rows.
    """

    rows_line_up = False

    type: str = "rows"
    # None applies no NMS, unless there is a row for every cell, which shows that the model applied none.
    iou_threshold: Fraction | None = None  # type: ignore[assignment]
    # What the columns hold; "box" is four of them. If empty, the values show which usual order it is.
    columns: tuple[Column, ...] = ()

    @field_validator("columns")
    @classmethod
    def _each_column_once(cls, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        needed: tuple[Column, ...] = ("box", "score", "class")
        if columns and (any(columns.count(name) != 1 for name in needed) or columns.count("image") > 1):
            raise ValueError('name "box", "score" and "class" once each, and "image" at most once')
        return columns

    @property
    def _row_width(self) -> int:
        return len(self.columns) + 3 if self.columns else 6

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        self._table(outputs)

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        return self.select(self._table(outputs), input_hw)[0]

    def select(self, table: Array, input_hw: tuple[int, int]) -> tuple[Detections, Array]:
        """Return the candidates, and their row indices in `table`."""
        at = _places(self.columns or _column_order(table))
        scores, classes = table[:, at["score"]], table[:, at["class"]]
        own = table[:, at["image"]] == 0 if "image" in at else True
        kept = np.flatnonzero((scores > self.score_threshold) & (classes >= 0) & own)
        boxes = self._corners(table[kept, at["box"] : at["box"] + 4], input_hw)
        return Detections(boxes, scores[kept], _to_class_ids(classes[kept])), kept

    def class_values(self, outputs: Sequence[Array]) -> Array:
        table = max((out for out in outputs if out.ndim in (2, 3)), key=np.ndim)
        # Mask coefficients, keypoints or an angle may follow the row's own columns.
        table = table[0, :, : self._row_width] if table.ndim == 3 else table
        at = _places(self.columns or _column_order(table))
        return np.asarray(table[table[:, at["score"]] > self.score_threshold, at["class"]])

    def _nms_threshold(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> float:
        if self.iou_threshold is not None:
            return self.iou_threshold
        unselected = any(out.ndim == 3 and out.shape[1] in _cell_counts(input_hw) for out in outputs)
        return _YOLO_IOU_THRESHOLD if unselected else 1.0

    def _table(self, outputs: Sequence[Array]) -> Array:
        table, *counts = sorted(outputs, key=np.ndim, reverse=True)
        width = self._row_width
        forms = ((3, width), (2, width), *(() if self.columns else ((2, 7),)))
        has_count = (
            len(counts) == 1 and counts[0].dtype.kind == "i" and counts[0].ndim == 1 and counts[0].size
        )
        if (table.ndim, *table.shape[-1:]) not in forms or (counts and not has_count):
            expected = f"one output of [batch, n, {width}] or [n, {width if self.columns else 7}]"
            raise self.misfit(outputs, expected, "Choose another preset, or set columns under [decoder].")
        return (table[0] if table.ndim == 3 else table)[: max(counts[0][0], 0) if counts else None]


class NmsIndices(_Decoded):
    """What ONNX's NonMaxSuppression takes and gives: boxes, scores and the indices that it selected."""

    rows_line_up = False
    splits_by_image = False

    type: str = "nms-indices"
    iou_threshold: Fraction = 1.0

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return len(self._parts(outputs)[1])

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        boxes, table, indices = self._parts(outputs)
        _, class_ids, rows = indices[((indices >= 0) & (indices < (1, *table.shape))).all(axis=1)].T
        found = Detections(self._corners(boxes[rows], input_hw), table[class_ids, rows], class_ids)
        return found[found.scores > self.score_threshold]

    def _parts(self, outputs: Sequence[Array]) -> tuple[Array, Array, Array]:
        tables = [out for out in outputs if out.dtype.kind == "f" and out.ndim == 3]
        indices = [out for out in outputs if out.dtype.kind == "i" and out.shape[-1:] == (3,)]
        for boxes, scores in (tables, tables[::-1]) if (len(tables), len(indices)) == (2, 1) else ():
            if boxes.shape[1:] == (scores.shape[2], 4):
                return boxes[0], scores[0], indices[0].reshape(-1, 3)
        raise self.misfit(outputs, "boxes [batch, n, 4], scores [batch, classes, n] and indices [kept, 3]")


class Final(_Decoded):
    """Final boxes, scores and classes as separate outputs, with or without a batch axis and a count.

    With no output for the scores, they are the fifth column of the boxes, as in MMDeploy's `dets`.
    """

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

    def class_values(self, outputs: Sequence[Array]) -> Array:
        _, scores, classes, count = self._parts(outputs)
        return np.asarray(classes[(np.arange(len(scores)) < count) & (scores > self.score_threshold)])

    def _parts(self, outputs: Sequence[Array]) -> tuple[Array, Array, Array, float]:
        if len(self.outputs) != len(outputs):
            raise self._roles_error(outputs)
        by_role = dict(zip(self.outputs, outputs, strict=True))
        needed: list[Role] = ["boxes", "classes", "scores"]
        if "scores" not in by_role and "boxes" in by_role and by_role["boxes"].shape[-1:] == (5,):
            by_role[needed.pop()], by_role["boxes"] = by_role["boxes"][..., 4], by_role["boxes"][..., :4]
        if any(self.outputs.count(role) != 1 for role in needed):
            raise self._roles_error(outputs)
        boxes, scores, classes = by_role["boxes"], by_role["scores"], by_role["classes"]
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


def _places(columns: tuple[Column, ...]) -> dict[Column, int]:
    return {name: index + 3 * (index > columns.index("box")) for index, name in enumerate(columns)}


def _column_order(table: Array) -> tuple[Column, ...]:
    """Return the first usual order in which the classes are whole numbers and no score is over 1."""
    orders = _COLUMN_ORDERS[table.shape[1]]
    for order in orders:
        at = _places(order)
        classes = table[:, at["class"]]
        if (table[:, at["score"]] <= 1).all() and (classes == np.rint(classes)).all():
            return order
    return orders[0]  # A quantized output's classes are only nearly whole.


@lru_cache(maxsize=16)
def _cell_counts(input_hw: tuple[int, int]) -> set[int]:
    cells = [sum((input_hw[0] // s) * (input_hw[1] // s) for s in strides) for strides in _YOLO_STRIDES]
    return {anchors * count for count in cells for anchors in (1, 3)}


def _to_class_ids(class_ids: Array) -> Array:
    return np.asarray(np.rint(class_ids.clip(0, 1 << 30)).astype(np.intp))
