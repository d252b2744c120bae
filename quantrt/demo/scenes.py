"""Generate images of coloured shapes with their boxes and masks: the sample models' data."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

SHAPES = ("circle", "square", "triangle")

_CORNERS = {"circle": 96, "square": 4, "triangle": 3}
_MIN_SIDE_PX = 16
_MAX_TILT_RAD = 0.45
_PLACEMENT_TRIES = 30
_SUBPIXEL_BITS = 4


@dataclass(frozen=True)
class Scene:
    """An image and its ground truth. `label_map` is 0 on the background and `class_id + 1` on a shape."""

    rgb: NDArray[np.uint8]
    boxes_xyxy: NDArray[np.float32]
    class_ids: NDArray[np.int64]
    label_map: NDArray[np.uint8]


def make_scene(rng: np.random.Generator, size_hw: tuple[int, int] = (360, 480)) -> Scene:
    """Draw one to four shapes that do not overlap. The same generator state gives the same scene."""
    if min(size_hw) < _MIN_SIDE_PX:
        raise ValueError(f"Cannot draw a scene of size {size_hw}: each side needs {_MIN_SIDE_PX} pixels.")
    dark = bool(rng.integers(2))
    rgb = _make_background(rng, size_hw, dark=dark)
    label_map = np.zeros(size_hw, np.uint8)
    boxes: list[NDArray[np.float64]] = []
    class_ids = []
    for class_id in rng.integers(len(SHAPES), size=rng.integers(1, 5)):
        outline = _place(rng, _make_outline(rng, SHAPES[class_id], min(size_hw)), boxes, size_hw)
        if outline is None:
            continue
        # The colour depends on the background alone, so it says nothing about the class.
        colour = _hsv_to_rgb(rng.uniform(0, 360), rng.uniform(0.5, 0.8), rng.uniform(0.7, 0.9) + 0.1 * dark)
        _paint(rgb, label_map, outline, colour, int(class_id) + 1)
        boxes.append(np.concatenate([outline.min(axis=0), outline.max(axis=0)]))
        class_ids.append(class_id)
    return Scene(rgb, np.array(boxes, np.float32), np.array(class_ids, np.int64), label_map)


def _hsv_to_rgb(hue_deg: float, saturation: float, value: float) -> NDArray[np.float32]:
    hsv = np.array([[[hue_deg % 360, saturation, value]]], np.float32)
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0] * 255, np.float32)


def _make_background(rng: np.random.Generator, size_hw: tuple[int, int], *, dark: bool) -> NDArray[np.uint8]:
    """Draw a dark or pastel gradient of neighbouring hues, with a little noise."""
    hue_deg = rng.uniform(0, 360)
    low, high = ((-40, 0.3, 0.12), (40, 0.6, 0.34)) if dark else ((-40, 0.03, 0.88), (40, 0.18, 0.98))
    knots = np.array([_hsv_to_rgb(hue_deg + h, s, v) for h, s, v in rng.uniform(low, high, (9, 3))])
    wash = cv2.resize(knots.reshape(3, 3, 3), size_hw[::-1], interpolation=cv2.INTER_CUBIC)
    grain = rng.standard_normal(size_hw, np.float32) * rng.uniform(1, 3)
    return np.asarray(np.clip(wash + cv2.merge([grain] * 3), 0, 255), np.uint8)


def _make_outline(rng: np.random.Generator, shape: str, short_side_px: int) -> NDArray[np.float64]:
    """Return the (x, y) corners of a tilted regular polygon whose box starts at the origin."""
    corners = _CORNERS[shape]
    flat_base_rad = np.pi / 2 + np.pi / corners
    tilt_rad = rng.uniform(-_MAX_TILT_RAD, _MAX_TILT_RAD)
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False) + flat_base_rad + tilt_rad
    outline = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outline -= outline.min(axis=0)
    return np.asarray(outline / outline.max() * rng.uniform(0.16, 0.4) * short_side_px)


def _place(
    rng: np.random.Generator,
    outline: NDArray[np.float64],
    taken_xyxy: list[NDArray[np.float64]],
    size_hw: tuple[int, int],
) -> NDArray[np.float64] | None:
    """Move the outline to a free spot inside the image, or return None if none turns up."""
    gap_px = 0.03 * min(size_hw)
    extent = outline.max(axis=0)
    for _ in range(_PLACEMENT_TRIES):
        start = rng.uniform(gap_px, np.array(size_hw[::-1]) - extent - gap_px)
        near, far = start - gap_px, start + extent + gap_px
        if all((near > box[2:]).any() or (far < box[:2]).any() for box in taken_xyxy):
            return np.asarray(outline + start)
    return None


def _paint(
    rgb: NDArray[np.uint8],
    label_map: NDArray[np.uint8],
    outline: NDArray[np.float64],
    colour: NDArray[np.float32],
    label: int,
) -> None:
    # OpenCV's own anti-aliasing fattens a polygon beyond its box, so coverage comes from supersampling.
    samples = 4
    x1, y1 = np.floor(outline.min(axis=0)).astype(int)
    x2, y2 = np.ceil(outline.max(axis=0)).astype(int)
    fine = np.zeros(((y2 - y1) * samples, (x2 - x1) * samples), np.uint8)
    points = np.rint(((outline - (x1, y1)) * samples - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    cv2.fillConvexPoly(fine, points, (255,), shift=_SUBPIXEL_BITS)
    coverage = cv2.resize(fine, (x2 - x1, y2 - y1), interpolation=cv2.INTER_AREA) / np.float32(255)
    patch = rgb[y1:y2, x1:x2]
    patch[:] = np.rint(patch + coverage[..., None] * (colour - patch))
    label_map[y1:y2, x1:x2][coverage >= 0.5] = label
