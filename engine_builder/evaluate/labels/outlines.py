"""Convert the polygons and run lengths of labelled objects to masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from engine_builder.evaluate.labels.orientation import Orientation, orient_mask
from quantrt.errors import InputError
from quantrt.vision.tasks.average_precision import Rle, to_rle


def outline_masks(
    outlines: Sequence[Any], size_hw: tuple[int, int], origin: Path, turn: Orientation | None = None
) -> list[Rle] | None:
    """Convert COCO `segmentation` values for an image of `size_hw`. Returns None if an object has none."""
    from pycocotools import mask as coco_mask

    if not all(outlines):
        return None
    try:
        masks = [_mask(outline, size_hw) for outline in outlines]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"A segmentation in '{origin}' is neither polygons nor RLE ({error}). Export the labels again."
        ) from error
    return (
        [to_rle(orient_mask(coco_mask.decode(each), turn)) for each in masks] if turn and any(turn) else masks
    )


def _mask(outline: Any, size_hw: tuple[int, int]) -> Rle:
    """Validate before pycocotools sees the values: its C code trusts them."""
    from pycocotools import mask as coco_mask

    if isinstance(outline, dict):
        counts = outline["counts"]
        if tuple(outline["size"]) != size_hw:
            raise ValueError(f"its size is {outline['size']}, and the image's is {list(size_hw)}")
        runs = _runs(counts) if isinstance(counts, str) else counts
        if min(runs) < 0 or sum(runs) != size_hw[0] * size_hw[1]:
            raise ValueError("its runs do not add up to the image")
        mask: Rle = coco_mask.frPyObjects({"size": list(size_hw), "counts": runs}, *size_hw)
        return mask
    polygons = [np.array(polygon, float).reshape(-1, 2) for polygon in outline]
    if not all((np.abs(points) <= 2 * max(size_hw)).all() for points in polygons):
        raise ValueError("a point lies far outside the image")
    flat = [points.ravel().tolist() for points in polygons if len(points) >= 3]
    return coco_mask.merge(coco_mask.frPyObjects(flat, *size_hw)) if flat else to_rle(np.zeros(size_hw))


def _runs(counts: str) -> list[int]:
    """Decode COCO's compressed counts: five bits a character, each run relative to the one two before."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in counts):
        if shift > 32:
            raise ValueError("a run is too long")
        value, shift = value | (code & 0x1F) << shift, shift + 5
        if not code & 0x20:
            value -= (1 << shift) if code & 0x10 else 0
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
