"""Semantic and binary segmentation decoders: a class for every pixel."""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from quantrt.tensors import Array
from quantrt.vision.decoders.base import Decoder, Fraction, activate
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Segmentation


class Semantic(Decoder):
    """The first output is logits, NCHW or NHWC, or an integer label map. Later outputs are auxiliary."""

    task = "segmentation"
    takes_label_map = True

    type: str = "semantic"
    layout: Literal["NCHW", "NHWC"] | None = None

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int | None:
        return None if _label_map_in(outputs[0]) is not None else len(self._logit_planes(outputs, input_hw))

    def decode(self, outputs: Sequence[Array], framing: Framing) -> Segmentation:
        labels = _label_map_in(outputs[0])
        if labels is None:
            planes = self._logit_planes(outputs, framing.input_hw)
            if planes.shape[1:] != framing.input_hw:  # Scaled before the argmax, as in training.
                planes = np.stack([cv2.resize(plane, framing.input_hw[::-1]) for plane in planes])
            labels = _argmax(planes)
        labels = _resize(labels.astype(np.uint8 if labels.max() < 256 else np.uint16), framing.input_hw)
        (left, top), (height, width) = framing.offset_xy, framing.content_hw
        return Segmentation(_resize(labels[top : top + height, left : left + width], framing.image_hw))

    def _logit_planes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Array:
        if outputs[0].ndim == 4 and outputs[0].dtype.kind == "f":
            views = {"NCHW": outputs[0][0], "NHWC": outputs[0][0].transpose(2, 0, 1)}
            # The spatial axes are the pair that has the input's proportions.
            skews = {
                name: np.ptp(np.log(np.divide(view.shape[1:], input_hw))) for name, view in views.items()
            }
            layout = self.layout or ("NHWC" if skews["NHWC"] < skews["NCHW"] else "NCHW")
            if len(views[layout]) > 1:
                return np.asarray(views[layout])
        expected = "logits [batch, classes, height, width] for two or more classes, or an integer label map"
        raise self.misfit(outputs, expected)


def _label_map_in(output: Array) -> Array | None:
    if output.dtype.kind not in "iub":
        return None
    if output.ndim == 4 and 1 in (output.shape[1], output.shape[3]):
        return np.asarray(output[0].squeeze(0 if output.shape[1] == 1 else 2))
    return np.asarray(output[0]) if output.ndim == 3 else None


def _argmax(planes: Array) -> Array:
    """Take the argmax over the first axis with a running maximum, over twice as fast as np.argmax."""
    kind = np.uint8 if len(planes) <= 256 else np.uint16
    best, labels = planes[0].copy(), np.zeros(planes.shape[1:], kind)
    for class_id in range(1, len(planes)):
        better = planes[class_id] > best
        if better.any():
            # Ids only rise, so a maximum does what a masked write would, with no branch for each pixel.
            np.maximum(labels, better.view(np.uint8) * np.array([class_id], kind), out=labels)
            np.maximum(best, planes[class_id], out=best)
    return labels


def _resize(labels: Array, size_hw: tuple[int, int]) -> Array:
    if labels.shape == size_hw:
        return np.ascontiguousarray(labels)
    # One axis at a time gives the same pixels, and the second step only copies rows.
    wide = cv2.resize(labels, (size_hw[1], len(labels)), interpolation=cv2.INTER_NEAREST_EXACT)
    rows = np.arange(len(labels), dtype=np.int32)[:, None]
    sources = cv2.resize(rows, (1, size_hw[0]), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.asarray(wide[sources.ravel().astype(int)])


class Binary(Decoder):
    """The first output is one plane, at any resolution. Class 1 is where its score is over the threshold."""

    task = "segmentation"

    type: str = "binary"
    activation: Literal["none", "sigmoid"] = "sigmoid"
    mask_threshold: Fraction = 0.5

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        height, width = self._plane(outputs).shape
        # A detector's table of boxes is one plane too, but not of the image's proportions.
        if not 0.5 < (height / width) / (input_hw[0] / input_hw[1]) < 2:
            raise self.misfit(outputs, "one plane with the proportions of the input")
        return 2

    def decode(self, outputs: Sequence[Array], framing: Framing) -> Segmentation:
        plane = cv2.resize(self._plane(outputs), framing.input_hw[::-1])
        inside = activate(plane, self.activation) > self.mask_threshold
        return Semantic().decode([inside[None]], framing)

    def _plane(self, outputs: Sequence[Array]) -> Array:
        first = outputs[0]
        if first.dtype.kind != "f" or first.ndim not in (3, 4) or first[0].squeeze().ndim != 2:
            raise self.misfit(outputs, "one plane, [batch, 1, height, width] or [batch, height, width, 1]")
        return np.asarray(first[0].squeeze())
