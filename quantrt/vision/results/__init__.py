"""What a model found in one image, in that image's pixels, with its JSON and its drawing."""

from quantrt.vision.results.base import Result, draw, label_of
from quantrt.vision.results.detections import Detections, paired_iou, stacked
from quantrt.vision.results.shapes import Instances, Poses, RotatedBoxes
from quantrt.vision.results.whole_image import Classification, Segmentation

__all__ = [
    "Classification",
    "Detections",
    "Instances",
    "Poses",
    "Result",
    "RotatedBoxes",
    "Segmentation",
    "draw",
    "label_of",
    "paired_iou",
    "stacked",
]
