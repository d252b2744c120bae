"""Output distortion against a reference graph, as a noise-to-signal power ratio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.plugins import compared_tensors
from engine_builder.ir.run import Runner
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors
from quantrt.vision.results import Detections, paired_iou

_KEPT_VALUES = 1 << 17
# Most of a detector's raw output describes boxes that nobody will see.
_RAW_WEIGHT_IN_DETECTION = 0.02
_OVERLAP_WEIGHT = 2.0
_MATCHED_BOXES = 300


@dataclass(frozen=True, eq=False)
class _Digest:
    """What is kept of one sample's outputs."""

    tensors: list[Array]
    boxes: Detections | None


class Distortion:
    """Noise power over signal power: of scores and boxes for a detector, and else of the outputs."""

    def __init__(self, reference: gs.Graph, samples: Sequence[Tensors], pipeline: Pipeline | None) -> None:
        self._samples, self._pipeline = samples, pipeline
        decoder = pipeline.spec.decoder if pipeline else None
        self._sorted_rows = decoder is not None and not decoder.rows_line_up
        self._wanted = self._digests(reference)

    def __call__(self, graph: gs.Graph) -> float:
        pairs = list(zip(self._wanted, self._digests(graph), strict=True))
        outputs = range(len(self._wanted[0].tensors))
        raw = float(
            np.mean([_noise_ratio([(a.tensors[i], b.tensors[i]) for a, b in pairs]) for i in outputs])
        )
        boxes = [(a.boxes, b.boxes) for a, b in pairs if a.boxes and b.boxes is not None]
        if self._sorted_rows:  # The least noise reorders them, so raw outputs say nothing either.
            boxes = [(wanted, _partners(wanted, found)) for wanted, found in boxes]
        boxes = [(wanted, found) for wanted, found in boxes if len(wanted) == len(found)]
        raw_weight = 0 if self._sorted_rows else _RAW_WEIGHT_IN_DETECTION
        energy = sum(float(wanted.scores @ wanted.scores) for wanted, _ in boxes)
        if energy > 1:  # Else the source sees nothing in these images.
            raw = sum(_box_error(*pair) for pair in boxes) / energy + raw_weight * raw
        return raw if np.isfinite(raw) else np.inf

    def _digests(self, graph: gs.Graph) -> list[_Digest]:
        decodes = self._pipeline is not None and self._pipeline.spec.decoder is not None
        run = Runner(graph, None if decodes else compared_tensors(graph), fast=True)
        return [self._digest(run(feeds)) for feeds in self._samples]

    def _digest(self, outputs: Tensors) -> _Digest:
        pipeline, boxes = self._pipeline, None
        if pipeline is not None and pipeline.spec.decoder is not None:
            size_hw = pipeline.spec.preprocess.size_hw
            boxes = pipeline.spec.decoder.every_anchor(pipeline.real_outputs(outputs), size_hw)
            if boxes is not None and self._sorted_rows:
                boxes = boxes[np.argsort(-boxes.scores, kind="stable")[:_MATCHED_BOXES]]
        return _Digest([_thinned(np.asarray(values)) for values in outputs.values()], boxes)


def _partners(wanted: Detections, found: Detections) -> Detections:
    """Match each wanted box to the nearest of its class, with a score of 0 if none overlaps it."""
    if not len(found):
        return replace(wanted, scores=0 * wanted.scores)
    overlaps = paired_iou(wanted.boxes_xyxy[:, None], found.boxes_xyxy[None])
    overlaps = overlaps * (wanted.class_ids[:, None] == found.class_ids[None])
    rows = (overlaps - np.abs(wanted.scores[:, None] - found.scores[None])).argmax(axis=1)
    near = overlaps[np.arange(len(rows)), rows] > 0
    return replace(found[rows], scores=found.scores[rows] * near)


def _thinned(values: Array) -> Array:
    if values.size <= _KEPT_VALUES:
        return values.ravel()
    # By a large prime, so that no channel or column is favoured.
    return np.asarray(values.ravel()[np.arange(_KEPT_VALUES, dtype=np.int64) * 2_147_483_647 % values.size])


def _noise_ratio(pairs: list[tuple[Array, Array]]) -> float:
    pairs = [(wanted, found) for wanted, found in pairs if wanted.shape == found.shape]
    if not pairs:
        return 1.0
    wanted, found = (np.concatenate([pair[side] for pair in pairs]) for side in (0, 1))
    if wanted.dtype.kind == "b" or (wanted.dtype.kind in "iu" and wanted.dtype.itemsize > 1):
        # Labels flip in proportion to the noise's amplitude, so the square stands for its power.
        return float(10 * np.mean(wanted != found) ** 2)
    wanted = wanted.astype(np.float64)
    return (
        float(np.mean((wanted - found) ** 2) / (wanted.var() or np.mean(wanted**2) or 1))
        if wanted.size
        else 0
    )


def _box_error(wanted: Detections, found: Detections) -> float:
    misplaced = wanted.misplacement(found)
    return float(np.sum((wanted.scores - found.scores) ** 2 + _OVERLAP_WEIGHT * wanted.scores**2 * misplaced))
