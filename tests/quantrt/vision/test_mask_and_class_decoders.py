"""Painted masks through a non-square image and back, and classes."""

import cv2
import numpy as np
import pytest

from quantrt.spec.file import read_spec
from quantrt.vision.preprocess import Preprocess, frame, preprocess
from quantrt.vision.tasks import decoder_class
from tests.quantrt.vision.masks import decode_rle

INPUT_HW = (192, 256)
FRAMINGS = [
    (hw, resize)
    for hw in ((270, 500), (430, 300))
    for resize in ("stretch", "letterbox", "letterbox_top_left")
]


def painted(image_hw, resize):
    """Two discs in the image, and logits for each at a quarter of the input's size."""
    rgb = np.zeros((*image_hw, 3), np.uint8)
    cv2.circle(rgb, (90, 100), 70, (255, 0, 0), -1)
    cv2.circle(rgb, (230, 190), 60, (0, 255, 0), -1)
    settings = Preprocess(height=INPUT_HW[0], width=INPUT_HW[1], layout="NCHW", resize=resize, pad_value=0)
    tensor, framing = preprocess(rgb, settings, "float32")
    logits = [cv2.resize(plane, (64, 48), interpolation=cv2.INTER_AREA) / 16 - 8 for plane in tensor[0, :2]]
    return rgb.transpose(2, 0, 1)[:2] > 0, tensor[0, :2] > 127, np.array(logits), framing


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


def mask_outputs(name, seen, logits):
    """Each mask is a sum of two prototypes. The first row is a weaker twin, which suppression drops."""
    prototypes = np.array([logits[0] + logits[1], logits[0] - logits[1], 9 + 0 * logits[0]])
    rows = []
    for which, class_id, score in ((0, 1, 0.5), (1, 0, 0.6), (0, 1, 0.9)):
        x, y, w, h = cv2.boundingRect(seen[which].astype(np.uint8))
        centred, scores = [x + w / 2, y + h / 2, w, h], score * np.eye(2)[class_id]
        row = {
            "yolov8-seg": [*centred, *scores],
            "yolov5-seg": [*centred, 1, *scores],
            "yolo-end2end-seg": [x, y, x + w, y + h, score * (score > 0.5), class_id],
        }[name]
        rows.append([*row, 0.5, 0.5 - which, 0])
    table = np.pad(rows, ((0, 20), (0, 0)))[None]
    return [
        (table.transpose(0, 2, 1) if name == "yolov8-seg" else table).astype(np.float32),
        prototypes[None],
    ]


@pytest.mark.parametrize("name", ["yolov8-seg", "yolov5-seg", "yolo-end2end-seg"])
@pytest.mark.parametrize(("image_hw", "resize"), FRAMINGS)
def test_each_box_gets_its_own_mask(name, image_hw, resize):
    discs, seen, logits, framing = painted(image_hw, resize)
    decoder, outputs = read_spec(preset=name).spec.decoder, mask_outputs(name, seen, logits)
    assert decoder.count_classes(outputs, INPUT_HW) == (None if "end2end" in name else 2)

    found = decoder.decode(outputs, framing).to_dict(["a", "b"])["detections"]

    assert [each["label"] for each in found] == ["b", "a"]
    for each, disc in zip(found, discs, strict=True):
        mask = decode_rle(each["rle"])
        assert iou(mask, disc) > 0.96 and each["area"] == mask.sum()


def test_a_mask_ends_at_its_box_and_may_be_empty():
    _, seen, logits, framing = painted((270, 500), "letterbox")
    outputs = mask_outputs("yolov8-seg", seen, logits)
    outputs[0][0, -3:, 1:3] = [[0, 0], [0, 0], [-1, 1]]
    found = decoder_class("yolov8-seg")().decode(outputs, framing)
    left, top, right, bottom = found.boxes_xyxy[0].round().astype(int)
    assert found.mask(0).sum() == found.mask(0)[top:bottom, left:right].size
    assert found.to_dict([])["detections"][1]["rle"] is None
    assert not len(decoder_class("yolov8-seg")(score_threshold=1).decode(outputs, framing))


@pytest.mark.parametrize("shape", [(1, 1, 48, 64), (1, 48, 64, 1), (1, 48, 64)])
@pytest.mark.parametrize("activation", ["sigmoid", "none"])
@pytest.mark.parametrize(("image_hw", "resize"), FRAMINGS[1::3])
def test_one_channel_is_an_object_and_its_background(shape, activation, image_hw, resize):
    discs, _, logits, framing = painted(image_hw, resize)
    plane = logits[0] if activation == "sigmoid" else 1 / (1 + np.exp(-logits[0]))
    found = decoder_class("binary")(activation=activation).decode([plane.reshape(shape)], framing)
    assert iou(found.label_map == 1, discs[0]) > 0.94


@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 1, 1)])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid", "none"])
def test_the_best_classes_come_first(shape, activation):
    chances = np.array([0.1, 0.6, 0.05, 0.25])
    output = {"softmax": np.log(chances) + 500, "sigmoid": np.log(chances / (1 - chances)), "none": chances}
    framing = frame((9, 5), Preprocess(height=4, width=4))
    found = decoder_class("classify")(activation=activation, top_k=2).decode(
        [output[activation].reshape(shape)], framing
    )
    assert found.to_dict(list("abcd"))["classes"] == [
        {"score": 0.6, "class_id": 1, "label": "b"},
        {"score": 0.25, "class_id": 3, "label": "d"},
    ]
