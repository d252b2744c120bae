"""Labelled scores of keypoints and rotated boxes, from COCO JSON and YOLO text."""

import json

import numpy as np
import pytest
from PIL import Image

from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from quantrt.errors import InputError
from tests.quantrt.vision.test_families_end_to_end import bundle_giving
from tests.quantrt.vision.test_poses_and_rotated_boxes import BOX, POINTS, pose, turned

SIZE_WH = np.array([256, 192])  # The model's own, so that input pixels are image pixels.
CORNERS = np.array([[103, 81], [143, 111], [137, 119], [97, 89]])
MIRRORED = CORNERS * [-1, 1] + [240, 0]  # In the same upright box.


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder, rotated = tmp_path_factory.mktemp("bundles"), turned(np.arctan2(3, 4), box=(120, 100, 50, 10))
    return {
        "pose": bundle_giving(pose(), "yolov8-pose", folder / "pose"),
        "obb": bundle_giving(rotated, "yolov8-obb", folder / "obb"),
    }


def scores(bundle, folder, name, text):
    Image.new("RGB", tuple(SIZE_WH.tolist())).save(folder / "a.png")
    (folder / name).write_text(text)
    labelled = evaluate(EvalOptions(bundle=bundle, data=folder, backend="onnxruntime")).labels
    return {score.name: score.bundle.value for score in labelled.scores if "mAP" in score.name}


def coco(category, **annotation):
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.png"}],
            "categories": [{"id": 0, "name": "other"}, {"id": 1, "name": category}],
            "annotations": [{"image_id": 1, "category_id": 1, **annotation}],
        }
    )


def line(*values):
    return " ".join(map(str, np.hstack([np.ravel(each) for each in values])))


def pose_labels(form, points):
    if form == "coco":
        return "person_keypoints_val.json", coco(
            "person", bbox=[80, 70, 80, 60], keypoints=points.ravel().tolist()
        )
    fractions = points / [*SIZE_WH, 1]
    return "a.txt", line(0, BOX / np.tile(SIZE_WH, 2), fractions[:, :2] if form == "yolo xy" else fractions)


@pytest.mark.parametrize("form", ["coco", "yolo", "yolo xy"])
# Six pixels give an OKS of 0.574 with COCO's tolerances, which passes 2 of the 10 thresholds.
@pytest.mark.parametrize(("shift", "score"), [(0, 100), (6, 20), (40, 0)])
def test_keypoints_are_the_main_score(bundles, form, shift, score, tmp_path):
    points = POINTS * [1, 1, 0] + [shift, 0, 2]
    found = scores(bundles["pose"], tmp_path, *pose_labels(form, points))
    assert list(found.items()) == [("keypoint_mAP", score), ("mAP", 100)]


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_keypoints_that_are_not_labelled_do_not_count(bundles, form, tmp_path):
    points = (POINTS * [1, 1, 0] + [0, 0, 1]) * (np.arange(17) < 5)[:, None]
    assert scores(bundles["pose"], tmp_path, *pose_labels(form, points))["keypoint_mAP"] == 100
    assert scores(bundles["pose"], tmp_path, *pose_labels(form, 0 * points)) == {"mAP": 100}


@pytest.mark.parametrize("form", ["coco", "yolo"])
def test_labels_with_another_number_of_keypoints_are_refused(bundles, form, tmp_path):
    with pytest.raises(InputError, match="17 keypoints"):
        scores(bundles["pose"], tmp_path, *pose_labels(form, POINTS[:5]))


@pytest.mark.parametrize("form", ["coco", "yolo"])
@pytest.mark.parametrize(("corners", "score"), [(CORNERS, 100), (CORNERS[::-1], 100), (MIRRORED, 0)])
def test_rotated_boxes_are_the_main_score(bundles, form, corners, score, tmp_path):
    as_coco = coco("1", bbox=[97, 81, 46, 38], segmentation=[corners.ravel().tolist()])
    labels = ("a.json", as_coco) if form == "coco" else ("a.txt", line(1, corners / SIZE_WH))
    assert list(scores(bundles["obb"], tmp_path, *labels).items()) == [("rotated_mAP", score), ("mAP", 100)]


def test_upright_labels_score_only_the_upright_boxes(bundles, tmp_path):
    text = line(1, np.array([120, 100, 46, 38]) / np.tile(SIZE_WH, 2))
    assert scores(bundles["obb"], tmp_path, "a.txt", text) == {"mAP": 100}
