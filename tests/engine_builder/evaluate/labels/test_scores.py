"""Labelled checks that can fail, and the label formats of each task."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

import quantrt
from engine_builder.evaluate.labels.masks import read_masks
from engine_builder.evaluate.labels.outlines import outline_masks
from engine_builder.evaluate.labels.voc import read_annotation
from engine_builder.pipeline.evaluate import EvalOptions, evaluate, summarize
from quantrt.demo.scenes import SHAPES
from quantrt.errors import InputError
from quantrt.vision.results import Detections
from quantrt.vision.tasks.average_precision import Objects, to_rle
from quantrt.vision.tasks.detection import InstanceSegmentationTask
from quantrt.vision.tasks.segmentation import SegmentationTask
from tests.classifiers import colour_classifier
from tests.engine_builder.ci.jobs import ci, detail, statuses
from tests.engine_builder.evaluate.labels.datasets import touch, write_dataset

COLOURS = ("red", "green", "blue")
VOC = """<annotation><size><width>240</width><height>180</height></size>{}</annotation>"""
VOC_OBJECT = """<object><name>{}</name><difficult>0</difficult>
<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"""


def run(bundle, data, **options):
    return evaluate(EvalOptions(bundle=Path(bundle), data=data, backend="onnxruntime", **options))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def coco_scores(detector_bundle, dataset):
    return run(detector_bundle, dataset).labels


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A classifier's source, spec and bundle, and class folders in which one image of 12 is misfiled."""
    root, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    onnx.save(colour_classifier(gain=8), root / "model.onnx")
    spec = f'preset = "yolo-cls"\nlabels = {list(COLOURS)}\n[decoder]\nactivation = "softmax"\n'
    (root / "spec.toml").write_text(spec)
    for index in range(24):
        pixels = rng.integers(0, 100, (32, 32, 3), np.uint8)
        pixels[..., index % 3] += 150
        folder = root / "data" / COLOURS[(index + (index in (0, 3))) % 3].title()
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    options = {"config": root / "spec.toml", "calib": root / "data", "effort": "fast", "engine": "none"}
    quantrt.build(root / "model.onnx", root / "b", **options)
    return root


def test_class_folders_give_top1_and_each_class(colours):
    result = run(colours / "b", colours / "data", min_score=91, max_drop=0)
    assert result.accuracy.verdict == "pass"
    assert [(score.name, score.bundle.value) for score in result.labels.scores] == [("top1", 91.67)]
    assert {each.label: each.bundle for each in result.labels.classes} == {
        "red": 100,
        "green": 80,
        "blue": 100,
    }
    assert "green 80.00 80.00 +0.00" in " ".join(summarize(result).split())


def test_each_limit_can_fail(colours, tmp_path):
    accuracy = run(colours / "b", colours / "data", min_score=92).accuracy
    assert (accuracy.verdict, accuracy.reason) == ("fail", "On 24 labelled images, top1 is 91.7, under 92.")
    onnx.save(colour_classifier([0, 0, -50], gain=8), tmp_path / "worse.onnx")
    options = {"config": colours / "spec.toml", "precision": "fp32", "engine": "none"}
    worse = quantrt.build(tmp_path / "worse.onnx", tmp_path / "b", **options)
    result = run(worse, colours / "data", source=colours / "model.onnx", max_drop=5)
    assert "top1_drop is 33.3, over 5" in result.accuracy.reason
    assert result.labels.classes[0].label == "blue"


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ({"min_score": 0.3}, "in percent"),
        ({"max_drop": float("nan")}, "points"),
        ({"max_drop": 1}, "no labels"),
    ],
)
def test_a_limit_that_could_not_fail_is_refused(limits, cause, colours, tmp_path):
    touch(tmp_path, "monday/a.png", "tuesday/b.png", "wednesday/c.png")
    with pytest.raises(InputError, match=cause):
        run(colours / "b", tmp_path, **limits)


def test_a_source_that_scores_nothing_fails(colours, tmp_path):
    for index, name in enumerate(COLOURS):
        shutil.copytree(colours / "data" / name.title(), tmp_path / COLOURS[(index + 1) % 3])
    accuracy = run(colours / "b", tmp_path).accuracy
    assert accuracy.verdict == "fail" and "no better than a guess" in accuracy.reason
    assert SegmentationTask().is_blind(0.48, {0: 0.96, 1: 0.0})
    assert not SegmentationTask().is_blind(0.6, {0: 0.96, 1: 0.24})


