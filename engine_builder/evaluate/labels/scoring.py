"""Two models' outputs against the labels, one picture at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from engine_builder.data.samples import Sample
from engine_builder.evaluate.labels.coco import find_coco, read_coco
from engine_builder.evaluate.labels.data import PICTURE_FOLDERS
from engine_builder.evaluate.labels.layouts import common_folder
from engine_builder.evaluate.labels.masks import IGNORED, read_masks
from engine_builder.evaluate.labels.truth import Objects, Truth
from engine_builder.evaluate.labels.yolo import read_yolo
from engine_builder.evaluate.result import Estimate, Labelled, Score
from engine_builder.evaluation.average_precision import MAX_BOXES, AveragePrecision
from engine_builder.evaluation.mean_iou import MeanIou, count_pixels
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors
from quantrt.vision.results import Detections, Segmentation

# mAP needs the doubtful boxes too, which the serving threshold would cut.
_SCORE_THRESHOLD = 0.01
_SUSPECT_SCORE = 2.0
# Rows of picture weights -> each measure's value for each row.
Metric = Callable[[Array], dict[str, Array]]

_ROUNDS, _DRAWS_PER_ROUND = 10, 100  # In rounds, to bound the memory.
_MIN_PICTURES = 8


def find_truth(
    pipeline: Pipeline | None, data: Path, pictures: Sequence[Path], given: Path | None, notes: list[str]
) -> Truth[Any] | None:
    """The labels at `given`, or those that lie where labels usually do."""
    if given and not given.exists():
        raise InputError(f"The labels '{given}' do not exist. Give a COCO JSON file, or a folder.")
    if pipeline is None or pipeline.spec.task in (None, "classification") or not pictures:
        if given:
            raise InputError(
                "Labels need picture files, and a bundle that gives boxes or masks. Drop --labels."
            )
        return None
    labels, boxes = pipeline.spec.labels, pipeline.spec.task == "detection"
    truth: Truth[Any] | None
    if not boxes:
        if given and not given.is_dir():
            raise InputError(
                f"A segmenter is scored on masks. Give --labels a folder of PNGs, not '{given}'."
            )
        truth = read_masks(given, pictures, labels, notes)
    elif file := given if given and not given.is_dir() else find_coco(_near(data, pictures, given), pictures):
        truth = read_coco(file, pictures, labels, notes)
    else:
        truth = read_yolo(given, pictures, labels, notes)
    wanted = "COCO JSON or YOLO text labels" if boxes else "mask PNGs"
    if truth is None and given:
        raise InputError(f"'{given}' has no {wanted} for pictures like '{pictures[0].name}'. Check --labels.")
    if truth is None:
        notes.append(f"Found no {wanted}. Give --labels for {'mAP' if boxes else 'mIoU'}.")
    elif unlabelled := len(pictures) - len(truth.pictures):
        notes.append(f"Not scored, for lack of labels: {count(unlabelled, 'picture')}.")
    return truth


def _near(data: Path, pictures: Sequence[Path], given: Path | None) -> list[Path]:
    if given:
        return [given]
    folder = common_folder(pictures)
    above = [folder.parent] if folder.name.lower() in PICTURE_FOLDERS else [folder.parent / "annotations"]
    if folder.parent.name.lower() in PICTURE_FOLDERS:
        above.append(folder.parent.parent)
    return [place.resolve() for place in (data if data.is_dir() else data.parent, folder, *above)]


class Scorer:
    def __init__(self, pipeline: Pipeline, truth: Truth[Any]) -> None:
        self._pipeline, self._truth = pipeline, truth
        self._boxes = pipeline.spec.task == "detection"
        settings = {"score_threshold": _SCORE_THRESHOLD, "max_detections": MAX_BOXES} if self._boxes else {}
        self._decoder = pipeline.decoder(**settings)
        self._objects: list[Objects] = []
        self._found: tuple[list[Detections], ...] = ([], [])
        self._pixels: tuple[list[Array], ...] = ([], [])

    def add(self, sample: Sample, source_outputs: Tensors, bundle_outputs: Tensors) -> None:
        read = self._truth.pictures.get(Path(sample.name))
        if read is None or sample.framing is None:
            return
        truth = read(sample.framing.image_hw)
        if self._boxes:
            self._objects.append(truth)
        for side, outputs in enumerate((source_outputs, bundle_outputs)):
            result = self._pipeline.decode(outputs, sample.framing, self._decoder)
            if isinstance(result, Detections):
                self._found[side].append(result)
            elif isinstance(result, Segmentation):
                self._pixels[side].append(count_pixels(truth, result.label_map))

    def scores(self, notes: list[str]) -> Labelled | None:
        truth, metrics = self._truth, self._metrics(notes)
        if not metrics:
            return None
        scores = paired_scores(metrics[0], metrics[1], len(truth.pictures))
        if scores[0].source.value < _SUSPECT_SCORE:
            notes.append("The source itself scores almost nothing. Check the labels' classes and the spec.")
        return Labelled(
            format=truth.format, path=str(truth.path), pictures=len(truth.pictures), scores=scores
        )

    def _metrics(self, notes: list[str]) -> list[Metric]:
        if self._boxes and any(not each.crowd.all() for each in self._objects):
            return [AveragePrecision(self._objects, found) for found in self._found]
        if any(counts[0, 1:].any() for counts in self._pixels[0]):
            return [MeanIou(counts) for counts in self._pixels]
        lack = "no object of the bundle's classes" if self._boxes else f"only 0 and {IGNORED} (ignored)"
        notes.append(f"Nothing was scored: the labels at '{self._truth.path}' hold {lack}.")
        return []


def paired_scores(source: Metric, bundle: Metric, pictures: int) -> list[Score]:
    rng, evenly = np.random.default_rng(0), np.full(pictures, 1 / pictures)
    rounds = [np.ones((1, pictures), np.int64)]
    if pictures >= _MIN_PICTURES:
        rounds += [rng.multinomial(pictures, evenly, _DRAWS_PER_ROUND) for _ in range(_ROUNDS)]
    results = [[metric(weights) for weights in rounds] for metric in (source, bundle)]
    scores = []
    for name in results[0][0]:
        before, after = (100 * np.concatenate([each[name] for each in side]) for side in results)
        scores.append(
            Score(
                name=name,
                source=_estimate(before, (0, 100)),
                bundle=_estimate(after, (0, 100)),
                difference=_estimate(after - before, (-100, 100)),
            )
        )
    return scores


def _estimate(values: Array, bounds: tuple[int, int]) -> Estimate:
    """The first of `values` is of the data as it is."""
    value, draws = float(values[0]), values[1:][np.isfinite(values[1:])]
    if not len(draws):
        return Estimate(value=round(value, 2))
    # Resampling drops rare classes, which shifts a mean over classes. The spread is kept, not the shift.
    low, high = np.clip(value + np.percentile(draws, [2.5, 97.5]) - np.median(draws), *bounds).tolist()
    return Estimate(value=round(value, 2), interval=(round(low, 2), round(high, 2)))
