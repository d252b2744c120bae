"""Known boxes, written as each family's outputs, must come back in the image's own pixels."""

import json
import math

import numpy as np
import pytest

from quantrt.errors import InputError
from quantrt.vision.decoders.base import MAX_CANDIDATES
from quantrt.vision.preprocess import Preprocess, frame, preprocess
from quantrt.vision.tasks import decoder_class

INPUT_HW = (192, 256)
CLASSES = 4
ANCHORS = [[(10, 14), (23, 27)], [(37, 58), (81, 82)]]
RESIZES = ["stretch", "letterbox", "letterbox_top_left"]
# Each object is painted in one colour channel, so that it can be found again in the model's input.
OBJECTS = [((20, 30, 120, 170), 2, 0.9), ((170, 190, 290, 260), 0, 0.6)]


def logit(probability):
    return math.log(probability / (1 - probability))


def yolov3_outputs(objects, layout="NCHW"):
    grids = [np.full((INPUT_HW[0] // s, INPUT_HW[1] // s, 2, 5 + CLASSES), -20.0) for s in (16, 32)]
    for level, (x, y, w, h, class_id, score) in enumerate(objects):
        stride, anchor = (16, 32)[level], 1 - level
        (column, dx), (row, dy) = divmod(x / stride + 1e-4, 1), divmod(y / stride + 1e-4, 1)
        cell, (anchor_w, anchor_h) = grids[level][int(row), int(column), anchor], ANCHORS[level][anchor]
        cell[:5] = logit(dx), logit(dy), math.log(w / anchor_w), math.log(h / anchor_h), logit(0.95)
        cell[5 + class_id] = logit(score / 0.95)
    grids = [grid.reshape(1, *grid.shape[:2], -1) for grid in reversed(grids)]
    return [grid.transpose(0, 3, 1, 2) if layout == "NCHW" else grid for grid in grids]


def yolox_outputs(objects):
    grids = [np.zeros((INPUT_HW[0] // s, INPUT_HW[1] // s, 5 + CLASSES)) for s in (8, 16, 32)]
    for level, (x, y, w, h, class_id, score) in enumerate(objects, start=1):
        stride = (8, 16, 32)[level]
        cell = grids[level][int(y / stride), int(x / stride)]
        cell[:5] = x / stride % 1, y / stride % 1, math.log(w / stride), math.log(h / stride), 0.95
        cell[5 + class_id] = score / 0.95
    return [np.concatenate([grid.reshape(-1, 5 + CLASSES) for grid in grids])[None]]


def yolov8_outputs(objects, cells=1008):
    output = np.zeros((1, 4 + CLASSES, cells))
    for cell, (*box, class_id, score) in enumerate(objects):
        output[0, :4, cell], output[0, 4 + class_id, cell] = box, score
    return [output]


def ssd_outputs(objects, activation="none"):
    anchors = decoder_class("ssd-tf")().anchors_yxhw(INPUT_HW) * np.tile(INPUT_HW, 2)
    offsets, scores = np.zeros((1, len(anchors), 4)), np.full((1, len(anchors), 1 + CLASSES), 1e-9)
    scores[..., 0] = 1 - 1e-9
    for row, (x, y, w, h, class_id, score) in zip((700, 41), objects, strict=False):
        ay, ax, ah, aw = anchors[row]
        offsets[0, row] = 10 * (y - ay) / ah, 10 * (x - ax) / aw, 5 * math.log(h / ah), 5 * math.log(w / aw)
        scores[0, row, [0, 1 + class_id]] = 1 - score, score
    undo = {"none": scores, "sigmoid": np.log(scores / (1 - scores)), "softmax": np.log(scores) + 3}
    return [undo[activation], offsets]


FAMILIES = {
    "yolov3": ({"type": "yolov3", "anchors": ANCHORS}, yolov3_outputs),
    "yolov3-nhwc": ({"type": "yolov3", "anchors": ANCHORS}, lambda found: yolov3_outputs(found, "NHWC")),
    "yolox": ({"type": "yolox"}, yolox_outputs),
    "yolov8": ({"type": "yolov8"}, yolov8_outputs),
    "ssd": ({"type": "ssd-tf"}, ssd_outputs),
    "ssd-sigmoid": ({"type": "ssd-tf", "activation": "sigmoid"}, lambda found: ssd_outputs(found, "sigmoid")),
    "ssd-softmax": ({"type": "ssd-tf", "activation": "softmax"}, lambda found: ssd_outputs(found, "softmax")),
}


def make_decoder(**keys):
    return decoder_class(keys["type"])(**keys)


def settings(**keys):
    return Preprocess(height=INPUT_HW[0], width=INPUT_HW[1], **keys)


def as_the_model_sees_them(image_hw, resize, layout):
    rgb = np.zeros((*image_hw, 3), np.uint8)
    for channel, ((x1, y1, x2, y2), _, _) in enumerate(OBJECTS):
        rgb[y1:y2, x1:x2, channel] = 255
    tensor, framing = preprocess(rgb, settings(resize=resize, layout=layout), "float32")
    planes = tensor[0] if layout == "NCHW" else tensor[0].transpose(2, 0, 1)
    objects = []
    for plane, (_, class_id, score) in zip(planes, OBJECTS, strict=False):
        ys, xs = np.nonzero(plane > 127)
        objects.append((xs.mean() + 0.5, ys.mean() + 0.5, np.ptp(xs) + 1, np.ptp(ys) + 1, class_id, score))
    return objects, framing


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("resize", RESIZES)
@pytest.mark.parametrize(("image_hw", "layout"), [((270, 500), "NCHW"), ((430, 300), "NHWC")])
def test_painted_boxes_come_back_where_they_were_painted(family, resize, image_hw, layout):
    keys, write_outputs = FAMILIES[family]
    objects, framing = as_the_model_sees_them(image_hw, resize, layout)
    outputs = [output.astype(np.float32) for output in write_outputs(objects)]

    found = make_decoder(**keys).decode(outputs, framing)

    assert make_decoder(**keys).count_classes(outputs, INPUT_HW) == CLASSES
    one_input_pixel = max(np.divide(image_hw, INPUT_HW))
    np.testing.assert_allclose(found.boxes_xyxy, [box for box, _, _ in OBJECTS], atol=one_input_pixel)
    np.testing.assert_allclose(found.scores, [0.9, 0.6], atol=1e-4)
    assert found.class_ids.tolist() == [2, 0]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("threshold", "kept"), [(0.59, 2), (0.61, 1), (1, 0)])
def test_the_threshold_applies_to_the_final_score(family, threshold, kept):
    keys, write_outputs = FAMILIES[family]
    objects, framing = as_the_model_sees_them((270, 500), "stretch", "NCHW")
    found = make_decoder(**keys, score_threshold=threshold).decode(write_outputs(objects), framing)
    assert len(json.loads(json.dumps(found.to_dict([])))["detections"]) == kept


def decode_v8(objects, image_hw=INPUT_HW, cells=1008, **keys):
    framing = frame(image_hw, settings(resize="letterbox"))
    return make_decoder(type="yolov8", **keys).decode(yolov8_outputs(objects, cells), framing)


def test_an_overlap_is_suppressed_only_within_its_class_and_above_the_iou_threshold():
    # The first two have an IoU of 0.6.
    objects = [(60, 50, 40, 40, 1, 0.8), (50, 50, 40, 40, 1, 0.9), (50, 50, 40, 40, 3, 0.7)]
    assert decode_v8(objects, iou_threshold=0.59).scores.tolist() == [0.9, 0.7]
    assert decode_v8(objects, iou_threshold=0.61).scores.tolist() == [0.9, 0.8, 0.7]
    assert decode_v8(objects, max_detections=1).scores.tolist() == [0.9]


def test_boxes_are_clipped_and_those_in_the_padding_or_not_a_number_are_dropped():
    objects = [(250, 96, 40, 20, 0, 0.9), (100, 10, 20, 10, 1, 0.9), (math.nan, 96, 9, 9, 2, 0.9)]
    assert decode_v8(objects, image_hw=(100, 256)).boxes_xyxy.tolist() == [[230, 40, 256, 60]]


def test_the_best_boxes_survive_the_cap_on_candidates():
    crowd = [(50, 50, 20, 20, 0, 0.5)] * MAX_CANDIDATES
    found = decode_v8([*crowd, (150, 50, 20, 20, 0, 0.9)], cells=MAX_CANDIDATES + 1)
    assert found.scores.tolist() == [0.9, 0.5]


@pytest.mark.parametrize("family", ["yolov3", "yolox", "yolov8", "ssd"])
@pytest.mark.parametrize("other", ["yolov3", "yolox", "yolov8", "ssd", "classifier"])
def test_another_familys_outputs_are_refused_with_their_shapes(family, other):
    decoder = make_decoder(**FAMILIES[family][0])
    outputs = [np.zeros((1, 1000))] if other == "classifier" else FAMILIES[other][1]([])
    if family == other:
        outputs = [output[..., :3] for output in outputs]
    with pytest.raises(InputError, match=f"The '{decoder.type}' decoder expects") as refusal:
        decoder.count_classes(outputs, INPUT_HW)
    assert str(list(outputs[0].shape)) in str(refusal.value)


def test_ssd_anchors_match_those_of_a_published_model(shared):
    published = np.load(shared / "models" / "ssd_mobilenet_v1_uint8" / "anchors.npy")
    step = np.diff(np.unique(published)).min()  # They were stored in 8 bits.
    assert step < 0.01
    np.testing.assert_allclose(make_decoder(type="ssd-tf").anchors_yxhw((300, 300)), published, atol=step)
