"""Rotated rectangles: their corners, and the overlap of convex polygons."""

import numpy as np

from quantrt.tensors import Array

_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_SHRINK = 1 - 1e-7


def rotated_corners(boxes_xyxy: Array, radians: Array) -> Array:
    """Turn each box clockwise about its centre, with y pointing down. Return [n, 4, 2] corners."""
    low, high = boxes_xyxy[:, None, :2], boxes_xyxy[:, None, 2:]
    along, across = np.moveaxis(_UNIT_CORNERS * (high - low), 2, 0)
    cos, sin = np.cos(radians)[:, None], np.sin(radians)[:, None]
    return np.asarray((low + high) / 2 + np.dstack([along * cos - across * sin, along * sin + across * cos]))


def bounding_boxes(polygons: Array) -> Array:
    return np.hstack([polygons.min(axis=1), polygons.max(axis=1)])


def polygon_areas(polygons: Array) -> Array:
    return np.asarray(np.abs(_signed_areas(polygons)))


def polygon_iou(first: Array, second: Array) -> Array:
    """Return the [n, m] IoU of convex polygons [n, corners, 2] and [m, corners, 2]."""
    one, other = bounding_boxes(first)[:, None], bounding_boxes(second)[None]
    near = ((one[..., :2] < other[..., 2:]) & (other[..., :2] < one[..., 2:])).all(axis=2)
    rows, columns = np.nonzero(near)
    ious = np.zeros(near.shape)
    if len(rows):
        origin = second[columns].mean(axis=1, keepdims=True, dtype=np.float64)
        # A shared edge would be counted twice, so one side is made slightly smaller.
        left, right = _clockwise(first[rows] - origin), _clockwise(second[columns] - origin) * _SHRINK
        areas = _signed_areas(left), _signed_areas(right)
        shared = (_area_along(left, right) + _area_along(right, left)).clip(0, np.minimum(*areas))
        ious[rows, columns] = shared / np.maximum(sum(areas) - shared, 1e-12)
    return ious


def _area_along(polygons: Array, windows: Array) -> Array:
    """Sum the shoelace terms of the parts of the polygons' edges that lie inside their windows."""
    sides = np.roll(windows, -1, axis=1) - windows
    # How far each edge's start and end lie inside each side: [pair, edge, side].
    starts = _cross(sides[:, None], polygons[:, :, None] - windows[:, None])
    ends = np.roll(starts, -1, axis=1)
    crossing = starts / np.where(starts == ends, 1, starts - ends)
    enters = np.where(starts < 0, np.where(ends < 0, 1, crossing), 0).max(axis=2)
    leaves = np.where(ends < 0, crossing, 1).min(axis=2).clip(max=1)
    terms = _cross(polygons, np.roll(polygons, -1, axis=1))
    return np.asarray((terms * (leaves - enters).clip(0)).sum(axis=1) / 2)


def _clockwise(polygons: Array) -> Array:
    return np.where(_signed_areas(polygons)[:, None, None] < 0, polygons[:, ::-1], polygons)


def _signed_areas(polygons: Array) -> Array:
    return np.asarray(_cross(polygons, np.roll(polygons, -1, axis=1)).sum(axis=1) / 2)


def _cross(first: Array, second: Array) -> Array:
    return np.asarray(first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0])
