import json
from pathlib import Path

import pytest

from engine_builder.evaluate.labels.data import image_paths, open_data
from engine_builder.evaluate.labels.scoring import find_ground_truth
from quantrt.errors import InputError
from quantrt.spec import Spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from tests.engine_builder.evaluate.labels.datasets import touch

INPUT = TensorSpec(name="x", dtype="float32", shape=(1, 3, 8, 8))


def discover(data, decoder="yolox", labels=None):
    pipeline = Pipeline(Spec(labels=["cat"], decoder={"type": decoder}), INPUT, [])
    images = image_paths(open_data(data, [INPUT], pipeline, labels, None, []))
    return images, find_ground_truth(pipeline, data, images, labels, [])


def write_coco(path, *names):
    images = [{"id": index, "file_name": name} for index, name in enumerate(names)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        json.dumps({"images": images, "annotations": [], "categories": [{"id": 1, "name": "cat"}]})
    )


@pytest.mark.parametrize(
    ("data", "image_path", "label", "given"),
    [
        (".", "images/a.jpg", "labels/a.txt", None),
        ("images/val", "images/val/a.jpg", "labels/val/a.txt", None),
        (".", "a.b.jpg", "a.b.txt", None),
        ("photos", "photos/a.jpg", "labels/a.txt", None),
        ("photos", "photos/day/a.jpg", "elsewhere/day/a.txt", "elsewhere"),
        (".", "images/a.jpg", "instances.json", None),
        ("images", "images/a.jpg", "instances.json", None),
        ("val2017", "val2017/a.jpg", "annotations/instances_val2017.json", None),
        ("images/val", "images/val/a.jpg", "annotations/val.json", None),
        (".", "images/a.png", "masks/a.png", None),
        (".", "JPEGImages/a.jpg", "SegmentationClass/a.png", None),
        (".", "a.jpg", "a.png", None),
        (".", "a.png", "a_mask.png", None),
        (".", "a.jpg", "truth/a.png", "truth"),
    ],
)
def test_labels_are_found_and_masks_are_not_images(data, image_path, label, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(tmp_path, image_path, f"{data}/out/a.result.jpg")
    touch(tmp_path, label, mode="P")
    if label.endswith(".json"):
        write_coco(tmp_path / label, "a.jpg")
    images, truth = discover(Path(data), "semantic" if ".png" in label else "yolox", given and Path(given))
    assert images == list(truth.pictures) == [Path(image_path)]
    assert truth.path.resolve() in (tmp_path / label, (tmp_path / label).parent)


def test_equal_names_need_their_folders(tmp_path):
    images = touch(tmp_path, "day/a.jpg", "night/a.jpg")
    write_coco(tmp_path / "x.json", "day/a.jpg", "night/a.jpg")
    assert list(discover(tmp_path)[1].pictures) == images
    write_coco(tmp_path / "x.json", "a.jpg")
    with pytest.raises(InputError, match="more than one image"):
        discover(tmp_path)
    with pytest.raises(InputError, match="would take their labels from"):
        discover(tmp_path, labels=touch(tmp_path, "flat/a.txt")[0].parent)


def test_two_label_files_need_a_choice_and_a_wrong_choice_is_refused(tmp_path):
    touch(tmp_path, "images/a.jpg")
    for name, image_path in (("x", "a.jpg"), ("y", "a.jpg"), ("z", "b.jpg")):
        write_coco(tmp_path / f"{name}.json", image_path)
    with pytest.raises(InputError, match="Choose with --labels"):
        discover(tmp_path)
    with pytest.raises(InputError, match="lists none of the images"):
        discover(tmp_path, labels=tmp_path / "z.json")
    with pytest.raises(InputError, match="has no mask PNGs"):
        discover(tmp_path, "semantic", tmp_path)
