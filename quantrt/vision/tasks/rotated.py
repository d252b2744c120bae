"""Detection with rotated boxes. The gate and the labelled score take the overlap of the turned boxes."""

from quantrt.vision.decoders.rotated import RowsRotated, WithAngles, YoloV8Rotated
from quantrt.vision.results import RotatedBoxes
from quantrt.vision.tasks.detection import DetectionTask


class RotatedBoxTask(DetectionTask):
    result_type = RotatedBoxes
    decoders = (YoloV8Rotated, RowsRotated)
    decoder_base = WithAngles
