"""Find ground truth, and score a bundle and its source on it with bootstrap confidence intervals."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from engine_builder.data.samples import Sample
from engine_builder.evaluate.labels.coco import find_coco, read_coco
from engine_builder.evaluate.labels.data import IMAGE_FOLDERS, GroundTruth, common_folder
from engine_builder.evaluate.labels.folders import read_class_folders
from engine_builder.evaluate.labels.masks import read_masks
from engine_builder.evaluate.labels.splits import YAML_SUFFIXES
from engine_builder.evaluate.labels.voc import read_voc
from engine_builder.evaluate.labels.yolo import read_yolo
from engine_builder.evaluate.result import ClassScore, Estimate, LabelledScores, Score
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors
from quantrt.vision.results import label_of
from quantrt.vision.tasks import task_of
from quantrt.vision.tasks.base import Metric
from quantrt.vision.tasks.segmentation import IGNORED

_ROUNDS, _DRAWS_PER_ROUND = 10, 100  # In rounds, to bound the memory.
_MIN_IMAGES = 8


class _Query(NamedTuple):
    data: Path
    images: Sequence[Path]
    given: Path | None
    labels: Sequence[str]
    subsampled: bool
    keypoints: int


class _Reader(NamedTuple):
    read: Callable[[_Query, list[str]], GroundTruth[Any] | None]
    formats: str
    when_empty: str


def find_ground_truth(
    pipeline: Pipeline | None,
    data: Path,
    pictures: Sequence[Path],
    given: Path | None,
    notes: list[str],
    *,
    subsampled: bool = False,
) -> GroundTruth[Any] | None:
    """Read the labels at `given`, or search the usual locations. Appends to `notes`."""
    if given and not given.exists():
        raise InputError(f"The labels '{given}' do not exist. Give a COCO JSON file, or a folder.")
    task = task_of(pipeline.spec.decoder if pipeline else None)
    if pipeline is None or task.annotations is None or not pictures:
        if given:
            raise InputError("Labels need image files, and a bundle with a decoder. Drop --labels.")
        return None
    reader, query = (
        _READERS[task.annotations],
        _Query(
            data,
            pictures,
            given,
            pipeline.spec.labels,
            subsampled,
            getattr(pipeline.spec.decoder, "keypoints", 0),
        ),
    )
    truth, wanted = reader.read(query, notes), reader.formats
    if truth is None and given:
        raise InputError(f"'{given}' has no {wanted} for images like '{pictures[0].name}'. Check --labels.")
    if truth is None:
        notes.append(f"Found no {wanted}. Give --labels for {task.score_name}.")
    elif unlabelled := len(pictures) - len(truth.pictures):
        notes.append(f"Not scored, for lack of labels: {count(unlabelled, 'image')}.")
    return truth


def _read_boxes(query: _Query, notes: list[str]) -> GroundTruth[Any] | None:
    data, images, given, labels, subsampled, keypoints = query
    names_file = data if data.suffix.lower() in YAML_SUFFIXES else None
    if names_file and not given and (truth := read_yolo(None, images, labels, notes, names_file, keypoints)):
        return truth
    file = (
        given
        if given and not given.is_dir()
        else find_coco(_near(data, images, given), images, poses=keypoints > 0)
    )
    if file:
        return read_coco(file, images, labels, notes, subsampled=subsampled, keypoints=keypoints)
    return read_yolo(given, images, labels, notes, names_file, keypoints) or read_voc(
        given, images, labels, notes
    )


def _read_masks(query: _Query, notes: list[str]) -> GroundTruth[Any] | None:
    _, images, given, labels, *_ = query
    if given and not given.is_dir():
        raise InputError(f"A segmenter is scored on masks. Give --labels a folder of PNGs, not '{given}'.")
    return read_masks(given, images, labels, notes)


def _read_classes(query: _Query, notes: list[str]) -> GroundTruth[Any] | None:
    _, images, given, labels, *_ = query
    if given and not given.is_dir():
        raise InputError(
            f"A classifier is scored on class folders. Give --labels their parent, not '{given}'."
        )
    return read_class_folders(given, images, labels, notes)


# By `Task.annotations`.
_READERS = {
    "boxes": _Reader(
        _read_boxes, "COCO JSON, YOLO text or VOC XML labels", "no object of the bundle's classes"
    ),
    "masks": _Reader(_read_masks, "mask PNGs", f"only 0 and {IGNORED} (ignored)"),
    "classes": _Reader(_read_classes, "folders named after the classes", "no class of the bundle"),
}


def _near(data: Path, images: Sequence[Path], given: Path | None) -> list[Path]:
    if given:
        return [given]
    folder = common_folder(images)
    above = [folder.parent] if folder.name.lower() in IMAGE_FOLDERS else [folder.parent / "annotations"]
    if folder.parent.name.lower() in IMAGE_FOLDERS:
        above.append(folder.parent.parent)
    return [place.resolve() for place in (data if data.is_dir() else data.parent, folder, *above)]


class Scorer:
    """Accumulates the labelled scores of the source and the bundle, image by image."""

    def __init__(self, pipeline: Pipeline, truth: GroundTruth[Any]) -> None:
        self._pipeline, self._truth = pipeline, truth
        self._decoder = pipeline.decoder()
        self._task = task_of(self._decoder)
        self._scored: tuple[list[Any], list[Any]] = ([], [])  # The source's images, and the bundle's.

    def add(self, sample: Sample, source_outputs: Tensors, bundle_outputs: Tensors) -> None:
        read = self._truth.pictures.get(Path(sample.name))
        if read is None or sample.framing is None:
            return
        truth = read(sample.framing.image_hw)
        for scored, outputs in zip(self._scored, (source_outputs, bundle_outputs), strict=True):
            values = self._pipeline.real_outputs(outputs)
            scored.append(self._task.score_image(self._decoder, values, sample.framing, truth))

    def scores(self, notes: list[str]) -> LabelledScores | None:
        truth = self._truth
        source, bundle = map(self._task.metric, self._scored)
        if source is None or bundle is None:
            content = _READERS[self._task.annotations].when_empty if self._task.annotations else "nothing"
            notes.append(f"Nothing was scored: the labels at '{truth.path}' hold {content}.")
            return None
        scores = paired_scores(source, bundle, len(truth.pictures))
        before, after = map(self._task.class_scores, (source, bundle))
        labels = self._pipeline.spec.labels
        return LabelledScores(
            format=truth.format,
            path=str(truth.path),
            pictures=len(truth.pictures),
            scores=scores,
            classes=[
                ClassScore(
                    label=label_of(each, labels),
                    source=round(100 * before[each], 2),
                    bundle=round(100 * after[each], 2),
                )
                for each in sorted(before, key=lambda each: (after[each] - before[each], each))
            ],
            source_is_blind=self._task.is_blind(scores[0].source.value / 100, before),
        )


def paired_scores(source: Metric, bundle: Metric, pictures: int) -> list[Score]:
    """Score both models and their difference, with 95% intervals from a paired bootstrap."""
    rng, evenly = np.random.default_rng(0), np.full(pictures, 1 / pictures)
    rounds = [np.ones((1, pictures), np.int64)]
    if pictures >= _MIN_IMAGES:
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
    """Compute a confidence interval. `values` holds the actual score, then the bootstrap scores."""
    value, draws = float(values[0]), values[1:][np.isfinite(values[1:])]
    if not len(draws):
        return Estimate(value=round(value, 2))
    # Resampling drops rare classes, which shifts a mean over classes. The spread is kept, not the shift.
    low, high = np.clip(value + np.percentile(draws, [2.5, 97.5]) - np.median(draws), *bounds).tolist()
    return Estimate(value=round(value, 2), interval=(round(low, 2), round(high, 2)))
