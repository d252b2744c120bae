"""Decoders for DETR-style models, which predict a fixed set of queries and need no NMS."""

from collections.abc import Sequence

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder, Fraction, from_centres, sigmoid, softmax
from quantrt.vision.results import Detections


class _Queries(BoxDecoder):
    iou_threshold: Fraction = 1.0

    def _heads(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> tuple[Array, Array]:
        """Return the logits, and the box centres and sizes in input pixels."""
        if len(outputs) == 2 and all(out.ndim == 3 and out.dtype.kind == "f" for out in outputs):
            logits, boxes = outputs[::-1] if outputs[1].shape[2] != 4 else outputs
            if boxes.shape == (*logits.shape[:2], 4):
                return logits[0], boxes[0] * np.tile(input_hw[::-1], 2)
        raise self.misfit(outputs, "logits [batch, queries, classes] and boxes [batch, queries, 4]")


class Detr(_Queries):
    """A softmax over the classes and a last one, which means "no object"."""

    type: str = "detr"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        classes = int(self._heads(outputs, input_hw)[0].shape[1]) - 1
        if not classes:
            raise self.misfit(outputs, "logits [batch, queries, classes + 1]")
        return classes

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        logits, boxes = self._heads(outputs, input_hw)
        scores = softmax(logits)[:, :-1]
        found = from_centres(boxes[:, :2], boxes[:, 2:], scores.max(axis=1), scores.argmax(axis=1))
        return found[found.scores > self.score_threshold]


class RtDetr(_Queries):
    """A sigmoid for each class, so one query can give several detections."""

    rows_line_up = False  # The encoder ranks its queries.

    type: str = "rt-detr"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._heads(outputs, input_hw)[0].shape[1])

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        logits, boxes = self._heads(outputs, input_hw)
        scores = sigmoid(logits)
        rows, class_ids = np.nonzero(scores > self.score_threshold)
        return from_centres(boxes[rows, :2], boxes[rows, 2:], scores[rows, class_ids], class_ids)
