"""Painted boxes through the families that came after YOLOv8's, DETR's, and those that are already final."""

import math

import numpy as np
import pytest

from quantrt.errors import InputError
from quantrt.spec.file import read_spec
from quantrt.vision.tasks import decoder_class
from tests.quantrt.vision.test_box_decoders import (
    CLASSES,
    INPUT_HW,
    OBJECTS,
    RESIZES,
    as_the_model_sees_them,
    logit,
)

WH = np.tile(INPUT_HW[::-1], 2)
GRID = {"cells_hw": [3, 4], "first_xy": [32, 32], "step_xy": [64, 64], "sizes_wh": [[40, 60], [90, 50]]}


def preset(name, **keys):
    decoder = read_spec(preset=name).spec.decoder
    return type(decoder)(**{**decoder.model_dump(), **keys})


def corners(x, y, w, h):
    return np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2])


def grids(name, strides, spreads, squared=False):
    """Written from the published formulas; only the anchors come from the preset."""

    def write(objects, layout):
        maps = [np.full((INPUT_HW[0] // s, INPUT_HW[1] // s, 3, 5 + CLASSES), -20.0) for s in strides]
        for level, (x, y, w, h, class_id, score) in zip((-1, -2), objects, strict=True):
            cell_xy, within = np.divmod(np.array([x, y]) / strides[level] + 1e-4, 1)
            growth = np.divide((w, h), preset(name).anchors[level][1])
            k, cell = spreads[level], maps[level][int(cell_xy[1]), int(cell_xy[0]), 1]
            cell[:2] = [logit((each + (k - 1) / 2) / k) for each in within]
            cell[2:4] = [logit(math.sqrt(each) / 2) if squared else math.log(each) for each in growth]
            cell[4], cell[5 + class_id] = logit(0.95), logit(score / 0.95)
        if squared:
            return [(each.transpose(2, 0, 1, 3) if layout == "NCHW" else each)[None] for each in maps]
        maps = [each.reshape(1, *each.shape[:2], -1) for each in maps]
        return [each.transpose(0, 3, 1, 2) if layout == "NCHW" else each for each in maps]

    return preset(name), write


def table(objects, row, width, rows=40):
    result = np.zeros((1, rows, width))
    for place, (*box, class_id, score) in zip((7, 3), objects, strict=True):
        result[0, place] = row(np.array(box), class_id, score)
    return result


def scores(class_id, score):
    return score * np.eye(CLASSES)[class_id]


def yolov5(objects, layout):
    return [table(objects, lambda box, i, score: [*box, 0.95, *scores(i, score / 0.95)], 5 + CLASSES)]


def boxes_and_scores(objects, layout):
    both = table(objects, lambda box, i, score: [*corners(*box) / WH, *scores(i, score)], 4 + CLASSES)
    return [both[:, :, None, :4], both[..., 4:]]


def final_rows(objects, layout):
    return [table(objects, lambda box, i, score: [*corners(*box), score, i], 6)]


def yolov7_rows(objects, layout):
    rows = table(objects, lambda box, i, score: [0, *corners(*box), i, score], 7)[0]
    return [np.vstack([rows, [1, 5, 5, 50, 50, 1, 0.99]])]  # The last is another image's.


def centre_rows(objects, layout):
    return [table(objects, lambda box, i, score: [*box / WH, score, i], 6)]


def queries(objects, last_means_nothing):
    both = table(objects, lambda box, i, score: [*box / WH, *scores(i, score)], 4 + CLASSES)
    chances = both[..., 4:] + 1e-9
    rest = 1 - chances.sum(axis=2, keepdims=True)
    logits = np.log(np.dstack([chances, rest])) + 2 if last_means_nothing else np.log(chances / (1 - chances))
    return [logits, both[..., :4]]


def tensorflow_final(objects, layout):
    rows = table(objects, lambda box, i, score: [*(corners(*box) / WH)[[1, 0, 3, 2]], i + 1, score], 6)
    rows[0, 30] = 0.1, 0.1, 0.5, 0.5, 1, 0.99  # Past the count.
    return [rows[..., :4], rows[..., 4], rows[..., 5], np.array([8.0])]


def torchvision_final(objects, layout):
    (rows,) = final_rows(objects, layout)[0]
    return [rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4]]


def retinanet(objects, layout):
    offsets, logits = np.zeros((1, 24, 4)), np.full((1, 24, CLASSES), -20.0)
    # Anchor 13 is the second size of the cell in row 1 and column 2; anchor 2 is the first of cell 1.
    for row, anchor, (x, y, w, h, class_id, score) in zip(
        (13, 2), ((160, 96, 90, 50), (96, 32, 40, 60)), objects, strict=True
    ):
        offsets[0, row] = (
            *np.subtract((x, y), anchor[:2]) / anchor[2:],
            *np.log(np.divide((w, h), anchor[2:])),
        )
        logits[0, row, class_id] = logit(score)
    return [offsets, logits]


TF_NAMES = ["detection_boxes:0", "detection_classes:0", "detection_scores:0", "num_detections:0"]
FAMILIES = {
    "yolov3-tiny": grids("yolov3-tiny", (16, 32), (1, 1)),
    "yolov4": grids("yolov4", (8, 16, 32), (1.2, 1.1, 1.05)),
    "yolov4-tiny": grids("yolov4-tiny", (16, 32), (1.05, 1.05)),
    "yolov5-raw": grids("yolov5-raw", (8, 16, 32), (2, 2, 2), squared=True),
    "yolov7-raw": grids("yolov7-raw", (8, 16, 32), (2, 2, 2), squared=True),
    "yolov5": (preset("yolov5"), yolov5),
    "yolov7": (preset("yolov7"), yolov5),
    "boxes": (preset("boxes"), boxes_and_scores),
    "yolo-end2end": (preset("yolo-end2end"), final_rows),
    "yolov7-nms": (preset("yolo-end2end"), yolov7_rows),
    "rt-detr-ultralytics": (preset("rt-detr-ultralytics"), centre_rows),
    "detr": (preset("detr"), lambda objects, _: queries(objects, True)),
    "rt-detr": (preset("rt-detr"), lambda objects, _: queries(objects, False)),
    "ssd-tf-final": (preset("ssd-tf-final").with_output_names(TF_NAMES), tensorflow_final),
    "final": (decoder_class("final")().with_output_names(["boxes", "labels", "scores"]), torchvision_final),
    "retinanet": (decoder_class("retinanet")(anchors=[GRID]), retinanet),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize(("image_hw", "layout"), [((270, 500), "NCHW"), ((430, 300), "NHWC")])
def test_painted_boxes_come_back_where_they_were_painted(family, resize, image_hw, layout):
    decoder, write = FAMILIES[family]
    objects, framing = as_the_model_sees_them(image_hw, resize, layout)
    outputs = write(objects, layout)

    found = decoder.decode(outputs, framing)

    assert decoder.count_classes(outputs, INPUT_HW) == (
        None if decoder.type in ("rows", "final") else CLASSES
    )
    exact = framing.to_image(np.array([corners(*each[:4]) for each in objects]))
    np.testing.assert_allclose(found.boxes_xyxy, exact, atol=0.02)
    np.testing.assert_allclose(exact, [box for box, _, _ in OBJECTS], atol=max(np.divide(image_hw, INPUT_HW)))
    np.testing.assert_allclose(found.scores, [0.9, 0.6], atol=1e-4)
    assert found.class_ids.tolist() == [2, 0]
    assert len(decoder.model_copy(update={"score_threshold": 0.61}).decode(outputs, framing)) == 1


def test_yolov7_scores_a_lone_class_by_its_objectness():
    output = np.zeros((1, 20, 6))
    output[0, 0] = 50, 50, 20, 20, 0.9, 0.5
    found = [preset(name).candidates([output], INPUT_HW).scores.item() for name in ("yolov5", "yolov7")]
    assert found == [0.45, 0.9]


@pytest.mark.parametrize("family", ["detr", "rt-detr", "yolo-end2end"])
def test_final_boxes_are_not_suppressed_again(family):
    decoder, write = FAMILIES[family]
    objects, framing = as_the_model_sees_them((270, 500), "stretch", "NCHW")
    assert len(decoder.decode(write([objects[0], objects[0]], "NCHW"), framing)) == 2


def test_final_outputs_whose_names_say_nothing_are_asked_about():
    objects, _ = as_the_model_sees_them((270, 500), "stretch", "NCHW")
    decoder = preset("ssd-tf-final").with_output_names([f"PostProcess:{index}" for index in range(4)])
    with pytest.raises(InputError, match=r'\[1, 40, 4\], \[1, 40\].*outputs = \["boxes"'):
        decoder.count_classes(tensorflow_final(objects, "NCHW"), INPUT_HW)
