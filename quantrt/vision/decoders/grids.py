"""YOLO's raw grids, which need the model's anchors."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from quantrt.tensors import Array
from quantrt.vision.decoders.base import Activation, BoxDecoder, activate, bounded_exp, from_centres, sigmoid
from quantrt.vision.results import Detections

GridAnchors = Annotated[list[tuple[PositiveFloat, PositiveFloat]], Field(min_length=1)]

# By rank, the axis orders that lead to rows, columns, and then anchors and values.
_ORDERS = {4: ((1, 2, 0), (0, 1, 2)), 5: ((1, 2, 0, 3), (0, 1, 2, 3))}


class YoloV3(BoxDecoder):
    """Raw grids, NCHW or NHWC, in any order. Each anchor has x, y, w, h, objectness and classes."""

    type: str = "yolov3"
    # [width, height] in input pixels; one list for each grid, the finest grid first.
    anchors: Annotated[list[GridAnchors], Field(min_length=1)]
    # Darknet's scale_x_y, which lets a centre leave its cell: one for all grids, or one for each.
    centre_scales: tuple[PositiveFloat, ...] = (1.0,)
    # What the objectness and the classes still need. None is a sigmoid, unless all of them lie in 0 to 1.
    activation: Literal["none", "sigmoid"] | None = None

    @model_validator(mode="after")
    def _a_scale_for_each_grid(self) -> "YoloV3":
        if len(self.centre_scales) not in (1, len(self.anchors)):
            raise ValueError(f"give one number in centre_scales, or {len(self.anchors)} as there are grids")
        return self

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._grids(outputs, input_hw)[0].shape[-1]) - 5

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        parts, scales = [], np.broadcast_to(self.centre_scales, len(self.anchors))
        grids = self._grids(outputs, input_hw)
        activation = self.activation or _needed_activation(grids[-1][..., 4:])
        for grid, anchors, scale in zip(grids, self.anchors, scales, strict=True):
            row, column, anchor = np.nonzero(activate(grid[..., 4], activation) > self.score_threshold)
            raw = grid[row, column, anchor]
            stride_xy = np.divide(input_hw, grid.shape[:2])[::-1]
            within = scale * (sigmoid(raw[:, :2]) - 0.5) + 0.5
            centres = (within + np.column_stack([column, row])) * stride_xy
            sizes = self._growth(raw[:, 2:4]) * np.array(anchors)[anchor]
            scores = activate(raw[:, 4], activation) * self._class_scores(raw[:, 5:], activation)
            parts.append((centres, sizes, scores, raw[:, 5:].argmax(axis=1)))
        found = from_centres(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))
        return found[found.scores > self.score_threshold]

    def _growth(self, raw: Array) -> Array:
        return bounded_exp(raw)

    def _class_scores(self, logits: Array, activation: Activation) -> Array:
        return activate(logits.max(axis=1), activation)

    def _grids(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> list[Array]:
        """Reshape each output to [rows, columns, anchors, 5 + classes], finest first."""
        if len(outputs) == len(self.anchors) and len({output.ndim for output in outputs}) == 1:
            for order in _ORDERS.get(outputs[0].ndim, ()):
                grids = sorted((output[0].transpose(order) for output in outputs), key=lambda g: -g.shape[0])
                pairs = list(zip(grids, self.anchors, strict=True))
                widths = {grid[0, 0].size / len(anchors) for grid, anchors in pairs}
                even = all(input_hw[0] * g.shape[1] == input_hw[1] * g.shape[0] for g in grids)
                even &= all(grid.ndim == 3 or grid.shape[2] == len(anchors) for grid, anchors in pairs)
                if even and len(widths) == 1 and min(widths).is_integer() and min(widths) > 5:
                    return [grid.reshape(*grid.shape[:2], len(anchors), -1) for grid, anchors in pairs]
        raise self.misfit(
            outputs,
            f"{len(self.anchors)} grids of [batch, {len(self.anchors[0])} * (5 + classes), rows, columns]",
            "Set the model's own anchors under [decoder], one list for each grid.",
        )


class YoloV5Raw(YoloV3):
    """The grids of YOLOv5 and v7, in which a box is at most four times its anchor."""

    type: str = "yolov5-raw"
    centre_scales: tuple[PositiveFloat, ...] = (2.0,)
    # YOLOv7 leaves the score of a lone class untrained.
    ignore_lone_class_score: bool = False

    def _growth(self, raw: Array) -> Array:
        return np.asarray((2 * sigmoid(raw)) ** 2)

    def _class_scores(self, logits: Array, activation: Activation) -> Array:
        ignored = self.ignore_lone_class_score and logits.shape[1] == 1
        return np.ones(len(logits), logits.dtype) if ignored else super()._class_scores(logits, activation)


def _needed_activation(values: Array) -> Activation:
    """Logits are mostly negative, since most cells are empty. The first row usually shows that."""
    return "none" if all(0 <= part.min() <= part.max() <= 1 for part in (values[0], values)) else "sigmoid"
