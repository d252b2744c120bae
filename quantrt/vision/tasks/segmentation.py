"""Semantic segmentation: a class for every pixel."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from pydantic import BaseModel, Field

from quantrt.console import count
from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.decoders.semantic import Binary, Semantic
from quantrt.vision.masks import outline
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Segmentation, label_of
from quantrt.vision.tasks.base import BLIND_MARGIN, WORST_CLASS, Agreement, Metric, ReplyFormat, Task
from quantrt.vision.tasks.findings import Findings, MaskFindings

# A class under this share of the pixels flips wholly with a little noise, in the source too.
_MIN_CLASS_SHARE = 0.005
_MIN_FOREGROUND_SHARE = 0.002
# A class that covers this share of an image is clearly in it.
_CLEAR_SHARE = 0.03
# The value of pixels that a ground-truth mask leaves unlabelled.
IGNORED = 255


class CocoRle(BaseModel):
    size: list[int] = Field(min_length=2, max_length=2, description="Height and width.")
    counts: str = Field(description="Compressed, as pycocotools.mask.decode takes it.")


class Polygon(BaseModel):
    outer: list[int] = Field(description="x1, y1, x2, y2 and so on.")
    holes: list[list[int]]


class Segment(BaseModel):
    class_id: int
    label: str
    area: int = Field(description="In pixels.")
    rle: CocoRle | None = None
    polygons: list[Polygon] | None = Field(None, description="In place of rle, for format=polygons.")


class SegmentFields(BaseModel):
    segments: list[Segment] = Field(description="One for each class in the image, background included.")


class SegmentationTask(Task):
    name = "segmentation"
    result_type = Segmentation
    decoders = (Semantic, Binary)

    verb = "segment"
    summary = "Segment an image"
    reply = SegmentFields
    formats = MappingProxyType(
        {
            "polygons": ReplyFormat(
                "outlines in place of COCO RLE",
                "application/json",
                lambda result, labels: {"segments": outline_classes(result.label_map, labels)},
            ),
            "png": ReplyFormat(
                "a greyscale image of class ids", "image/png", lambda result, _: result.to_png()
            ),
        }
    )

    follows_moves = True

    # Set between what correct and broken conversions measure: see docs/accuracy.md.
    limits = MappingProxyType(
        {"pixel_agreement": 0.9, "class_iou": 0.75, "foreground_iou": 0.72, WORST_CLASS: 0.25}
    )
    # Most of the logits' power lies far from any class boundary, which inflates the ratio.
    target_sqnr_db = 30.0

    annotations = "masks"
    score_name = "mIoU"

    def list_reply(self, reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
        pixels = reply["image"]["width"] * reply["image"]["height"]
        rows = [
            (each["label"], f"{each['area'] / pixels:6.1%}  {each['area']} px")
            for each in sorted(reply["segments"], key=lambda each: -each["area"])
        ]
        return count(len(rows), "segment"), rows

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        return MaskFindings(cast(Segmentation, decoder.decode(outputs, framing)).label_map)

    def agreement(self, decoder: Decoder) -> Agreement:
        return MaskAgreement()

    def class_evidence(self, decoder: Decoder, source: Segmentation) -> dict[int, float]:
        """Weigh by the root of the area, so that a thin defect counts once enough images show it."""
        shares = np.bincount(source.label_map.ravel()) / source.label_map.size
        return {
            each: min(float(shares[each] / _CLEAR_SHARE) ** 0.5, 1.0) for each in shares.nonzero()[0].tolist()
        }

    def class_recall(self, decoder: Decoder, source: Segmentation, bundle: Segmentation) -> dict[int, float]:
        areas = np.bincount(source.label_map.ravel())
        kept = np.bincount(source.label_map[source.label_map == bundle.label_map], minlength=len(areas))
        return {each: float(kept[each] / areas[each]) for each in areas.nonzero()[0].tolist()}

    def describe_difference(self, difference: float) -> str:
        return f"{difference:.1%} of pixels differ"

    def score_image(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing, truth: Any) -> Array:
        return count_pixels(truth, cast(Segmentation, decoder.decode(outputs, framing)).label_map)

    def metric(self, images: Sequence[Array]) -> Metric | None:
        return MeanIou(images) if any(counts[0, 1:].any() for counts in images) else None

    def class_scores(self, metric: Metric) -> dict[int, float]:
        return metric.by_class() if isinstance(metric, MeanIou) else {}

    def is_blind(self, score: float, class_scores: Mapping[int, float]) -> bool:
        """Answering "background" everywhere scores well on one class, so the best class is left out."""
        others = sorted(class_scores.values())[:-1]
        return bool(np.mean(others or [score]) < BLIND_MARGIN)


def outline_classes(label_map: Array, labels: Sequence[str]) -> list[dict[str, Any]]:
    """Return the `segments` of a reply, with polygons in place of RLE."""
    areas = np.bincount(label_map.ravel())
    return [
        {
            "class_id": class_id,
            "label": label_of(class_id, labels),
            "area": int(areas[class_id]),
            "polygons": outline(label_map == class_id),
        }
        for class_id in np.flatnonzero(areas).tolist()
    ]


@dataclass
class MaskAgreement(Agreement):
    """Areas are shares of their image, so that large images do not outweigh small ones."""

    _pictures: int = 0
    _source: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _bundle: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    _both: dict[int, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, source: Segmentation, bundle: Segmentation) -> float:
        """Count one image, and return how badly the two differ on it."""
        same = source.label_map == bundle.label_map
        self._pictures += 1
        parts: list[tuple[dict[int, float], Array]] = [
            (self._source, source.label_map),
            (self._bundle, bundle.label_map),
            (self._both, source.label_map[same]),
        ]
        for areas, labels in parts:
            counts = np.bincount(labels.ravel())
            for class_id in np.flatnonzero(counts).tolist():
                areas[class_id] += float(counts[class_id] / same.size)
        return float(1 - same.mean())

    def too_little(self) -> str | None:
        rest = 1 - max(self._source.values(), default=0) / max(self._pictures, 1)
        return "the source model sees almost only one class in them" if rest < _MIN_FOREGROUND_SHARE else None

    def measures(self) -> dict[str, float]:
        ious = self.by_class()
        # By the root of the area: small classes count, but one of them cannot decide alone.
        weights = [np.sqrt(self._union(class_id)) for class_id in ious]
        main = max(self._source, key=self._source.__getitem__)
        others = [class_id for class_id in {*self._source, *self._bundle} if class_id != main]
        return {
            "pixel_agreement": sum(self._both.values()) / self._pictures,
            "class_iou": float(np.average(list(ious.values()), weights=weights)),
            "foreground_iou": sum(self._both[each] for each in others) / sum(map(self._union, others)),
        }

    def by_class(self) -> dict[int, float]:
        present = sorted({*self._source, *self._bundle})
        floor = min(_MIN_CLASS_SHARE * self._pictures, max(map(self._union, present)))
        return {each: self._both[each] / self._union(each) for each in present if self._union(each) >= floor}

    def _union(self, class_id: int) -> float:
        return self._source[class_id] + self._bundle[class_id] - self._both[class_id]


def count_pixels(truth: Array, found: Array) -> Array:
    """Count each class's pixels, as three rows: in the truth, in the result, and in both."""
    valid = truth != IGNORED
    truth, found = truth[valid], found[valid]
    classes = int(max(truth.max(initial=0), found.max(initial=0))) + 1
    return np.array([np.bincount(part, minlength=classes) for part in (truth, found, truth[truth == found])])


class MeanIou:
    """Over the classes that occur in the labels, the background among them."""

    def __init__(self, counts: Sequence[Array]) -> None:
        classes = max(each.shape[1] for each in counts)
        padded = [np.pad(each, ((0, 0), (0, classes - each.shape[1]))) for each in counts]
        self._counts = np.stack(padded, axis=1).astype(np.float64)

    def __call__(self, weights: Array) -> dict[str, Array]:
        """Compute mIoU for each row of `weights`, which says how often each image counts."""
        truth, found, both = weights @ self._counts
        ious = both / np.maximum(truth + found - both, 1)
        with np.errstate(invalid="ignore"):
            return {
                "mIoU": ious.sum(axis=1) / (truth > 0).sum(axis=1),
                "pixel_accuracy": both.sum(axis=1) / truth.sum(axis=1),
            }

    def by_class(self) -> dict[int, float]:
        truth, found, both = self._counts.sum(axis=1)
        ious = both / np.maximum(truth + found - both, 1)
        return {class_id: float(ious[class_id]) for class_id in np.flatnonzero(truth).tolist()}
