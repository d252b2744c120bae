"""The raw heads of SSD as the TensorFlow Object Detection API trains it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from quantrt.tensors import Array
from quantrt.vision.decoders.base import (
    Activation,
    BoxDecoder,
    bounded_exp,
    from_centres,
    grid_cells_xy,
    sigmoid,
    softmax,
)
from quantrt.vision.results import Detections


class TensorFlowSsd(BoxDecoder):
    """Box offsets [batch, anchors, 4] as y, x, h, w, and scores [batch, anchors, 1 + classes]."""

    type: str = "ssd-tf"
    strides: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (16, 32, 64, 128, 256, 512)
    min_scale: PositiveFloat = 0.2
    max_scale: PositiveFloat = 0.95
    aspect_ratios: tuple[PositiveFloat, ...] = (1.0, 2.0, 0.5, 3.0, 1 / 3)
    reduce_boxes_in_lowest_layer: bool = True
    box_scales: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (10, 10, 5, 5)
    activation: Activation = "none"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._heads(outputs, input_hw)[1].shape[1]) - 1

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        offsets, classes = self._heads(outputs, input_hw)
        if self.activation == "softmax":
            classes = softmax(classes)
        scores = classes[:, 1:].max(axis=1)
        if self.activation == "sigmoid":
            scores = sigmoid(scores)
        kept = np.flatnonzero(scores > self.score_threshold)
        offsets, anchors = offsets[kept] / self.box_scales, self.anchors_yxhw(input_hw)[kept]
        centres_yx = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]) * input_hw
        sizes_hw = bounded_exp(offsets[:, 2:]) * anchors[:, 2:] * input_hw
        return from_centres(
            centres_yx[:, ::-1], sizes_hw[:, ::-1], scores[kept], classes[kept, 1:].argmax(axis=1)
        )

    def anchors_yxhw(self, input_hw: tuple[int, int]) -> Array:
        """Return the anchors' centres and sizes, as fractions of the input."""
        scales = (*np.linspace(self.min_scale, self.max_scale, len(self.strides)).tolist(), 1.0)
        return _anchors(input_hw, self.strides, scales, self.aspect_ratios, self.reduce_boxes_in_lowest_layer)

    def _heads(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> tuple[Array, Array]:
        anchors = len(self.anchors_yxhw(input_hw))
        heads = [out[0].reshape(anchors, -1) for out in outputs if out.ndim > 2 and out.shape[1] == anchors]
        heads.sort(key=lambda head: head.shape[1] != 4)  # With three classes both are 4 wide: boxes first.
        if len(heads) != 2 or heads[0].shape[1] != 4 or heads[1].shape[1] < 2:
            expected = f"[batch, {anchors}, 4] and [batch, {anchors}, 1 + classes]"
            raise self.misfit(
                outputs, expected, "Check the preset, and strides and aspect_ratios under [decoder]."
            )
        return heads[0], heads[1]


@lru_cache(maxsize=16)
def _anchors(
    input_hw: tuple[int, int],
    strides: tuple[int, ...],
    scales: tuple[float, ...],
    aspect_ratios: tuple[float, ...],
    reduce_lowest: bool,
) -> Array:
    layers = []
    for layer, stride in enumerate(strides):
        scale = scales[layer]
        if layer == 0 and reduce_lowest:
            boxes = [(0.1, 1.0), (scale, 2.0), (scale, 0.5)]
        else:
            boxes = [
                *((scale, ratio) for ratio in aspect_ratios),
                (math.sqrt(scale * scales[layer + 1]), 1.0),
            ]
        # Sizes are relative to the shorter side.
        sizes_hw = (
            np.array([(s / math.sqrt(r), s * math.sqrt(r)) for s, r in boxes]) * min(input_hw) / input_hw
        )
        rows, columns = (math.ceil(side / stride) for side in input_hw)
        centres_yx = (grid_cells_xy(rows, columns)[:, ::-1] + 0.5) / (rows, columns)
        layers.append(
            np.hstack([centres_yx.repeat(len(boxes), axis=0), np.tile(sizes_hw, (len(centres_yx), 1))])
        )
    return np.concatenate(layers)
