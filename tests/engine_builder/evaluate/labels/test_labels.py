import json
import re

import numpy as np
import pytest
from PIL import Image

from engine_builder.evaluate.labels.classes import match_classes
from engine_builder.evaluate.labels.coco import read_coco
from engine_builder.evaluate.labels.masks import read_mask, read_masks
from engine_builder.evaluate.labels.yolo import read_rows, read_yolo
from quantrt.errors import InputError
from quantrt.vision.images import read_image
from tests.engine_builder.evaluate.labels.datasets import touch

LABELS = ["cat", "犬", "traffic light"]


def coco_of(boxes, classes, name="a.jpg", size_wh=(20, 10)):
    return {
        "images": [{"id": 1, "file_name": name, "width": size_wh[0], "height": size_wh[1]}],
        "categories": [{"id": 9 - index, "name": label} for index, label in enumerate(LABELS)],
        "annotations": [
            {"image_id": "1", "category_id": 9 - own, "bbox": box}
            for box, own in zip(boxes, classes, strict=True)
        ],
    }


def save_as_people_do(path, lines, rng):
    lines = [rng.choice(["", " ", "\n", "\t"]) + line + rng.choice(["", "  ", "\n \n"]) for line in lines]
    text = "\n".join(lines).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    path.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))


@pytest.mark.parametrize("seed", range(40))
def test_boxes_survive_any_way_of_saving_them(seed, tmp_path):
    rng, (image_path,) = np.random.default_rng(seed), touch(tmp_path, "ü 画.jpg")
    corners, sizes = rng.uniform(0, 0.5, (2, rng.integers(0, 6), 2))
    classes = rng.integers(0, 3, len(sizes)).tolist()
    gap, style = rng.choice([" ", "\t", "  ", "\u00a0", "\u3000"]), rng.choice([".8f", ".8e", "+.8f"])
    lines = [
        gap.join([str(2 - own), *(format(value, style) for value in row)])
        for own, row in zip(classes, np.hstack([corners + sizes / 2, sizes]), strict=True)
    ]
    save_as_people_do(image_path.with_suffix(".txt"), lines, rng)
    save_as_people_do(tmp_path / "classes.txt", LABELS[::-1], rng)
    coco = coco_of(
        (np.hstack([corners, sizes]) * [20, 10, 20, 10]).tolist(), classes, f"C:\\x\\{image_path.name}"
    )
    save_as_people_do(tmp_path / "x.json", json.dumps(coco, indent=1, ensure_ascii=False).split("\n"), rng)

    for truth in (
        read_yolo(None, [image_path], LABELS, []),
        read_coco(tmp_path / "x.json", [image_path], LABELS, []),
    ):
        objects = truth.pictures[image_path]((10, 20))
        assert objects.class_ids.tolist() == classes
        wanted = np.hstack([corners, corners + sizes]) * [20, 10, 20, 10]
        np.testing.assert_allclose(objects.boxes_xyxy, wanted, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_damaged_labels_are_read_or_refused_by_name(seed, tmp_path):
    rng, (image_path,), path = np.random.default_rng(seed), touch(tmp_path, "a.jpg"), tmp_path / "a.txt"
    for text, read in (
        (json.dumps(coco_of([[1, 2, 3, 4]], [0])), lambda: read_coco(path, [image_path], LABELS, [])),
        ("1 0.5 0.5 0.2 0.2\n0 .1 .1 .2 .1 .2 .3", lambda: read_yolo(None, [image_path], LABELS, [])),
    ):
        for _ in range(100):
            data = bytearray(text.encode())
            data[rng.integers(len(data))] = rng.choice(list(b'09-e,"[ \n\0\xff'))
            path.write_bytes(data)
            try:
                assert np.isfinite(read().pictures[image_path]((10, 20)).boxes_xyxy).all()
            except InputError as error:
                assert "a.txt" in str(error)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 0.5 0.5 0.1 0.1", "is not space-separated numbers"),
        ("0 0.5 0.5 0.1 0.1 0.9", "has 6 numbers"),
        ("3 0.5 0.5 0.1 0.1", "has class 3"),
        ("0 120 80 30 30", "outside 0 to 1"),
        ("0 nan 0.5 0.1 0.1", "outside 0 to 1"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    (tmp_path / "a.txt").write_text(f"0 0.5 0.5 0.1 0.1\n\n{line}\n")
    with pytest.raises(InputError, match=f"Line 3 of .*a.txt.*{cause}"):
        read_rows(tmp_path / "a.txt", 3)


def test_an_outline_counts_as_its_box_and_yaml_names_the_classes(tmp_path):
    image_path, file = touch(tmp_path, "images/val/a.jpg", "labels/val/a.txt")
    file.write_text("0 0.1 0.2 0.5 0.1 0.3 0.6")
    (tmp_path / "data.yaml").write_text("names:\n  0: Traffic_Light\n")
    objects = read_yolo(None, [image_path], LABELS, []).pictures[image_path]((10, 20))
    assert (objects.boxes_xyxy.tolist(), objects.class_ids.tolist()) == ([[2, 1, 10, 6]], [2])


@pytest.mark.parametrize(
    ("names", "labels", "matched", "note"),
    [
        ({1: "Sofa", 2: "cat"}, ["cat", "couch"], {1: 1, 2: 0}, "^$"),
        ({4: "Hund", 2: "Katze"}, ["cat", "(unused)", "dog"], {2: 0, 4: 2}, "Katze = cat, Hund = dog"),
        ({1: "cat", 2: "dog"}, [], {1: 0, 2: 1}, "by their order"),
        ({1: "fox", 2: "cat"}, ["cat", "dog"], {2: 0}, "Not scored.*fox"),
    ],
)
def test_classes_match_by_name_and_anything_else_is_said(names, labels, matched, note, tmp_path):
    notes = []
    assert match_classes(names, labels, tmp_path, notes) == matched
    assert re.search(note, "".join(notes))


def test_foreign_classes_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"No class .*fox.*cat, dog"):
        match_classes({1: "fox"}, ["cat", "dog"], tmp_path, [])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("as_stored", [True, False])
def test_labels_follow_an_exif_rotation_when_their_size_shows_it(orientation, as_stored, tmp_path):
    image_path, stored, exif = tmp_path / "a.png", np.zeros((10, 20), np.uint8), Image.Exif()
    stored[1:4, 2:9], exif[0x0112] = 1, orientation
    Image.fromarray(stored).save(image_path, exif=exif)
    shown = read_image(image_path)[..., 0]
    labelled = Image.fromarray(stored if as_stored else shown)
    labelled.save(tmp_path / "a_mask.png")
    x1, y1, x2, y2 = labelled.getbbox()
    (tmp_path / "x.json").write_text(
        json.dumps(coco_of([[x1, y1, x2 - x1, y2 - y1]], [0], "a.png", labelled.size))
    )

    objects = read_coco(tmp_path / "x.json", [image_path], LABELS, []).pictures[image_path](shown.shape)
    assert objects.boxes_xyxy.tolist() == [list(Image.fromarray(shown).getbbox())]
    np.testing.assert_array_equal(
        read_masks(None, [image_path], LABELS, []).pictures[image_path](shown.shape), shown
    )


def test_labels_for_another_size_are_refused(tmp_path):
    (image_path,) = touch(tmp_path, "a.jpg")
    (tmp_path / "x.json").write_text(json.dumps(coco_of([], [], size_wh=(10, 20))))
    with pytest.raises(InputError, match=r"is 20x10, but its labels .* are for 10x20"):
        read_coco(tmp_path / "x.json", [image_path], LABELS, []).pictures[image_path]((10, 20))


@pytest.mark.parametrize("mode", ["P", "L", "LA", "RGB", "RGBA", "I;16"])
def test_masks_give_their_numbers_in_every_mode(mode, tmp_path):
    values = np.random.default_rng(0).choice([0, 1, 2, 255], (5, 7)).astype(np.uint8)
    image = Image.fromarray(values).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(1).bytes(768))
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png", 3), values)


@pytest.mark.parametrize(
    ("mode", "fill", "cause"), [("RGB", (1, 0, 0), "in colour"), ("L", 3, "the value 3")]
)
def test_masks_that_are_not_class_numbers_are_refused(mode, fill, cause, tmp_path):
    Image.new(mode, (4, 4), fill).save(tmp_path / "a.png")
    with pytest.raises(InputError, match=cause):
        read_mask(tmp_path / "a.png", 3)
