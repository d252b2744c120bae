from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from quantrt.vision.images import ImageError
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Detections, Instances, Poses, RotatedBoxes, Segmentation
from quantrt.vision.tiles import Tiling

SIZE_HW, HALVES = (100, 200), [(0, 0, 110, 100), (90, 0, 200, 100)]


def seen_in(window, boxes, class_ids=None):
    """What a perfect detector finds in a window: the visible part of each box."""
    left, top, right, bottom = window
    cut = np.array(boxes, np.float32).reshape(-1, 4).clip([left, top] * 2, [right, bottom] * 2)
    class_ids = np.zeros(len(cut), int) if class_ids is None else class_ids
    found = Detections(cut - np.float32([left, top] * 2), np.linspace(0.9, 0.5, len(cut)), class_ids)
    return found[(cut[:, 2:] > cut[:, :2]).all(axis=1)]


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_region_and_a_label_map_comes_back_whole(seed):
    rng = np.random.default_rng(seed)
    size_hw, tile = tuple(rng.integers(20, 300, 2).tolist()), int(rng.integers(40, 200))
    tiling = Tiling(tile=tile, tile_overlap=rng.uniform(0, 0.5), roi=(3, 5, 250, 999))
    windows, labels = tiling.windows(size_hw, with_whole=False), rng.integers(1, 300, size_hw, np.uint16)
    assert np.diff(sorted({each[0] for each in windows})).max(initial=0) <= tile * (1 - tiling.tile_overlap)
    parts = [Segmentation(labels[top:bottom, left:right]) for left, top, right, bottom in windows]
    wanted = np.zeros_like(labels)
    wanted[5:, 3:250] = labels[5:, 3:250]
    np.testing.assert_array_equal(Segmentation.merged(parts, windows, size_hw, None).label_map, wanted)


@pytest.mark.parametrize("with_whole", [True, False])
@pytest.mark.parametrize("overlap", [0, 0.2, 0.5])
def test_each_object_comes_back_once_and_whole_wherever_the_seams_fall(overlap, with_whole):
    rng = np.random.default_rng(0)
    for _ in range(8):
        # One object in each cell of a grid, some larger than a tile, and a large one of another class.
        cells = 130 * np.stack(np.meshgrid(range(4), range(3)), -1).reshape(-1, 2)
        boxes = np.hstack([cells + rng.integers(5, 55, (12, 2)), cells + rng.integers(75, 125, (12, 2))])
        boxes, class_ids = np.vstack([boxes, [30, 40, 480, 350]]), np.array([0] * 12 + [1])
        windows = Tiling(tile=110, tile_overlap=overlap).windows((390, 520), with_whole=with_whole)
        parts = [seen_in(window, boxes, class_ids) for window in windows]
        found = Detections.merged(parts, windows, (390, 520), 100)
        assert sorted(found.boxes_xyxy.tolist()) == sorted(boxes.tolist())
        assert (np.diff(found.scores) <= 0).all()


def test_neighbours_stay_apart_fragments_go_and_the_limit_holds():
    crowd = [[80, 10, 120, 90], [86, 10, 126, 90]]
    parts = [seen_in(window, crowd) for window in HALVES]
    assert Detections.merged(parts, HALVES, SIZE_HW, None).boxes_xyxy.tolist() == crowd
    assert len(Detections.merged(parts, HALVES, SIZE_HW, 1)) == 1
    arm = [seen_in(HALVES[0], [[96, 40, 110, 50]]), seen_in(HALVES[1], [[95, 10, 150, 90]])]
    assert Detections.merged(arm, HALVES, SIZE_HW, None).boxes_xyxy.tolist() == [[95, 10, 150, 90]]
    assert len(Detections.merged([seen_in(window, []) for window in HALVES], HALVES, SIZE_HW, None)) == 0


def test_masks_keypoints_and_corners_are_joined_across_a_seam():
    pieces = [seen_in(window, [[20, 30, 180, 70]]) for window in HALVES]
    columns = [(each.boxes_xyxy, each.scores, each.class_ids) for each in pieces]

    logits = np.where(np.arange(50) < 25, 1, -1).astype(np.float32)[None, :, None].repeat(55, axis=2)
    framing = Framing((100, 110), (50, 55), (50, 55), (0.5, 0.5), (0, 0))
    masks = Instances.merged([Instances(*each, logits, framing) for each in columns], HALVES, SIZE_HW, None)
    wanted = np.zeros(SIZE_HW, bool)
    wanted[30:50, 20:180] = True
    np.testing.assert_array_equal(masks[:1].mask(0), wanted)
    assert masks.to_dict([])["detections"][0]["rle"]["size"] == [100, 200]

    points = np.float32([[[[25, 40, 0.9], [110, 0, 0.1]]], [[[0, 0, 0.2], [80, 60, 0.8]]]])
    poses = [Poses(*each, own) for each, own in zip(columns, points, strict=True)]
    assert Poses.merged(poses, HALVES, SIZE_HW, None).keypoints[0, :, :2].tolist() == [[25, 40], [170, 60]]

    turned = [RotatedBoxes(*each, each[0][:, [[0, 1], [2, 1], [2, 3], [0, 3]]]) for each in columns]
    corners = RotatedBoxes.merged(turned, HALVES, SIZE_HW, None).corners[0].round()
    corners = np.roll(corners, -corners.sum(axis=1).argmin(), axis=0)
    assert corners.tolist() == [[20, 30], [180, 30], [180, 70], [20, 70]]
    assert replace(poses[0], track_ids=np.array([7]))[:1].to_dict([])["detections"][0]["track_id"] == 7


@pytest.mark.parametrize(
    "wrong",
    [
        *(
            {"roi": roi}
            for roi in ("1,2,3", "0,0,1,1", "9,0,3,50", "-1,0,50,50", "0,0,inf,9", "nan,0,9,9", 5)
        ),
        *({"tile": 8}, {"tile": -1}, {"tile_overlap": 64}),
    ],
)
def test_wrong_settings_are_refused(wrong):
    with pytest.raises(ValidationError, match=next(iter(wrong))):
        Tiling(**wrong)


def test_too_many_tiles_and_a_region_outside_the_image_say_why():
    with pytest.raises(ImageError, match="the limit is 256"):
        Tiling(tile=32).windows((2160, 3840), with_whole=True)
    with pytest.raises(ImageError, match="outside the 200x100 image"):
        Tiling(roi="200,0,300,50").windows(SIZE_HW, with_whole=True)
