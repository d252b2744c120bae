"""Classifiers, instance masks and final rows through the gate, the search and the server."""

import numpy as np
import onnx
import pytest

from engine_builder.data.samples import Sample
from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.quantize.recovery.distortion import Distortion
from engine_builder.quantize.recovery.fallback import transformer_head
from quantrt import load
from quantrt.cli.demo.processes import request, request_json, running_server
from quantrt.options import EngineChoice, Precision
from quantrt.spec.file import read_spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from service.http.schemas import reply_model, served_tasks
from tests.graphs import graph_of, model_of
from tests.quantrt.vision.test_mask_and_class_decoders import INPUT_HW, mask_outputs, painted

IMAGE = TensorSpec(name="x", dtype="float32", shape=(1, 3, *INPUT_HW))
ROWS = np.array([[[10, 10, 60, 60, 0.9, 1], [100, 20, 150, 90, 0.8, 0], [0, 0, 0, 0, 0, 0]]])


def pipeline_of(preset, count):
    spec = read_spec(preset=preset).spec
    spec = spec.model_copy(update={"preprocess": spec.preprocess.fitted_to(IMAGE, None)})
    return Pipeline(spec, IMAGE, [TensorSpec(name=f"y{i}", dtype="float32", shape=()) for i in range(count)])


def judged(preset, pairs):
    pipeline = pipeline_of(preset, len(pairs[0][0]))
    gate = Gate(pipeline, gate_limits(pipeline.spec.task))
    for pair in pairs:
        gate.add(Sample("s", {}), *({f"y{i}": out for i, out in enumerate(side)} for side in pair))
    accuracy = gate.verdict()
    return accuracy.verdict, [measure.name for measure in accuracy.measures if not measure.passed]


def giving(outputs, batch=1):
    heads = ", ".join(f"float{list(out.shape)} y{i}" for i, out in enumerate(outputs))
    nodes = " ".join(f"y{i} = Add(z, c{i})" for i in range(len(outputs)))
    text = f"""g (float[{batch},3,192,256] x) => ({heads}) {{
        m = ReduceMax<keepdims=0>(x) z = Mul(m, o) {nodes} }}"""
    return text, {"o": 0.0, **{f"c{i}": out.astype(np.float32) for i, out in enumerate(outputs)}}


def bundle_giving(outputs, preset, out, batch=1):
    text, constants = giving(outputs, batch)
    onnx.save(model_of(text, **constants), out.with_suffix(".onnx"))
    fixed = {"engine": EngineChoice.NONE, "precision": Precision.FP32}
    return build_bundle(
        BuildOptions(model=out.with_suffix(".onnx"), out=out, preset=preset, **fixed)
    ).bundle.path


def test_a_classifier_may_flip_near_ties_but_not_sure_answers():
    sure = [[4 * np.eye(5)[None, index % 5]] for index in range(8)]
    tie, flipped = [np.array([[3, 3.01, 0, 0, 0]])], [np.array([[3.01, 3, 0, 0, 0]])]
    assert judged("imagenet", [*zip(sure, sure, strict=True), *[(tie, flipped)] * 4]) == ("pass", [])
    assert "top1_agreement" in judged("imagenet", list(zip(sure, [*sure[:6], *sure[:2]], strict=True)))[1]
    verdict, failed = judged("imagenet", [(each, [each[0] / 3]) for each in sure])
    assert (verdict, failed) == ("fail", ["top_score_error", "label_score_error"])
    assert judged("imagenet", [(sure[0], sure[0])] * 8) == ("unverified", [])


def test_wrong_masks_in_right_boxes_fail():
    table, prototypes = outputs = mask_outputs("yolov8-seg", *painted(INPUT_HW, "stretch")[1:3])
    assert judged("yolov8-seg", [(outputs, outputs)] * 8) == ("pass", [])
    assert judged("yolov8-seg", [(outputs, [table, np.roll(prototypes, 9, 3)])] * 8) == ("fail", ["mask_iou"])


def test_final_rows_in_another_order_are_no_distortion_and_a_lost_one_is():
    def graph(rows):
        text, constants = giving([rows])
        return graph_of(text, **constants)

    distortion = Distortion(
        graph(ROWS), [{"x": np.zeros(IMAGE.shape, np.float32)}], pipeline_of("yolo-end2end", 1)
    )
    assert distortion(graph(ROWS[:, ::-1])) == 0
    assert distortion(graph(ROWS[:, [0, 2, 2]])) > 0.4


@pytest.mark.parametrize(("other", "conv_work", "head"), [("k", 90, ["k", "y"]), ("k", 9, []), ("m", 90, [])])
def test_only_a_small_head_with_attention_is_tried_in_float(other, conv_work, head):
    text = f"""g (float[1,4,4,4] x) => (float[1,4,4,4] y) {{
        a = MatMul(x, x) c = Conv(a, w) k = MatMul(c, m) y = MatMul(k, {other}) }}"""
    graph = graph_of(text, w=np.ones((4, 4, 1, 1)), m=np.ones((4, 4)))
    assert transformer_head(graph, {"a": 1, "c": conv_work, "k": 1, "y": 1}) == head


@pytest.mark.parametrize("batch", ["N", 2])
def test_rows_with_no_batch_axis_are_not_cut_into_pictures(batch, tmp_path):
    rows = np.array([[0, 10, 10, 60, 60, 1, 0.9], [0, 100, 20, 150, 90, 0, 0.8]])
    with load(bundle_giving([rows], "yolo-end2end", tmp_path / "b", batch), backend="onnxruntime") as model:
        assert (model.max_batch, len(model.predict(np.zeros((192, 256, 3), np.uint8)).result)) == (1, 2)


def test_classes_and_instance_masks_are_served(scene_folder, tmp_path):
    masks = mask_outputs("yolov8-seg", *painted(INPUT_HW, "stretch")[1:3])
    bundles = [
        bundle_giving(masks, "yolov8-seg", tmp_path / "seg"),
        bundle_giving([np.array([[0, 3, 1]])], "imagenet", tmp_path / "cls"),
    ]
    picture = (scene_folder / "00.jpg").read_bytes()
    with running_server(*bundles, "--port", 0, "--backend", "onnxruntime") as server:
        found = reply_model(served_tasks()["detect"])(
            **request_json(server.url, "/v1/models/seg/detect", picture)
        )
        best = reply_model(served_tasks()["classify"])(
            **request_json(server.url, "/v1/models/cls/classify?top_k=2", picture)
        )
        drawn = [
            request(server.url, f"/v1/models/{route}?format=overlay", picture)
            for route in ("seg/detect", "cls/classify")
        ]
    assert found.detections[0].area and found.detections[0].rle.size == [
        found.image.height,
        found.image.width,
    ]
    assert [each.class_id for each in best.classes] == [1, 2]
    assert all(jpeg.startswith(b"\xff\xd8") for jpeg in drawn)
