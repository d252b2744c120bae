"""YOLO instance segmentation: each detection has coefficients that combine a set of mask prototypes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.decoders.base import BoxDecoder
from quantrt.vision.decoders.decoded import Rows
from quantrt.vision.decoders.yolo import YoloV5, YoloV8
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Instances


@dataclass(frozen=True, eq=False)
class _Weighted(Detections):
    weights: Array

    def __getitem__(self, rows: Array | slice) -> "_Weighted":
        return _Weighted(self.boxes_xyxy[rows], self.scores[rows], self.class_ids[rows], self.weights[rows])


class WithMasks(BoxDecoder):
    """Mixin that adds instance masks. List it before the detector in a class's bases."""

    table_shape: ClassVar[str]
    channels_first: ClassVar[bool] = False

    def candidates(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> Detections:
        table, weights, _ = self._parts(outputs, input_hw)
        assert isinstance(self, YoloV5 | YoloV8 | Rows)
        found, rows = self.select(table, input_hw)
        return _Weighted(found.boxes_xyxy, found.scores, found.class_ids, weights[rows])

    def decode(self, outputs: Sequence[Array], framing: Framing) -> Instances:
        found = super().decode(outputs, framing)
        assert isinstance(found, _Weighted)
        prototypes = self._parts(outputs, framing.input_hw)[2]
        logits = np.tensordot(found.weights, prototypes, 1).astype(np.float32, copy=False)
        return Instances(found.boxes_xyxy, found.scores, found.class_ids, logits, framing)

    def _parts(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> tuple[Array, Array, Array]:
        """Split the outputs into the detection table, the mask coefficients and the prototypes."""
        if sorted(output.ndim for output in outputs) == [3, 4]:
            table, prototypes = (output[0] for output in sorted(outputs, key=np.ndim))
            table = table.T if self.channels_first else table
            for planes in (prototypes, prototypes.transpose(2, 0, 1)):
                even = planes.shape[1] * input_hw[1] == planes.shape[2] * input_hw[0]
                if even and 4 < table.shape[1] - len(planes) < len(table):
                    return table[:, : -len(planes)], table[:, -len(planes) :], planes
        raise self._shape_error(outputs)

    def _shape_error(self, outputs: Sequence[Array]) -> InputError:
        return self.misfit(outputs, f"{self.table_shape} and prototypes [batch, masks, height, width]")


class YoloV8Masks(WithMasks, YoloV8):
    table_shape, channels_first = "[batch, 4 + classes + masks, cells]", True

    type: str = "yolov8-seg"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return int(self._parts(outputs, input_hw)[0].shape[1]) - 4


class YoloV5Masks(WithMasks, YoloV5):
    table_shape = "[batch, boxes, 5 + classes + masks]"

    type: str = "yolov5-seg"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        if not (classes := int(self._parts(outputs, input_hw)[0].shape[1]) - 5):
            raise self._shape_error(outputs)
        return classes


class RowsMasks(WithMasks, Rows):
    table_shape = "[batch, n, 6 + masks]"

    type: str = "rows-seg"

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> None:
        if self._parts(outputs, input_hw)[0].shape[1] != self._row_width:
            raise self._shape_error(outputs)
