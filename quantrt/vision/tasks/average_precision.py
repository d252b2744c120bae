"""COCO's mAP under any weighting of the images.

pycocotools matches the boxes once. Only the sums are redone for each resampling, which it cannot do.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from quantrt.tensors import Array
from quantrt.vision.geometry import MASK_SHARE_OF_BOX, polygon_iou
from quantrt.vision.results import Detections

MAX_BOXES = 100
_MAX_POSES = 20
_RECALLS = np.linspace(0, 1, 101)

# A mask as pycocotools encodes it.
Rle = dict[str, Any]
# An attribute of both the objects and the results, and the prefix of its scores' names.
Points = Literal["keypoints", "corners"]
_PREFIXES = {"keypoints": "keypoint_", "corners": "rotated_"}


def to_rle(mask: Array) -> Rle:
    from pycocotools import mask as coco_mask

    encoded: Rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return encoded


@dataclass(frozen=True, eq=False)
class Objects:
    """One image's true boxes, in its pixels as shown. A crowd is neither a hit nor a miss."""

    boxes_xyxy: Array
    class_ids: Array
    crowd: Array
    # Returns a mask for each object, or None if one has none. Lazy, since most models give no masks.
    masks: Callable[[], list[Rle] | None] | None = None
    # The rest are None unless the labels have them.
    keypoints: Array | None = None  # [n, keypoints, 3] of x, y, and 0 if the point is not labelled.
    areas: Array | None = None  # Of the masks, or 0 where that is unknown.
    corners: Array | None = None  # [n, 4, 2] of rotated boxes.


class AveragePrecision:
    """Box mAP, and mask mAP too if `masks` holds each image's true masks and each image's found masks.

    With `points`, the first and main score is that of the keypoints or the rotated boxes.
    """

    def __init__(
        self,
        truths: Sequence[Objects],
        results: Sequence[Detections],
        masks: tuple[Sequence[list[Rle]], Sequence[list[Rle]]] | None = None,
        points: Points | None = None,
    ) -> None:
        self._images = len(truths)
        self._classes = {"": _by_class(_match(truths, results))}
        if masks:
            self._classes["mask_"] = _by_class(_match(truths, results, masks))
        if points:
            self._classes = {
                _PREFIXES[points]: _by_class(_match(truths, results, points=points)),
                **self._classes,
            }

    def __call__(self, weights: Array) -> dict[str, Array]:
        """Compute mAP for each row of `weights`, which says how often each image counts."""
        scores: dict[str, Array] = {}
        for prefix, classes in self._classes.items():
            table = np.array([each.average_precision(weights) for each in classes.values()])
            present = np.isfinite(table[:, 0]).sum(axis=0)
            with np.errstate(invalid="ignore"):
                by_overlap = np.nansum(table, axis=0) / present
            scores |= {f"{prefix}mAP": by_overlap.mean(axis=0), f"{prefix}AP50": by_overlap[0]}
        return scores

    def by_class(self) -> dict[int, float]:
        """Return the main AP of each class that has an object."""
        once = np.ones((1, self._images), np.int64)
        return {
            class_id: float(each.average_precision(once).mean())
            for class_id, each in next(iter(self._classes.values())).items()
            if each.objects.any()
        }


class _Class:
    """One class's boxes from all images, best first."""

    def __init__(self, matches: Sequence[dict[str, Any]]) -> None:
        order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), kind="mergesort")
        self.images = np.array([match["image_id"] for match in matches])
        self.objects = np.array([np.sum(np.equal(match["gtIgnore"], 0)) for match in matches])
        self.image_of_box = np.repeat(self.images, [len(match["dtScores"]) for match in matches])[order]
        # A row for each of COCO's ten overlaps.
        self.ignored = np.hstack([match["dtIgnore"] for match in matches]).astype(bool)[:, order]
        self.hits = (np.hstack([match["dtMatches"] for match in matches]) > 0)[:, order] & ~self.ignored

    def average_precision(self, weights: Array) -> Array:
        """Return AP as [IoU threshold, row of weights]; NaN where the class has no object."""
        objects = weights[:, self.images] @ self.objects
        counts = weights[:, self.image_of_box]
        claimed, areas = counts.cumsum(axis=1), []
        for hit, ignore in zip(self.hits, self.ignored, strict=True):
            # Precision peaks at hits, so only they are looked at.
            hits, ignored = np.flatnonzero(hit), np.flatnonzero(ignore)
            found = counts[:, hits].cumsum(axis=1)
            excused = np.pad(counts[:, ignored].cumsum(axis=1), ((0, 0), (1, 0)))
            precision = found / np.maximum(claimed[:, hits] - excused[:, np.searchsorted(ignored, hits)], 1)
            best_later = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1)[:, None], side="right")
            areas.append((best_later * np.diff(reached, axis=1, prepend=0)).sum(axis=1) / len(_RECALLS))
        return np.where(objects > 0, areas, np.nan)


