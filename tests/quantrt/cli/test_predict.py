"""`quantrt predict` and `quantrt.load`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quantrt import InputError, load
from quantrt.runtime.tensorrt.machine import find_hardware
from tests.commands import quantrt
from tests.service.images import JPEG, SCENE, assert_finds_the_shapes, scene_with

CPU = ("--backend", "onnxruntime")


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "scene.jpg").write_bytes(JPEG)
    return tmp_path / "scene.jpg"


def test_the_listing_is_readable_and_writes_nothing(detector_bundle, picture, tmp_path):
    done = quantrt("predict", detector_bundle, picture.name, "--max-detections", 2, *CPU, cwd=tmp_path)
    heading, *rows, timing = done.stdout.splitlines()
    assert heading == "scene.jpg: 480x360, 2 detections"
    assert len(rows) == 2 and all(row.split()[0] in ("circle", "square", "triangle") for row in rows)
    assert "onnxruntime" in timing and "inference" in timing
    assert list(tmp_path.iterdir()) == [picture]


def test_unreadable_pictures_among_good_ones_are_skipped_by_name(detector_bundle, picture, tmp_path):
    (tmp_path / "cut.jpg").write_bytes(JPEG[:999])
    (tmp_path / "notes.txt").write_text("A folder's other files are not images to begin with.")
    done = quantrt("predict", detector_bundle, tmp_path, tmp_path / "missing.png", "--json", *CPU)
    report = json.loads(done.stdout)
    (result,) = report["results"]
    assert_finds_the_shapes(result)
    assert (result["file"], result["drawing"]) == (str(picture), None)
    assert [Path(each["file"]).name for each in report["skipped"]] == ["cut.jpg", "missing.png"]
    assert "cut.jpg" in done.stderr and "missing.png" in done.stderr


def test_no_readable_picture_is_an_error(detector_bundle, tmp_path):
    done = quantrt("predict", detector_bundle, tmp_path / "missing.png", "--json", *CPU, status=2)
    assert "No image could be read" in done.stderr and done.stdout == ""


def test_a_bad_threshold_stops_the_run_and_is_not_blamed_on_a_picture(detector_bundle, picture):
    done = quantrt("predict", detector_bundle, picture, "--score-threshold", "nan", *CPU, status=2)
    assert "'score_threshold' is wrong" in done.stderr and "Skipped" not in done.stderr


def test_drawings_overwrite_neither_inputs_nor_each_other(segmenter_bundle, tmp_path):
    (tmp_path / "more").mkdir()
    inputs = [
        tmp_path / name for name in ("a.jpg", "a.png", "more/A.jpg", "a.result.jpg", "b" * 250 + ".png")
    ]
    for index, path in enumerate(inputs):
        Image.fromarray(scene_with(1, size_hw=(200, 300 + index)).rgb).save(path)
    before = [path.read_bytes() for path in inputs]

    done = quantrt("predict", segmenter_bundle, *inputs, "--out", ".", "--json", *CPU, cwd=tmp_path)

    drawings = [tmp_path / result["drawing"] for result in json.loads(done.stdout)["results"]]
    assert [np.asarray(Image.open(path)).shape[1] for path in drawings] == [300, 301, 302, 303, 304]
    assert len({path.name.lower() for path in drawings}) == 5
    assert [path.read_bytes() for path in inputs] == before


def test_the_python_api_takes_paths_bytes_images_and_arrays(detector_bundle, picture):
    with load(str(detector_bundle), backend="onnxruntime") as model:
        for source in (picture, str(picture), JPEG, Image.fromarray(SCENE.rgb), SCENE.rgb):
            prediction = model.predict(source)
            assert_finds_the_shapes(json.loads(json.dumps(prediction.to_dict())))
        assert prediction.result.boxes_xyxy.shape == (3, 4)
        assert list(prediction.timing_ms) == ["decode", "preprocess", "inference", "postprocess"]
        assert (prediction.draw() != SCENE.rgb).any()
        assert len(model.predict(JPEG, score_threshold=np.float32(1)).result) == 0
    with pytest.raises(InputError, match="closed"):
        model.predict(JPEG)


def test_a_segmenter_gives_a_label_map_and_takes_no_thresholds(segmenter_bundle):
    with load(segmenter_bundle, backend="onnxruntime") as model:
        assert (model.predict(JPEG).result.label_map == SCENE.label_map)[SCENE.label_map > 0].mean() > 0.85
        with pytest.raises(InputError, match="a segmentation model has no such setting"):
            model.predict(JPEG, score_threshold=0.5)


def test_a_bundles_path_need_not_be_text_in_this_locale(detector_bundle, picture, tmp_path):
    bundle = shutil.copytree(detector_bundle, tmp_path / "modèle")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "3 detections" in quantrt("predict", bundle, picture, *CPU, env=ascii_only).stdout


def test_the_backend_of_a_gpu_image_holds_for_every_command(detector_bundle, picture):
    if find_hardware():
        pytest.skip("this machine has a GPU")
    done = quantrt("predict", detector_bundle, picture, env={"QUANTRT_BACKEND": "tensorrt"}, status=3)
    assert "needs an NVIDIA GPU" in done.stderr


def test_classes_are_chosen_by_label_or_id(detector_bundle, picture):
    with load(detector_bundle, backend="onnxruntime") as model:
        assert set(model.predict(picture, classes=["square", 2]).result.class_ids) == {1, 2}
        assert set(model.predict(picture, classes=[2]).result.class_ids) == {2}
        with pytest.raises(InputError, match="no class 'oval'"):
            model.predict(picture, classes="oval")
    listed = quantrt("predict", detector_bundle, picture, "--classes", "square", *CPU).stdout
    assert "square" in listed and "triangle" not in listed


def test_a_bundle_in_a_servers_repository_keeps_its_name_and_its_files(detector_bundle, picture, tmp_path):
    bundle = shutil.copytree(detector_bundle, tmp_path / "shapes" / "3")
    assert (
        json.loads(quantrt("predict", bundle, picture, "--json", *CPU).stdout)["results"][0]["model"]
        == "shapes"
    )
    assert f"as in '{bundle}'" in quantrt("predict", bundle.parent, picture, status=2).stderr
    assert "inside the bundle" in quantrt("predict", bundle, picture, "--out", bundle / "a", status=2).stderr
