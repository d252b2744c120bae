"""Outputs as other tools export them, each from a model file through a build to `predict`."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

from engine_builder.data.samples import Sample
from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.ir.export import onnx_type
from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt import load
from quantrt.errors import InputError
from quantrt.options import EngineChoice, Precision
from tests.graphs import model_of
from tests.quantrt.vision.test_box_decoders import INPUT_HW, as_the_model_sees_them
from tests.quantrt.vision.test_families_end_to_end import pipeline_of
from tests.quantrt.vision.test_more_box_decoders import FAMILIES, preset

IMAGE = np.zeros((64, 64, 3), np.uint8)
OBJECTS = [([10, 10, 40, 50], 0.91, 0), ([30, 5, 60, 30], 0.8, 2), ([2, 40, 20, 60], 0.55, 16)]
NAMED = [(name, score, box) for name, (box, score, _) in zip(("person", "car", "dog"), OBJECTS, strict=True)]
TYPES = {"float32": "float", "int64": "int64", "int32": "int32", "uint8": "uint8"}


@pytest.fixture
def predict(tmp_path):
    def predict(outputs, spec=None, metadata=None, inputs="float[1,3,64,64] x", **options):
        """Build a model whose outputs are these arrays, and return its reply."""
        heads = ", ".join(f"{TYPES[out.dtype.name]}{list(out.shape)} {name}" for name, out in outputs.items())
        nodes = " ".join(
            f"{name}_sum = Add(z, {name}_values) {name} = Cast<to={onnx_type(out.dtype)}>({name}_sum)"
            for name, out in outputs.items()
        )
        text = f"g ({inputs}) => ({heads}) {{ m = ReduceMax<keepdims=0>(x) z = Mul(m, o) {nodes} }}"
        model = model_of(text, o=0.0, **{f"{name}_values": np.float32(out) for name, out in outputs.items()})
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "m.onnx")
        if spec:
            (tmp_path / "m.spec.toml").write_text(spec)
        fixed = {"engine": EngineChoice.NONE, "precision": Precision.FP32}
        bundle = build_bundle(BuildOptions(model=tmp_path / "m.onnx", out=tmp_path / "b", **fixed)).bundle
        with load(bundle.path, backend="onnxruntime") as loaded:
            return loaded.predict(IMAGE, **options).to_dict()

    return predict


def listed(reply):
    return [(each["label"], each["score"], each["box"]) for each in reply["detections"]]


def rows_in(order):
    values = (
        {"image": [0], "box": box, "score": [score], "class": [i], "unused": [7]} for box, score, i in OBJECTS
    )
    return np.float32([[value for name in order for value in row[name]] for row in values])


@pytest.mark.parametrize(
    "order",
    ["box class score", "class score box", "image box score class", "image class score box"],
)
def test_the_usual_column_orders_need_no_key(predict, order):
    rows = rows_in(order.split())
    assert (
        listed(predict({"y": rows if "image" in order else rows[None]}, 'preset = "yolo-end2end"')) == NAMED
    )


@pytest.mark.parametrize("order", list(itertools.permutations(["box", "score", "class", "unused"])))
def test_any_column_order_can_be_named(order):
    found = preset("yolo-end2end", columns=order).candidates([rows_in(order)[None]], (64, 64))
    np.testing.assert_allclose(
        np.column_stack([found.boxes_xyxy, found.scores, found.class_ids]), rows_in(["box", "score", "class"])
    )


def test_columns_that_leave_one_out_are_refused(predict):
    with pytest.raises(InputError, match='name "box", "score" and "class" once each'):
        predict(
            {"y": np.zeros((1, 3, 6), np.float32)}, '[decoder]\ntype = "rows"\ncolumns = ["box", "score"]'
        )


def test_rows_past_the_count_are_dropped(predict):
    outputs = {"rows": rows_in(["class", "score", "box"]), "count": np.int32([2])}
    inputs = "float[1,2] im_shape, float[1,3,64,64] x, float[1,2] scale_factor"
    assert listed(predict(outputs, 'preset = "paddle"', inputs=inputs)) == NAMED[:2]


@pytest.mark.parametrize(
    ("rows", "options", "kept"), [(84, {}, 1), (252, {}, 1), (84, {"iou_threshold": 1}, 5)]
)
def test_a_row_for_every_cell_gets_nms(predict, rows, options, kept):
    table = np.zeros((1, rows, 6), np.float32)
    table[0, :5] = [[10 + i * 0.3, 10, 40, 50 + i * 0.3, 0.9 - i * 0.02, 0] for i in range(5)]
    found = listed(predict({"y": table}, 'preset = "yolo-end2end"', **options))
    assert (len(found), found[0]) == (kept, ("person", 0.9, [10, 10, 40, 50]))


def test_rows_that_repeat_one_object_are_refused_until_the_spec_asks_for_nms(predict):
    table = np.zeros((1, 100, 6), np.float32)
    table[0, :5] = [[10 + i * 0.3, 10, 40, 50, 0.9 - i * 0.02, 0] for i in range(5)]
    with pytest.raises(InputError, match=r"needs iou_threshold = 0\.45"):
        predict({"y": table}, 'preset = "yolo-end2end"')
    assert len(listed(predict({"y": table}, 'preset = "yolo-end2end"\n[decoder]\niou_threshold = 0.45'))) == 1


@pytest.mark.parametrize("spec", ['preset = "mmdeploy"', 'labels = "coco80"\n[decoder]\ntype = "final"'])
def test_dets_hold_the_scores_beside_the_boxes(predict, spec):
    outputs = {"dets": rows_in(["box", "score"])[None], "labels": np.array([[0, 2, 16]])}
    assert listed(predict(outputs, spec)) == NAMED


@pytest.mark.parametrize("batch_axis", [False, True])
def test_nms_indices_select_the_boxes(predict, batch_axis):
    boxes, scores = np.zeros((1, 9, 4), np.float32), np.full((1, 80, 9), 0.99, np.float32)
    for row, (box, score, class_id) in zip((4, 0, 7), OBJECTS, strict=True):
        boxes[0, row], scores[0, class_id, row] = np.array(box)[[1, 0, 3, 2]], score
    indices = np.int32([[0, 16, 7], [0, 0, 4], [0, 2, 0], [1, 5, 4], [-1, -1, -1]])
    outputs = {"boxes": boxes, "scores": scores, "indices": indices[None] if batch_axis else indices}
    inputs = "float[1,3,64,64] x, float[1,2] image_shape"
    assert listed(predict(outputs, 'preset = "yolov3-zoo"', inputs=inputs)) == NAMED


@pytest.mark.parametrize(
    ("spec", "column"),
    [
        ('preset = "ultraface"', 0),
        ('preset = "boxes"\nlabels = ["BACKGROUND", "face"]', 0),
        ('preset = "boxes"\nlabels = ["face", "__background__"]', 1),
    ],
)
def test_a_background_column_is_never_served(predict, spec, column):
    scores = np.float32([[[0.99, 0.01], [0.2, 0.8], [0.9, 0.1]]])[..., :: -1 if column else 1]
    boxes = np.float32([[[0, 0, 0.2, 0.2], [0.25, 0.25, 0.5, 0.75], [0.6, 0.6, 1, 1]]])
    assert listed(predict({"scores": scores, "boxes": boxes}, spec)) == [("face", 0.8, [16, 16, 32, 48])]


@pytest.mark.parametrize(
    ("spec", "metadata"),
    [
        (None, {"task": "semantic", "names": "{0: 'crack'}"}),
        ('preset = "yolo-semantic"\nlabels = ["crack"]', None),
    ],
)
def test_the_one_class_of_a_label_map_is_not_the_background(predict, spec, metadata):
    labels = np.zeros((1, 64, 64), np.uint8)
    labels[0, 16:32, 16:32] = 1
    segments = predict({"y": labels}, spec, metadata)["segments"]
    assert {each["label"]: each["area"] for each in segments} == {"background": 3840, "crack": 256}


@pytest.mark.parametrize(
    ("classes", "more"),
    [(80, {}), (80, {"date": "2026-05-02T10:00:00"}), (2, {"date": "2025-01-31T10:00:00"})],
)
def test_ultralytics_older_rt_detr_is_found_from_its_metadata(predict, classes, more):
    rows = np.random.default_rng(0).uniform(0, 0.01, (1, 300, 4 + classes)).astype(np.float32)
    rows[0, :, :4], rows[0, 0, 5] = 0.5, 0.95
    names = str({index: f"c{index}" for index in range(classes)})
    metadata = {"task": "detect", "description": "Ultralytics rtdetr-l model", "names": names, **more}
    assert listed(predict({"y": rows}, metadata=metadata)) == [("c1", 0.95, [16, 16, 48, 48])]


def test_rf_detr_gives_its_boxes_first_and_counts_classes_as_coco_does(predict):
    logits = np.full((1, 300, 91), -9, np.float32)
    logits[0, 7, 90] = np.log(9)
    outputs = {"dets": np.full((1, 300, 4), 0.5, np.float32), "labels": logits}
    assert listed(predict(outputs, 'preset = "rf-detr"')) == [("toothbrush", 0.9, [16, 16, 48, 48])]


@pytest.mark.parametrize("name", ["yolov4", "yolov4-zoo"])
def test_scores_that_are_after_their_sigmoid_do_not_get_another(name):
    decoder, write = FAMILIES["yolov4"]
    objects, framing = as_the_model_sees_them((270, 500), "letterbox", "NHWC")
    raw = write(objects, "NHWC")
    grids = [grid.reshape(*grid.shape[:3], 3, -1).copy() for grid in raw]
    for grid in grids:
        grid[..., 4:] = 1 / (1 + np.exp(-grid[..., 4:]))

    found, wanted = preset(name).decode(grids, framing), decoder.decode(raw, framing)

    assert preset(name).count_classes(grids, INPUT_HW) == 4 and len(found) == 2
    np.testing.assert_allclose(found.boxes_xyxy, wanted.boxes_xyxy)
    np.testing.assert_allclose(found.scores, [0.9, 0.6])


def test_the_gate_does_not_miss_the_background():
    pipeline = pipeline_of("ultraface", 2)
    pipeline = replace(pipeline, spec=pipeline.spec.model_copy(update={"labels": ["background", "a", "b"]}))
    outputs = {"y0": np.float32([[[0.1, 0.9, 0]]]), "y1": np.float32([[[0.2, 0.2, 0.5, 0.5]]])}
    gate = Gate(pipeline, gate_limits("detection"))
    for _ in range(16):
        gate.add(Sample("s", {}), outputs, outputs)
    assert (gate.verdict().verdict, gate.verdict().unseen_classes) == ("pass", ["b"])