def _by_class(matches: Sequence[dict[str, Any]]) -> Mapping[int, _Class]:
    by_class = defaultdict(list)
    for match in matches:
        by_class[int(match["category_id"])].append(match)
    return {class_id: _Class(own) for class_id, own in by_class.items()}


def _match(
    truths: Sequence[Objects],
    results: Sequence[Detections],
    masks: tuple[Sequence[list[Rle]], Sequence[list[Rle]]] | None = None,
    points: Points | None = None,
) -> list[dict[str, Any]]:
    from pycocotools.cocoeval import COCOeval  # A server never scores, and need not load it.

    wanted = _dataset([(each.boxes_xyxy, each.class_ids, each.crowd) for each in truths], "iscrowd")
    found = _dataset([(each.boxes_xyxy, each.class_ids, each.scores) for each in results], "score")
    for dataset, by_image in zip((wanted, found), masks or (), strict=False):
        flat = (mask for own in by_image for mask in own)
        for annotation, mask in zip(dataset.dataset["annotations"], flat, strict=True):
            annotation["segmentation"] = mask
            dataset.dataset["images"][annotation["image_id"]].update(
                height=mask["size"][0], width=mask["size"][1]
            )
    if points:
        for dataset, images in ((wanted, truths), (found, results)):
            rows = (row for each in images if len(each.class_ids) for row in getattr(each, points))
            for annotation, row in zip(dataset.dataset["annotations"], rows, strict=True):
                annotation[points] = row.ravel()
    with contextlib.redirect_stdout(io.StringIO()):
        wanted.createIndex()
        found.createIndex()
        judge = COCOeval(wanted, found, "segm" if masks else "bbox")
        judge.params.areaRng, judge.params.maxDets = [[0, np.inf]], [MAX_BOXES]
        if points == "keypoints":
            _compare_keypoints(judge, truths)
        elif points == "corners":
            judge.computeIoU = partial(_rotated_overlaps, judge)
        judge.evaluate()
    return [match for match in judge.evalImgs if match]


def _compare_keypoints(judge: Any, truths: Sequence[Objects]) -> None:
    from pycocotools.cocoeval import Params

    wanted = judge.cocoGt.dataset["annotations"]
    areas = [np.zeros(len(each.crowd)) if each.areas is None else each.areas for each in truths]
    for annotation, area in zip(wanted, np.concatenate(areas), strict=True):
        annotation["area"] = area or MASK_SHARE_OF_BOX * annotation["area"]
        annotation["num_keypoints"] = np.count_nonzero(annotation["keypoints"][2::3])
    count, sigmas = len(wanted[0]["keypoints"]) // 3, Params("keypoints").kpt_oks_sigmas
    judge.params.iouType, judge.params.maxDets = "keypoints", [_MAX_POSES]
    # Only COCO's 17 have measured tolerances. Other sets get Ultralytics' default.
    judge.params.kpt_oks_sigmas = sigmas if count == len(sigmas) else np.full(count, 1 / count)


def _rotated_overlaps(judge: Any, image: int, class_id: int) -> Array:
    """Stand in for pycocotools' `computeIoU`, whose rows are the best detections in order."""
    found = sorted(judge._dts[image, class_id], key=lambda each: -each["score"])[:MAX_BOXES]
    sides = found, judge._gts[image, class_id]
    return polygon_iou(*(np.reshape([each["corners"] for each in side], (-1, 4, 2)) for side in sides))


def _dataset(images: Sequence[tuple[Array, Array, Array]], last_column: str) -> Any:
    from pycocotools.coco import COCO

    annotations: list[dict[str, Any]] = []
    for image, columns in enumerate(images):
        for (x1, y1, x2, y2), class_id, last in zip(*(column.tolist() for column in columns), strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,  # pycocotools reads an id of 0 as no match.
                    "image_id": image,
                    "category_id": class_id,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    last_column: last,
                }
            )
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": class_id} for class_id in {each["category_id"] for each in annotations}],
        "annotations": annotations,
    }
    return dataset
