"""Detection with rotated boxes. The gate and the labelled score take the overlap of the turned boxes."""

from collections.abc import Sequence

from quantrt.vision.decoders.rotated import RowsRotated, WithAngles, YoloV8Rotated
from quantrt.vision.results import Detections, RotatedBoxes
from quantrt.vision.tasks.average_precision import AveragePrecision, Objects
from quantrt.vision.tasks.base import Metric
from quantrt.vision.tasks.detection import DetectionTask


class RotatedBoxTask(DetectionTask):
    result_type = RotatedBoxes
    decoders = (YoloV8Rotated, RowsRotated)
    decoder_base = WithAngles

    def metric(self, images: Sequence[tuple[Objects, Detections]]) -> Metric | None:
        """Score the upright boxes, and the rotated ones too if every object is labelled with four corners."""
        truths = [objects for objects, _ in images]
        with_objects = [each for each in truths if len(each.crowd)]
        if any(each.corners is None for each in with_objects) or all(each.crowd.all() for each in truths):
            return super().metric(images)
        return AveragePrecision(truths, [found for _, found in images], points="corners")
