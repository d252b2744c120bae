"""Object detection, with or without a mask for each box."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from quantrt.console import count
from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.decoders.anchored import RetinaNet, Ssd
from quantrt.vision.decoders.base import MAX_CANDIDATES, BoxDecoder
from quantrt.vision.decoders.cells import Cells
from quantrt.vision.decoders.decoded import Boxes, Final, NmsIndices, QueryScores, Rows
from quantrt.vision.decoders.detr import Detr, RtDetr
from quantrt.vision.decoders.grids import YoloV3, YoloV5Raw
from quantrt.vision.decoders.prototypes import RowsMasks, WithMasks, YoloV5Masks, YoloV8Masks
from quantrt.vision.decoders.ssd import TensorFlowSsd
from quantrt.vision.decoders.yolo import YoloV5, YoloV8, YoloX
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Instances, paired_iou
from quantrt.vision.tasks.average_precision import MAX_BOXES, AveragePrecision, Objects, to_rle
from quantrt.vision.tasks.base import WORST_CLASS, Agreement, Metric, Task
from quantrt.vision.tasks.findings import BoxFindings, Findings
from quantrt.vision.tasks.segmentation import CocoRle

_SAME_OBJECT_IOU = 0.5
_MIN_BOXES = 10
# mAP needs the low-scoring boxes too, which the serving threshold would cut.
_MAP_SCORE_THRESHOLD = 0.01


class DetectOptions(BaseModel):
    score_threshold: float | None = Field(None, ge=0, le=1, description="Keep boxes that score above this.")
    iou_threshold: float | None = Field(None, ge=0, le=1, description="IoU threshold of per-class NMS.")
    max_detections: int | None = Field(None, ge=1, le=MAX_CANDIDATES, description="Maximum number of boxes.")
    classes: list[str] = Field([], description="Keep only these labels or class ids. Comma-separated.")


class Detection(BaseModel):
    box: list[float] = Field(min_length=4, max_length=4, description="x1, y1, x2, y2 in pixels.")
    score: float
    class_id: int
    label: str
    area: int | None = Field(None, description="Mask area in pixels, if the model gives masks.")
    rle: CocoRle | None = Field(None, description="The mask, unless it is empty.")
    keypoints: list[tuple[float, float, float]] | None = Field(
        None, description="x and y in pixels and a score for each keypoint, if the model gives keypoints."
    )
    corners: list[tuple[float, float]] | None = Field(
        None, description="x and y of the four corners, clockwise, if the model gives rotated boxes."
    )


class DetectFields(BaseModel):
    detections: list[Detection] = Field(description="Sorted by score, highest first.")


class DetectionTask(Task):
    name = "detection"
    result_type: type[Detections] = Detections
    decoders: Sequence[type[Decoder]] = (
        *(YoloV3, YoloV5Raw, YoloV5, YoloV8, YoloX, TensorFlowSsd, Ssd, RetinaNet, Detr, RtDetr),
        *(Cells, Boxes, QueryScores, Rows, Final, NmsIndices),
    )

    verb = "detect"
    summary = "Detect objects"
    options = DetectOptions
    reply = DetectFields

    follows_moves = outputs_show_family = True

    # Set between what correct and broken conversions measure: see docs/accuracy.md.
    limits = MappingProxyType(
        {
            "matched_boxes": 0.9,
            "confirmed_boxes": 0.85,
            "recall": 0.8,
            "box_iou": 0.88,
            "score_drift": 0.08,
            WORST_CLASS: 0.5,
            "mask_iou": 0.8,  # Measured only where boxes have masks.
            "keypoint_oks": 0.85,  # These two, only where they have keypoints.
            "keypoint_score_error": 0.1,
        }
    )
    upper_limits = ("score_drift", "keypoint_score_error")

    annotations = "boxes"
    score_name = "mAP"

    def list_reply(self, reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
        rows = [
            (each["label"], f"{each['score']:.2f}  {[round(edge) for edge in each['box']]}")
            for each in reply["detections"]
        ]
        return count(len(rows), "detection"), rows

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        if isinstance(decoder, BoxDecoder):
            return BoxFindings(decoder, outputs, framing)
        return super().findings(decoder, outputs, framing)

    def agreement(self, decoder: Decoder) -> Agreement:
        return BoxAgreement(score_threshold_of(decoder))

    def decode_for_gate(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Any:
        if isinstance(decoder, BoxDecoder):
            floor, most = BoxAgreement(decoder.score_threshold).floor, 3 * decoder.max_detections
            decoder = decoder.model_copy(update={"score_threshold": floor, "max_detections": most})
        return decoder.decode(outputs, framing)

    def as_served(self, decoder: Decoder, decoded: Detections) -> Detections:
        return decoded[decoded.scores > score_threshold_of(decoder)]

    def class_evidence(self, decoder: Decoder, source: Detections) -> dict[int, float]:
        served, margins = _served_with_margins(decoder, source)
        return {each: min(total, 1.0) for each, total in _sum_by_class(served, margins).items()}

    def class_recall(self, decoder: Decoder, source: Detections, bundle: Detections) -> dict[int, float]:
        served, margins = _served_with_margins(decoder, source)
        kept = _sum_by_class(served, margins * (_match(served, bundle)[0] > score_threshold_of(decoder)))
        return {each: kept[each] / total for each, total in _sum_by_class(served, margins).items()}

    def score_image(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing, truth: Any) -> Any:
        settings = {"score_threshold": _MAP_SCORE_THRESHOLD, "max_detections": MAX_BOXES}
        return truth, decoder.model_copy(update=settings).decode(outputs, framing)

    def metric(self, images: Sequence[tuple[Objects, Detections]]) -> Metric | None:
        if all(objects.crowd.all() for objects, _ in images):
            return None
        return AveragePrecision([objects for objects, _ in images], [found for _, found in images])

    def class_scores(self, metric: Metric) -> dict[int, float]:
        return metric.by_class() if isinstance(metric, AveragePrecision) else {}


class InstanceSegmentationTask(DetectionTask):
    result_type = Instances
    decoders = (YoloV5Masks, YoloV8Masks, RowsMasks)
    decoder_base = WithMasks

    def agreement(self, decoder: Decoder) -> Agreement:
        return InstanceAgreement(score_threshold_of(decoder))

    def score_image(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing, truth: Any) -> Any:
        """Return the labels, the boxes, the true masks if there are any, and the masks found."""
        _, found = super().score_image(decoder, outputs, framing, truth)
        wanted = truth.masks() if truth.masks else None
        masks = [] if wanted is None else [to_rle(found.mask(row)) for row in range(len(found))]
        return truth, Detections(found.boxes_xyxy, found.scores, found.class_ids), wanted, masks

    def metric(self, images: Sequence[Any]) -> Metric | None:
        """Add mask mAP if every labelled object has a mask."""
        if (
            not images
            or any(wanted is None for _, _, wanted, _ in images)
            or all(i[0].crowd.all() for i in images)
        ):
            return super().metric([image[:2] for image in images])
        truths, found, *masks = zip(*images, strict=True)
        return AveragePrecision(truths, found, (masks[0], masks[1]))


def score_threshold_of(decoder: Decoder) -> float:
    """Another package's detector need not be a BoxDecoder. It then applies its own threshold."""
    return decoder.score_threshold if isinstance(decoder, BoxDecoder) else 0.0


