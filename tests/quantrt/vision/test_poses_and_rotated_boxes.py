"""Keypoints and rotated boxes: decoded through a non-square image, drawn, gated and served."""

import numpy as np
import pytest

from engine_builder.quantize.recovery.distortion import Distortion
from quantrt.cli.demo.processes import request, request_json, running_server
from quantrt.errors import InputError
from quantrt.spec.ultralytics import drafts_from_metadata
from quantrt.vision.preprocess import Preprocess, frame
from tests.graphs import graph_of
from tests.quantrt.vision.test_box_decoders import INPUT_HW, RESIZES
from tests.quantrt.vision.test_families_end_to_end import bundle_giving, giving, judged, pipeline_of
from tests.quantrt.vision.test_more_box_decoders import corners, preset

IMAGE_HW = (270, 500)
BOX = np.array([120, 100, 80, 60])  # Centre and size, in input pixels.
POINTS = np.column_stack([np.linspace(85, 155, 17), np.linspace(125, 75, 17), np.linspace(0.2, 1, 17)])


def framed(resize):
    return frame(IMAGE_HW, Preprocess(height=INPUT_HW[0], width=INPUT_HW[1], resize=resize))


def in_image(points, framing):
    return (points - framing.offset_xy) / framing.factor_xy


def by_cell(*rows):
    table = np.zeros((1, len(rows[0]), 1008), np.float32)
    table[0, :, 5 : 5 + len(rows)] = np.transpose(rows)
    return [table]


def by_row(*rows):
    return [np.pad(np.float32(rows), ((0, 300 - len(rows)), (0, 0)))[None]]


def pose(points=POINTS):
    return by_cell([*BOX, 0.9, *points.ravel()])


def turned(*angles, box=(120, 100, 120, 20)):
    return by_cell(*([*box, 0, 0.9 - 0.1 * index, angle] for index, angle in enumerate(angles)))


