"""Align labels with EXIF-rotated images. Some tools label the stored pixels, others the displayed ones."""

from pathlib import Path

import numpy as np
from PIL import Image

from quantrt.errors import InputError
from quantrt.tensors import Array

_EXIF_ORIENTATION = 0x0112
# Orientation -> (swap the axes, then mirror x, then mirror y).
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}

Orientation = tuple[bool, bool, bool]
_UPRIGHT: Orientation = (False, False, False)
_AMBIGUOUS = (
    "Some images have an EXIF rotation that keeps their size: labels are read as a viewer shows them."
)


def label_orientation(
    picture: Path, shown_hw: tuple[int, int], labelled_hw: tuple[int, int], origin: Path, notes: list[str]
) -> Orientation:
    """Return the transform that maps labels made at `labelled_hw` onto the displayed image."""
    turn = _exif_orientation(picture)
    if labelled_hw == shown_hw:
        if turn != _UPRIGHT and (not turn[0] or shown_hw[0] == shown_hw[1]) and _AMBIGUOUS not in notes:
            notes.append(_AMBIGUOUS)
        return _UPRIGHT
    if turn[0] and labelled_hw == shown_hw[::-1]:
        return turn
    raise InputError(
        f"'{picture}' is {shown_hw[1]}x{shown_hw[0]}, but its labels in '{origin}' are for "
        f"{labelled_hw[1]}x{labelled_hw[0]}. Give the images at the size at which they were labelled."
    )


def orient_boxes(boxes_xyxy: Array, turn: Orientation, shown_hw: tuple[int, int]) -> Array:
    return np.sort(orient_points(boxes_xyxy.reshape(-1, 2, 2), turn, shown_hw), axis=1).reshape(-1, 4)


def orient_points(points_xy: Array, turn: Orientation, shown_hw: tuple[int, int]) -> Array:
    swap, *mirrors = turn
    points = points_xy[..., :: -1 if swap else 1]
    return np.where(mirrors, np.array(shown_hw[::-1]) - points, points)


def orient_mask(mask: Array, turn: Orientation) -> Array:
    swap, mirror_x, mirror_y = turn
    return (mask.T if swap else mask)[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1]


def _exif_orientation(path: Path) -> Orientation:
    try:
        with Image.open(path) as image:
            return _ORIENTATIONS.get(image.getexif().get(_EXIF_ORIENTATION, 1), _UPRIGHT)
    except Exception:  # The image reader ignores damaged metadata too.
        return _UPRIGHT
