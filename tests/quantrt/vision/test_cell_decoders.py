"""Painted boxes through the anchor-free heads, written from their authors' formulas."""

import math

import numpy as np
import pytest

from quantrt.errors import InputError
from tests.quantrt.vision.test_box_decoders import CLASSES, INPUT_HW, RESIZES, as_the_model_sees_them
from tests.quantrt.vision.test_more_box_decoders import corners, preset


def in_bins(distances):
    """Logits whose softmax over 0..7 has each distance as its mean."""
    return np.log(np.maximum(1 - np.abs(np.arange(8) - distances[:, None]), 1e-12)).ravel()


def distance_heads(objects, strides, offset):
    """Return the scores and the binned distances of each stride. The objects are at strides 32 and 16."""
    grids = {s: (math.ceil(INPUT_HW[0] / s), math.ceil(INPUT_HW[1] / s)) for s in strides}
    scores = {s: np.zeros((*grid, CLASSES)) for s, grid in grids.items()}
    boxes = {s: np.zeros((*grid, 32)) for s, grid in grids.items()}
    for stride, (x, y, w, h, class_id, score) in zip((32, 16), objects, strict=True):
        column, row = round(x / stride - offset), round(y / stride - offset)
        point = np.array([column, row] * 2) + offset
        boxes[stride][row, column] = in_bins((corners(x, y, w, h) / stride - point) * [-1, -1, 1, 1])
        scores[stride][row, column, class_id] = score
    return [[each.reshape(1, -1, each.shape[2]) for each in head.values()] for head in (scores, boxes)]


def separate(scores, boxes):
    return [*scores, *boxes]


def interleaved(scores, boxes):
    return [each for pair in zip(boxes, scores, strict=True) for each in pair][::-1]


def joined(scores, boxes):
    return [np.dstack([np.hstack(scores), np.hstack(boxes)])]


@pytest.mark.parametrize(
    ("name", "strides", "offset", "arrange"),
    [
        ("nanodet", (8, 16, 32), 0.5, separate),
        ("nanodet", (8, 16, 32), 0.5, interleaved),
        ("nanodet", (8, 16, 32), 0.5, joined),
        ("nanodet-plus", (8, 16, 32, 64), 0, joined),
        ("picodet", (8, 16, 32, 64), 0.5, separate),
    ],
)
@pytest.mark.parametrize("resize", RESIZES)
def test_binned_distances_come_back_as_the_painted_boxes(name, strides, offset, arrange, resize):
    objects, framing = as_the_model_sees_them((270, 500), resize, "NCHW")
    outputs = arrange(*distance_heads(objects, strides, offset))

    found = preset(name).decode(outputs, framing)

    exact = framing.to_image(np.array([corners(*each[:4]) for each in objects]))
    np.testing.assert_allclose(found.boxes_xyxy, exact, atol=0.02)
    assert (found.scores.tolist(), found.class_ids.tolist()) == ([0.9, 0.6], [2, 0])
    assert preset(name).count_classes(outputs, INPUT_HW) == CLASSES
    assert len(preset(name).every_anchor(outputs, INPUT_HW)) == sum(192 * 256 // s**2 for s in strides)


@pytest.mark.parametrize(
    ("name", "arrange", "expected"),
    [
        ("nanodet", separate, r"\[batch, n, 32\] for each n of \[768, 192, 48\], or one output"),
        ("nanodet-plus", separate, r"one output of \[batch, 1020, classes \+ 32\]"),
        ("picodet", joined, r"for each n of \[768, 192, 48, 12\], but"),
    ],
)
def test_a_sibling_family_is_refused_with_the_expected_shapes(name, arrange, expected):
    objects, _ = as_the_model_sees_them((270, 500), "stretch", "NCHW")
    with pytest.raises(InputError, match=expected):
        preset(name).count_classes(arrange(*distance_heads(objects, (8, 16, 32, 64), 0.5)), INPUT_HW)