def _served_with_margins(decoder: Decoder, found: Detections) -> tuple[Detections, Array]:
    """Return the served boxes, and how far each is from the threshold: those near it come and go by noise."""
    threshold = score_threshold_of(decoder)
    served = found[found.scores > threshold]
    return served, (served.scores.astype(np.float64) - threshold) / max((1 - threshold) / 2, 1e-6)


def _sum_by_class(boxes: Detections, values: Array) -> dict[int, float]:
    return {each: float(values[boxes.class_ids == each].sum()) for each in set(boxes.class_ids.tolist())}


def _match(wanted: Detections, found: Detections) -> tuple[Array, Array]:
    """Return, for each wanted box, best first, the score and overlap of its partner, or zeros."""
    overlaps = wanted.overlaps(found) * (wanted.class_ids[:, None] == found.class_ids[None])
    scores, ious = np.zeros(len(wanted)), np.zeros(len(wanted))
    for row in range(len(wanted) if len(found) else 0):
        partner = overlaps[row].argmax()
        if overlaps[row, partner] >= _SAME_OBJECT_IOU:
            scores[row], ious[row] = found.scores[partner], overlaps[row, partner]
            overlaps[:, partner] = 0
    return scores, ious


@dataclass
class BoxAgreement(Agreement):
    """Give it boxes down to `floor`: one just under the threshold is a drift of score, not a loss."""

    threshold: float
    _source: list[Array] = field(default_factory=list)  # Columns: own score, partner's score, overlap.
    _confirmed: list[bool] = field(default_factory=list)

    @property
    def floor(self) -> float:
        return self.threshold / 3

    def add(self, source: Detections, bundle: Detections) -> float:
        """Count one image, and return how badly the two differ on it."""
        served, claimed = source[source.scores > self.threshold], bundle[bundle.scores > self.threshold]
        scores, ious = _match(served, bundle)
        confirmed = _match(claimed, source)[1] > 0
        self._source.append(np.column_stack([served.scores, scores, ious]))
        self._confirmed += confirmed.tolist()
        return float(
            np.sum(np.abs(served.scores - scores) + served.scores * (1 - ious))
            + claimed.scores[~confirmed].sum()
        )

    def too_little(self) -> str | None:
        boxes = sum(map(len, self._source))
        found = f"only {count(boxes, 'object')}" if boxes else "nothing"
        return f"the source model finds {found} in them" if boxes < _MIN_BOXES else None

    def images_behind(self) -> dict[str, int]:
        with_boxes = sum(len(rows) > 0 for rows in self._source)
        with_pairs = sum(bool(rows[:, 2].any()) for rows in self._source)
        return dict.fromkeys(("matched_boxes", "recall"), with_boxes) | dict.fromkeys(
            ("box_iou", "score_drift", "mask_iou"), with_pairs
        )

    def measures(self) -> dict[str, float]:
        own, partner, iou = np.concatenate(self._source).T
        matched = iou > 0
        return {
            # Weighted by score: losing a sure box matters more than losing a doubtful one.
            "matched_boxes": float(own[matched].sum() / own.sum()),
            "confirmed_boxes": float(np.mean(self._confirmed)) if self._confirmed else 0.0,
            "recall": float(own[partner > self.threshold].sum() / own.sum()),
            "box_iou": float(iou[matched].mean()) if matched.any() else 0.0,
            "score_drift": float(abs(partner[matched].sum() / own[matched].sum() - 1))
            if matched.any()
            else 1.0,
        }


@dataclass
class InstanceAgreement(BoxAgreement):
    """Masks are compared only where the boxes match, since a lost box is counted already."""

    _mask_ious: list[float] = field(default_factory=list)

    def add(self, source: Detections, bundle: Detections) -> float:
        assert isinstance(source, Instances) and isinstance(bundle, Instances)
        ious = []
        for row in np.flatnonzero(source.scores > self.threshold).tolist() if len(bundle) else ():
            overlaps = paired_iou(source.boxes_xyxy[row], bundle.boxes_xyxy)
            overlaps = overlaps * (bundle.class_ids == source.class_ids[row])
            if overlaps.max() >= 0.5:
                wanted, found = source.mask(row), bundle.mask(int(overlaps.argmax()))
                if union := np.count_nonzero(wanted | found):
                    ious.append(float(np.count_nonzero(wanted & found) / union))
        self._mask_ious += ious
        return super().add(source, bundle) + len(ious) - sum(ious)

    def measures(self) -> dict[str, float]:
        return {**super().measures(), "mask_iou": float(np.mean(self._mask_ious or [0]))}
