"""Scenes that calibration has not seen, and what a right answer for one is."""

import io

import numpy as np

from quantrt.demo.scenes import SHAPES, make_scene
from quantrt.vision.draw import to_jpeg


def scene_with(shapes, seed=1000, size_hw=(360, 480)):
    rng = np.random.default_rng(seed)
    while len((scene := make_scene(rng, size_hw)).class_ids) != shapes:
        pass
    return scene


SCENE = scene_with(3)
JPEG = to_jpeg(SCENE.rgb)


def assert_finds_the_shapes(reply, scene=SCENE):
    assert (reply["image"]["height"], reply["image"]["width"]) == scene.label_map.shape
    assert len(reply["detections"]) == len(scene.class_ids)
    for box, class_id in zip(scene.boxes_xyxy, scene.class_ids, strict=True):
        nearest = min(reply["detections"], key=lambda found: np.abs(found["box"] - box).max())
        assert (nearest["class_id"], nearest["label"]) == (class_id, SHAPES[class_id])
        np.testing.assert_allclose(nearest["box"], box, atol=12)


def saved(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
