"""What a spec finds in one image, in a form that shows whether the spec can be right.

A right spec gives possible values, and its results move with the image. Positions here are fractions of the
image, so that results of any size compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders import BoxDecoder, Decoder
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Classification, Detections, Poses, Result, paired_iou

_MIN_SCORE, _MAX_BOXES, _MANY_BOXES = 0.15, 20, 1000
_MASK_SIDE = 96


@dataclass(frozen=True)
class Move:
    """A left-right flip, if any, and then a shift by fractions of the image's width and height."""

    flip: bool = False
    shift_xy: tuple[float, float] = (0.0, 0.0)

    def of_pixels(self, pixels: Array, fill: Sequence[float]) -> Array:
        height, width = pixels.shape[:2]
        right, down = round(self.shift_xy[0] * width), round(self.shift_xy[1] * height)
        across = [-1, 0, width - 1 + right] if self.flip else [1, 0, right]
        matrix = np.array([across, [0, 1, down]], np.float64)
        return cv2.warpAffine(pixels, matrix, (width, height), flags=cv2.INTER_NEAREST, borderValue=fill)

    def of_boxes(self, boxes_xyxy: Array) -> Array:
        if self.flip:
            boxes_xyxy = boxes_xyxy[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (1, 0, 1, 0)
        return np.asarray(boxes_xyxy + 2 * self.shift_xy)


class Findings:
    """The base class finds nothing, and so is evidence neither for a spec nor against it."""

    # The likely fix for a score outside 0 to 1.
    score_advice = ""
    # Whether it finds something at every position, as a second sigmoid or a background column makes it.
    everywhere = False

    def __init__(self, result: Result) -> None:
        # The part of the result whose scores must be possible.
        self.result = result

    def compare(self, moved: "Findings", move: Move) -> tuple[float, float]:
        """Return how much of these findings recurs in those of the moved image, and how much there is.

        Both are weighted by confidence. One sure object, or a sure class, weighs about 1.
        """
        return 0.0, 0.0

    @classmethod
    def fault(cls, images: Sequence["Findings"]) -> str | None:
        """Return a clause that says why one spec's findings on these images cannot be right."""
        return None


class BoxFindings(Findings):
    def __init__(self, decoder: BoxDecoder, outputs: Sequence[Array], framing: Framing) -> None:
        lenient = decoder.model_copy(
            update={"score_threshold": _MIN_SCORE, "max_detections": _MAX_BOXES, "classes": None}
        )
        found = lenient.decode(outputs, framing)
        self._found = Detections(
            found.boxes_xyxy / (2 * framing.image_hw[::-1]), found.scores, found.class_ids
        )
        # `decode` clips and drops boxes, which would hide the faults. Unsure boxes show them too.
        raw = lenient.candidates(outputs, framing.input_hw)
        if len(raw) >= _MANY_BOXES:
            self.everywhere = len(raw) >= 0.9 * len(decoder.every_anchor(outputs, framing.input_hw))
        elif not len(raw):
            raw = decoder.model_copy(update={"score_threshold": 0.0}).candidates(outputs, framing.input_hw)
        self.best = raw[np.argsort(-raw.scores)[:_MAX_BOXES]]
        super().__init__(self.best)
        self._degenerate = _degenerate(self.best.boxes_xyxy, framing.input_hw)
        self._fraction = _fractional(lenient.class_values(outputs))
        self._repeated = _repeated(found[found.scores > decoder.score_threshold], decoder.iou_threshold)

    def compare(self, moved: Findings, move: Move) -> tuple[float, float]:
        assert isinstance(moved, BoxFindings)
        own, other = self._found, moved._found
        whole = move.of_boxes(own.boxes_xyxy)
        boxes = whole.clip(0, 1)
        in_view = paired_iou(whole, boxes) > 0.5
        weights, other_weights = own.scores[in_view] ** 2, other.scores**2
        overlaps = paired_iou(boxes[in_view, None], other.boxes_xyxy[None])
        overlaps = overlaps * (own.class_ids[in_view, None] == other.class_ids[None])
        shared = 0.0
        for row in range(len(weights) if len(other) else 0):
            partner = overlaps[row].argmax()
            # No credit at an IoU of 0.4, which a wrong box reaches by chance, and all of it from 0.9.
            if credit := np.clip(2 * overlaps[row, partner] - 0.8, 0, 1):
                shared += credit * min(weights[row], other_weights[partner])
                overlaps[:, partner] = 0
        return float(shared), float(weights.sum() + other_weights.sum()) / 2

    @classmethod
    def fault(cls, images: Sequence[Findings]) -> str | None:
        boxes = [each for each in images if isinstance(each, BoxFindings)]
        if fraction := next((each._fraction for each in boxes if each._fraction), None):
            return f"it reads {fraction:.3g} as a class id, so the columns are in another order"
        degenerate = np.concatenate([each._degenerate for each in boxes])
        if len(degenerate) and degenerate.mean() >= 0.9:
            return "its boxes are empty, outside the image, or a few pixels in its corner"
        repeated = np.concatenate([each._repeated for each in boxes])
        if repeated.sum() >= 4 and repeated.mean() >= 0.6:
            return (
                "most of its boxes repeat another box, so the model runs no NMS and "
                "needs iou_threshold = 0.45 under [decoder]"
            )
        return None


def _degenerate(boxes_xyxy: Array, input_hw: tuple[int, int]) -> Array:
    low, high, input_wh = boxes_xyxy[:, :2], boxes_xyxy[:, 2:], np.array(input_hw[::-1])
    with np.errstate(invalid="ignore"):
        sizes = high - low
    inside = ((sizes > 0) & (sizes < 8 * input_wh) & (high > 0) & (low < input_wh)).all(axis=1)
    return np.asarray(~inside | (high < np.maximum(0.02 * input_wh, 1.5)).all(axis=1))


def _fractional(class_values: Array) -> float | None:
    """Return a class id that is no whole number, if most are not."""
    odd = class_values[np.abs(class_values - np.rint(class_values)) > 0.02]
    return float(odd[0]) if 2 * len(odd) > len(class_values) else None


def _repeated(found: Detections, iou_threshold: float | None) -> Array:
    """Mark each box that nearly equals a better one of its class, unless the spec asks for some NMS."""
    if iou_threshold not in (None, 1):
        return np.zeros(0, bool)
    same = paired_iou(found.boxes_xyxy[:, None], found.boxes_xyxy[None]) > 0.8
    return np.asarray(np.tril(same & (found.class_ids[:, None] == found.class_ids[None]), -1).any(axis=1))


class PoseFindings(BoxFindings):
    @classmethod
    def fault(cls, images: Sequence[Findings]) -> str | None:
        astray = []
        for best in (each.best for each in images if isinstance(each, PoseFindings)):
            assert isinstance(best, Poses)
            low, high, points = (
                best.boxes_xyxy[:, None, :2],
                best.boxes_xyxy[:, None, 2:],
                best.keypoints[..., :2],
            )
            near = (np.abs(points - (low + high) / 2) < high - low).all(axis=2)
            # Class scores that are read as positions lie in the first pixel.
            astray += (~near.any(axis=1) | (np.abs(points) <= 1).all(axis=(1, 2))).tolist()
        is_astray = bool(astray) and np.mean(astray) >= 0.9
        return super().fault(images) or ("its keypoints lie far from their boxes" if is_astray else None)


class MaskFindings(Findings):
    def __init__(self, label_map: Array) -> None:
        super().__init__(Result())
        size = (_MASK_SIDE, _MASK_SIDE)
        self._labels = cv2.resize(label_map.astype(np.uint16), size, interpolation=cv2.INTER_NEAREST_EXACT)

    def compare(self, moved: Findings, move: Move) -> tuple[float, float]:
        assert isinstance(moved, MaskFindings)
        in_view = move.of_pixels(np.ones(self._labels.shape, np.uint8), [0]) > 0
        own, other = move.of_pixels(self._labels, [0])[in_view], moved._labels[in_view]
        classes = int(max(own.max(), other.max())) + 1
        first, second, both = (
            np.bincount(part, minlength=classes) for part in (own, other, own[own == other])
        )
        union = first + second - both
        # By the root of the area, so that small classes count. The largest class agrees wherever it lies.
        weights = 2 * np.sqrt(union / own.size)
        weights[both.argmax()] = 0
        return float(weights @ (both / np.maximum(union, 1)) ** 2), float(weights.sum())


class ClassFindings(Findings):
    score_advice = '; logits need activation = "softmax" or "sigmoid" under [decoder]'

    def __init__(self, decoder: Decoder, outputs: Sequence[Array], scores: Array) -> None:
        super().__init__(Classification(scores, np.arange(len(scores))))
        self._scores, self._activated_twice = scores, False
        if isinstance(decoder, Classify) and decoder.activation != "none" and len(scores) > 1:
            raw = decoder.model_copy(update={"activation": "none"}).scores(outputs)
            self._activated_twice = bool(raw.min() >= 0 and abs(raw.sum() - 1) < 0.002)

    def compare(self, moved: Findings, move: Move) -> tuple[float, float]:
        assert isinstance(moved, ClassFindings)
        own, other = (each._scores / max(each._scores.sum(), 1) for each in (self, moved))
        return float(own @ other), float(own @ own + other @ other) / 2

    @classmethod
    def fault(cls, images: Sequence[Findings]) -> str | None:
        if all(isinstance(each, ClassFindings) and each._activated_twice for each in images):
            return 'the outputs are probabilities already, and need activation = "none" under [decoder]'
        return None
