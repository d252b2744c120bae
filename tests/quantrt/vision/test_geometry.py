"""Overlaps of rotated boxes, against OpenCV and against exact values."""

import cv2
import numpy as np
import pytest

from quantrt.vision.geometry import polygon_iou, rotated_corners


def turned(*rows):
    rows = np.array(rows, float)
    return rotated_corners(rows[:, :4], rows[:, 4])


def test_overlaps_of_random_boxes_agree_with_opencv():
    rng = np.random.default_rng(0)
    low, size = rng.uniform(0, 60, (2, 40, 2))
    polygons = rotated_corners(np.hstack([low, low + size + 2]), rng.uniform(-4, 4, 40)).astype(np.float32)
    first, second = polygons[:20], polygons[20:]
    shared = np.array([[cv2.intersectConvexConvex(a, b)[0] for b in second] for a in first])
    areas = (size + 2).prod(axis=1)

    exact = shared / (areas[:20, None] + areas[20:] - shared)

    assert 50 < np.count_nonzero(exact) < 350
    np.testing.assert_allclose(polygon_iou(first, second), exact, atol=1e-4)
    np.testing.assert_allclose(polygon_iou(first[:, ::-1], second), exact, atol=1e-4)
    np.testing.assert_allclose(polygon_iou(polygons, polygons).diagonal(), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("other", "iou"),
    [
        ((0, 0, 40, 10, np.pi), 1),
        ((0, 0, 40, 10, np.pi / 2), 1 / 7),
        ((20, 0, 60, 10, 0), 1 / 3),  # Two edges in line.
        ((40, 0, 80, 10, 0), 0),
        ((10, 2, 20, 6, 0), 0.1),
        ((5, 5, 5, 5, 0), 0),
    ],
)
def test_shared_edges_and_nested_boxes_are_exact(other, iou):
    pair = turned((0, 0, 40, 10, 0)), turned(other)
    assert [polygon_iou(*pair).item(), polygon_iou(*pair[::-1]).item()] == pytest.approx([iou] * 2, abs=1e-5)


def test_a_positive_angle_turns_clockwise_on_the_screen():
    corners = turned((0, 0, 40, 10, np.pi / 2))
    np.testing.assert_allclose(corners[0], [[25, -15], [25, 25], [15, 25], [15, -15]], atol=1e-9)