def test_ci_scores_a_bundle(colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [colours / "b", "--data", colours / "data", "--min-score"]
    assert statuses(ci(*flags, 90))["score"] == "pass"
    assert "top1 is 91.7, under 95" in detail(ci(*flags, 95, status=1), "score")
    assert "Give --data" in detail(ci(colours / "b", "--max-drop", 1, status=2), "build")


def test_a_copied_bundle_is_compared_with_its_float_graph(colours, tmp_path):
    bundle = shutil.copytree(colours / "b", tmp_path / "b")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["source"]["path"] = "/on/another/machine.onnx"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    result = run(bundle, colours / "data")
    assert (result.accuracy.verdict, result.source) == ("pass", str(bundle / "float.onnx"))
    assert "float.onnx stands in" in result.notes[0]
    with pytest.raises(InputError, match="with itself"):
        run(bundle, colours / "data", against_simulation=True)


def test_voc_xml_scores_as_coco_does(detector_bundle, dataset, coco_scores, tmp_path):
    shutil.copytree(dataset / "images", tmp_path / "JPEGImages")
    (tmp_path / "Annotations").mkdir()
    coco = json.loads((dataset / "instances.json").read_text())
    names = {each["id"]: each["name"] for each in coco["categories"]}
    for image in coco["images"]:
        own = [
            (names[a["category_id"]], *a["bbox"]) for a in coco["annotations"] if a["image_id"] == image["id"]
        ]
        objects = "".join(VOC_OBJECT.format(name, x, y, x + w, y + h) for name, x, y, w, h in own)
        (tmp_path / "Annotations" / image["file_name"]).with_suffix(".xml").write_text(VOC.format(objects))
    labels = run(detector_bundle, tmp_path).labels
    assert (labels.format, labels.scores) == ("VOC XML", coco_scores.scores)
    assert np.mean([each.bundle for each in labels.classes]) == pytest.approx(
        labels.scores[0].bundle.value, abs=0.01
    )


def test_damaged_xml_gives_boxes_or_an_input_error(tmp_path):
    text, rng, refused = VOC.format(VOC_OBJECT.format("cat", 1, 2, 30, 40)), random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(len(text))
        (tmp_path / "a.xml").write_text(text[:at] + rng.choice("<>/&9-. e") + text[at + rng.randrange(3) :])
        try:
            assert all(
                np.isfinite(each.box_xyxy).all() for each in read_annotation(tmp_path / "a.xml").objects
            )
        except InputError:
            refused += 1
    assert 100 < refused < 300


def test_only_the_val_split_is_scored(detector_bundle, dataset, coco_scores, tmp_path):
    for folder in ("images", "labels"):
        shutil.copytree(dataset / folder, tmp_path / "valid" / folder)
    touch(tmp_path, "train/images/a.jpg")
    (tmp_path / "shapes.yaml").write_text(
        f"path: /content/shapes\nval: ../valid/images\nnames: {list(SHAPES)}\n"
    )
    assert run(detector_bundle, tmp_path / "shapes.yaml").labels.scores == coco_scores.scores
    result = run(detector_bundle, tmp_path)
    assert result.labels.scores == coco_scores.scores and "10 images of val only" in result.notes[0]
    (tmp_path / "valid").rename(tmp_path / "test")
    for data, cause in ((tmp_path, "splits test and train"), (tmp_path / "shapes.yaml", "does not exist")):
        with pytest.raises(InputError, match=cause):
            run(detector_bundle, data)


def test_max_samples_does_not_miss_the_other_images(detector_bundle, dataset):
    assert not any("lacks" in note for note in run(detector_bundle, dataset, max_samples=2).notes)


@pytest.mark.parametrize(("other", "labels", "value"), [(0, 2, 1), (1, 2, 255), (0, 3, 255)])
def test_white_is_the_object_only_in_binary_masks(other, labels, value, tmp_path):
    images = touch(tmp_path, "images/a.jpg", "images/b.jpg")
    (tmp_path / "masks").mkdir()
    for name, fill in (("a", 255), ("b", other)):
        Image.new("L", (20, 10), fill).save(tmp_path / f"masks/{name}.png")
    truth = read_masks(None, images, ["x"] * labels, [])
    assert (truth.pictures[images[0]]((10, 20)) == value).all()


def test_mask_map_sees_a_wrong_mask_in_a_right_box():
    box, square, corner = np.array([[2.0, 2, 12, 12]]), np.zeros((20, 20)), np.zeros((20, 20))
    square[2:12, 2:12] = corner[2:6, 2:6] = 1
    wanted = outline_masks([[[2, 2, 12, 2, 12, 12, 2, 12]]], (20, 20), Path("a.json"))
    image = Objects(box, np.array([0]), np.array([False])), Detections(box, np.array([0.9]), np.array([0]))
    for mask, score in ((square, 1), (corner, 0)):
        scores = InstanceSegmentationTask().metric([(*image, wanted, [to_rle(mask)])])(np.ones((1, 1), int))
        assert (scores["mAP"], scores["mask_mAP"]) == (pytest.approx(1), pytest.approx(score))
    assert "mask_mAP" not in InstanceSegmentationTask().metric([(*image, None, [])])(np.ones((1, 1), int))


@pytest.mark.parametrize("seed", range(10))
def test_rle_is_read_and_checked(seed):
    rng = np.random.default_rng(seed)
    mask = np.repeat(rng.random((30, 8)) < rng.random(), 9, axis=1)
    rle = {"size": [30, 72], "counts": to_rle(mask)["counts"].decode()}
    assert coco_mask.area(outline_masks([rle], (30, 72), Path("a.json"))[0]) == mask.sum()
    assert outline_masks([rle], (30, 72), Path("a.json")) == [to_rle(mask)]
    for damaged in (rle | {"counts": rle["counts"] + "9"}, rle | {"size": [72, 30]}, [[1e9] * 6], ["x"]):
        with pytest.raises(InputError, match="neither polygons nor RLE"):
            outline_masks([damaged], (30, 72), Path("a.json"))
