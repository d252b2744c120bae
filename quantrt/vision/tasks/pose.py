"""Detection with keypoints: poses and face landmarks."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.decoders.keypoints import CellsPose, RowsPose, WithKeypoints, YoloV8Pose
from quantrt.vision.geometry import keypoint_similarity
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Poses
from quantrt.vision.tasks.average_precision import AveragePrecision, Objects
from quantrt.vision.tasks.base import Agreement, Metric
from quantrt.vision.tasks.detection import BoxAgreement, DetectionTask, score_threshold_of
from quantrt.vision.tasks.findings import Findings, PoseFindings

_SAME_OBJECT_IOU = 0.5


class PoseTask(DetectionTask):
    result_type = Poses
    decoders = (YoloV8Pose, RowsPose, CellsPose)
    decoder_base = WithKeypoints

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        assert isinstance(decoder, WithKeypoints)
        return PoseFindings(decoder, outputs, framing)

    def agreement(self, decoder: Decoder) -> Agreement:
        return PoseAgreement(score_threshold_of(decoder))

    def metric(self, images: Sequence[tuple[Objects, Detections]]) -> Metric | None:
        """Score the boxes, and the keypoints too if any are labelled."""
        truths = [objects for objects, _ in images]
        if not any(each.keypoints is not None and each.keypoints[~each.crowd, :, 2].any() for each in truths):
            return super().metric(images)
        return AveragePrecision(truths, [found for _, found in images], points="keypoints")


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
        similarities = keypoint_similarity(wanted, found, served.boxes_xyxy[rows])
        self._similarities += similarities.tolist()
        self._score_errors += np.abs(wanted[..., 2] - found[..., 2]).mean(axis=1).tolist()
        return difference + float(np.sum(1 - similarities))

    def images_behind(self) -> dict[str, int]:
        counts = super().images_behind()
        return counts | dict.fromkeys(("keypoint_oks", "keypoint_score_error"), counts["box_iou"])

    def measures(self) -> dict[str, float]:
        return {
            **super().measures(),
            "keypoint_oks": float(np.mean(self._similarities or [0])),
            "keypoint_score_error": float(np.mean(self._score_errors or [1])),
        }
