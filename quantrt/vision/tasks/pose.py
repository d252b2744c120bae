"""Detection with keypoints: poses and face landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.decoders.keypoints import CellsPose, RowsPose, WithKeypoints, YoloV8Pose
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Poses
from quantrt.vision.tasks.base import Agreement
from quantrt.vision.tasks.detection import BoxAgreement, DetectionTask, score_threshold_of
from quantrt.vision.tasks.findings import Findings, PoseFindings

_SAME_OBJECT_IOU = 0.5
# The gate gives every keypoint one tolerance, between COCO's for an eye (0.025) and for a hip (0.107).
_SIGMA = 0.05
# COCO scales its tolerance by the area of a person's mask, which is about this share of the box.
_AREA_SHARE = 0.53


class PoseTask(DetectionTask):
    result_type = Poses
    decoders = (YoloV8Pose, RowsPose, CellsPose)
    decoder_base = WithKeypoints

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        assert isinstance(decoder, WithKeypoints)
        return PoseFindings(decoder, outputs, framing)

    def agreement(self, decoder: Decoder) -> Agreement:
        return PoseAgreement(score_threshold_of(decoder))


@dataclass
class PoseAgreement(BoxAgreement):
    """Keypoints are compared only where the boxes match, since a lost box is counted already."""

    _similarities: list[float] = field(default_factory=list)
    _score_errors: list[float] = field(default_factory=list)

    def add(self, source: Detections, bundle: Detections) -> float:
        assert isinstance(source, Poses) and isinstance(bundle, Poses)
        served, difference = source[source.scores > self.threshold], super().add(source, bundle)
        overlaps = served.overlaps(bundle) * (served.class_ids[:, None] == bundle.class_ids[None])
        rows = np.flatnonzero(overlaps.max(axis=1, initial=0) >= _SAME_OBJECT_IOU)
        if not len(rows):
            return difference
        wanted, found = served.keypoints[rows], bundle.keypoints[overlaps[rows].argmax(axis=1)]
        areas = _AREA_SHARE * (served.boxes_xyxy[rows, 2:] - served.boxes_xyxy[rows, :2]).prod(axis=1)
        squares = np.square(wanted[..., :2] - found[..., :2]).sum(axis=2)
        each = np.exp(-squares / (8 * _SIGMA**2 * areas[:, None]))
        # The position of a keypoint that the source cannot see means little.
        similarities = np.average(each, axis=1, weights=wanted[..., 2].clip(1e-6, 1))
        self._similarities += similarities.tolist()
        self._score_errors += np.abs(wanted[..., 2] - found[..., 2]).mean(axis=1).tolist()
        return difference + float(np.sum(1 - similarities))

    def measures(self) -> dict[str, float]:
        return {
            **super().measures(),
            "keypoint_oks": float(np.mean(self._similarities or [0])),
            "keypoint_score_error": float(np.mean(self._score_errors or [1])),
        }