def face_heads(anchors, objectness, box):
    """One face in row 6 and column 7 of stride 16, with the first five of POINTS as its landmarks."""
    scores = [[0.81], [1.0]] if objectness else [[0.9]]
    values = [*scores, box, (POINTS[:5, :2] / 16 - (7, 6)).ravel()]
    outputs = [np.zeros((1, anchors * 192 * 256 // s**2, len(each))) for each in values for s in (8, 16, 32)]
    for output, each in zip(outputs[1::3], values, strict=True):
        output[0, anchors * (6 * 16 + 7 + 1) - 1] = each
    return outputs


SCRFD = face_heads(2, False, (corners(*BOX) / 16 - (7, 6, 7, 6)) * [-1, -1, 1, 1])
YUNET = face_heads(1, True, [*BOX[:2] / 16 - (7, 6), *np.log(BOX[2:] / 16)])
LANDMARKS = np.column_stack([POINTS[:5, :2], np.ones(5)])


@pytest.mark.parametrize(
    ("decoder", "outputs", "points"),
    [
        (preset("yolov8-pose"), by_cell([*BOX, 0.9, *POINTS.ravel()], [*BOX + 1, 0.8, *[0] * 51]), POINTS),
        (preset("yolov8-pose", keypoints=5, keypoint_values=2), pose(POINTS[:5, :2]), LANDMARKS),
        (preset("yolo-end2end-pose"), by_row([*corners(*BOX), 0.9, 0, *POINTS.ravel()]), POINTS),
        (preset("scrfd"), SCRFD, LANDMARKS),
        (preset("scrfd"), [output[0] for output in SCRFD], LANDMARKS),
        (preset("yunet"), YUNET, LANDMARKS),
    ],
    ids=["yolov8", "no scores", "end to end", "scrfd", "scrfd with no batch axis", "yunet"],
)
@pytest.mark.parametrize("resize", RESIZES)
def test_keypoints_come_back_in_the_images_pixels(decoder, outputs, points, resize):
    framing, before = framed(resize), [output.copy() for output in outputs]

    (found,) = decoder.decode(outputs, framing).to_dict(["it"])["detections"]

    assert decoder.count_classes(outputs, INPUT_HW) in (1, None) and found["score"] == 0.9
    np.testing.assert_allclose(found["box"], framing.to_image(corners(*BOX)), atol=0.01)
    wanted = np.column_stack([in_image(points[:, :2], framing), points[:, 2]])
    np.testing.assert_allclose(found["keypoints"], wanted, atol=0.01)
    np.testing.assert_equal(outputs, before)


@pytest.mark.parametrize("name", ["yolov8-obb", "yolo-end2end-obb"])
@pytest.mark.parametrize("resize", RESIZES)
def test_corners_come_back_in_the_images_pixels(name, resize):
    angle, framing = np.arctan2(3, 4), framed(resize)
    box = (120, 100, 50, 10)
    outputs = turned(angle, box=box) if name == "yolov8-obb" else by_row([*box, 0.9, 1, angle])

    (found,) = preset(name).decode(outputs, framing).to_dict(["a", "b"])["detections"]

    wanted = in_image(np.array([[103, 81], [143, 111], [137, 119], [97, 89]]), framing)
    np.testing.assert_allclose(found["corners"], wanted, atol=0.01)
    np.testing.assert_allclose(found["box"], [*wanted.min(axis=0), *wanted.max(axis=0)], atol=0.01)
    assert (found["label"], found["score"]) == ("b", 0.9)


def test_crossed_boxes_both_stay_although_their_upright_boxes_are_equal():
    found = preset("yolov8-obb").decode(turned(0.7, 0.72, -0.7), framed("letterbox"))
    assert found.scores.tolist() == pytest.approx([0.9, 0.7])


@pytest.mark.parametrize(("name", "outputs"), [("yolov8-pose", pose()), ("yolov8-obb", turned(0.7))])
def test_the_drawing_shows_them_at_any_size_and_nothing_if_nothing_is_found(name, outputs):
    found, blank = preset(name).decode(outputs, framed("letterbox")), np.zeros((135, 250, 3), np.uint8)
    x, y = (found.keypoints[0, 12, :2] if "pose" in name else found.corners[0, 2]).astype(int) // 2

    assert found.resized(0.5, (250, 135)).draw(blank, ["a", "b"])[y - 1 : y + 2, x - 1 : x + 2].any()
    nothing = preset(name).decode([0 * outputs[0]], framed("letterbox"))
    assert not nothing.draw(blank, []).any() and nothing.to_dict([]) == {"detections": []}


@pytest.mark.parametrize(
    ("name", "source", "bundle", "failed"),
    [
        ("yolov8-pose", pose(), pose(POINTS + np.array([1, -1, 0.02])), []),
        ("yolov8-pose", pose(), pose(POINTS + np.array([6, 0, 0])), ["keypoint_oks"]),
        ("yolov8-pose", pose(), pose(POINTS * [1, 1, 0]), ["keypoint_score_error"]),
        ("yolov8-obb", turned(0.7), turned(0.71 + np.pi), []),
        ("yolov8-obb", turned(0.7), turned(0.85), ["box_iou"]),
    ],
)
def test_the_gate_fails_wrong_keypoints_and_angles_in_right_boxes(name, source, bundle, failed):
    assert judged(name, [(source, bundle)] * 32) == ("fail" if failed else "pass", failed)


@pytest.mark.parametrize(
    ("name", "source", "bundle"),
    [
        ("yolov8-pose", pose(), pose(POINTS + np.array([6, 0, 0]))),
        (
            "yolo-end2end-pose",
            *(by_row([*corners(*BOX), 0.9, 0, *(POINTS + x * np.eye(3)[0]).ravel()]) for x in (0, 6)),
        ),
        ("yolov8-obb", turned(0.7), turned(-0.7)),
    ],
)
def test_recovery_sees_wrong_keypoints_and_angles_in_right_boxes(name, source, bundle):
    wanted, found = (graph_of(text, **constants) for text, constants in map(giving, (source, bundle)))
    samples = [{"x": np.zeros((1, 3, *INPUT_HW), np.float32)}] * 2
    distortion = Distortion(wanted, samples, pipeline_of(name, 1))
    assert distortion(wanted) < 1e-9 and distortion(found) > 0.03


@pytest.mark.parametrize(
    ("metadata", "name", "keys"),
    [
        ({"task": "pose", "kpt_shape": "[21, 2]"}, "yolov8-pose", {"keypoints": 21, "keypoint_values": 2}),
        ({"task": "pose", "kpt_shape": "[0, 9]", "end2end": "True"}, "yolo-end2end-pose", {"keypoints": 17}),
        ({"task": "obb"}, "yolov8-obb", {}),
        ({"task": "obb", "args": "{'nms': True}"}, "yolo-end2end-obb", {}),
    ],
)
def test_metadata_names_the_preset_and_the_keypoints(metadata, name, keys):
    ((found, draft),) = drafts_from_metadata(metadata).items()
    assert found == name and keys.items() <= draft.spec.decoder.model_dump().items()


def test_another_number_of_keypoints_is_refused_with_its_key():
    with pytest.raises(InputError, match=r"4 \+ classes \+ 51, cells.*\[1, 20, 1008\].*keypoints"):
        preset("yolov8-pose").count_classes(pose(POINTS[:5]), INPUT_HW)


def test_both_are_served_by_detect_and_its_schema_has_their_fields(scene_folder, tmp_path):
    bundles = [
        bundle_giving(pose(), "yolov8-pose", tmp_path / "pose"),
        bundle_giving(turned(0.7), "yolov8-obb", tmp_path / "obb"),
    ]
    image = (scene_folder / "00.jpg").read_bytes()
    with running_server(*bundles, "--port", 0, "--backend", "onnxruntime") as server:
        routes = ["/v1/models/pose/detect", "/v1/models/obb/detect"]
        (person,), (thing,) = (request_json(server.url, route, image)["detections"] for route in routes)
        drawn = [request(server.url, f"{route}?format=overlay", image) for route in routes]
        schema = request_json(server.url, "/openapi.json")["components"]["schemas"]["Detection"]

    assert np.shape(person["keypoints"]) == (17, 3) and np.shape(thing["corners"]) == (4, 2)
    assert "box" in person and "box" in thing and {*person, *thing} <= set(schema["properties"])
    assert all(jpeg.startswith(b"\xff\xd8") for jpeg in drawn)
