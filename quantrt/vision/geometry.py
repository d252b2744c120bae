"""The corners and overlaps of rotated boxes, and the similarity of keypoints."""

import numpy as np

from quantrt.tensors import Array

_UNIT_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_SHRINK = 1 - 1e-7
# COCO scales a keypoint's tolerance by the area of the person's mask, which is about this share of the box.
MASK_SHARE_OF_BOX = 0.53
# The mean of COCO's 17 tolerances, which go from 0.025 for an eye to 0.107 for a hip.
_SIGMA = 0.067


def rotated_corners(boxes_xyxy: Array, radians: Array) -> Array:
    """Turn each box clockwise about its centre, with y pointing down. Return [n, 4, 2] corners."""
    low, high = boxes_xyxy[:, None, :2], boxes_xyxy[:, None, 2:]
    along, across = np.moveaxis(_UNIT_CORNERS * (high - low), 2, 0)
    cos, sin = np.cos(radians)[:, None], np.sin(radians)[:, None]
    return np.asarray((low + high) / 2 + np.dstack([along * cos - across * sin, along * sin + across * cos]))


def bounding_boxes(polygons: Array) -> Array:
    return np.hstack([polygons.min(axis=1), polygons.max(axis=1)])


def keypoint_similarity(wanted: Array, found: Array, boxes_xyxy: Array) -> Array:
    """Return COCO's OKS of each pair of [n, keypoints, 3] poses, with one tolerance for all keypoints."""
    areas = MASK_SHARE_OF_BOX * (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).prod(axis=1)
    squares = np.square(wanted[..., :2] - found[..., :2]).sum(axis=2)
    each = np.exp(-squares / (8 * _SIGMA**2 * areas.clip(1)[:, None]))
    # The position of a keypoint that is not visible means little.
    weights = wanted[..., 2].clip(1e-6, 1)
    return np.asarray((each * weights).sum(axis=1) / weights.sum(axis=1))


def polygon_iou(first: Array, second: Array) -> Array:
    """Return the [n, m] IoU of convex polygons [n, corners, 2] and [m, corners, 2]."""
    one, other = bounding_boxes(first)[:, None], bounding_boxes(second)[None]
    near = ((one[..., :2] < other[..., 2:]) & (other[..., :2] < one[..., 2:])).all(axis=2)
    rows, columns = np.nonzero(near)
    ious = np.zeros(near.shape)
    ious[rows, columns] = paired_polygon_iou(first[rows], second[columns])
    return ious


def paired_polygon_iou(first: Array, second: Array) -> Array:
    """Return the IoU of each convex polygon with the one in the same row."""
    origin = second.mean(axis=1, keepdims=True, dtype=np.float64)
    # A shared edge would be counted twice, so one side is made slightly smaller.
    left, right = _clockwise(first - origin), _clockwise(second - origin) * _SHRINK
    areas = _signed_areas(left), _signed_areas(right)
    shared = (_area_along(left, right) + _area_along(right, left)).clip(0, np.minimum(*areas))
    return np.asarray(shared / np.maximum(sum(areas) - shared, 1e-12))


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
