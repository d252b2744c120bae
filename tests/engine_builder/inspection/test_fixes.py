"""Following the fix that `inspect` gives must work, on models that TensorRT refuses as they are."""

import shlex
import struct

import numpy as np
import onnx
import pytest

import quantrt
from engine_builder.checks import rules
from engine_builder.checks.targets import Target
from engine_builder.inspection.report import inspect_model
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from tests.doubles.machines import require_rtx
from tests.graphs import int8_layers, model_of, normal, scales_at

CONSTANTS = {
    "w": normal(8, 3, 1, 1),
    "w2": normal(4, 8, 1, 1),
    "w3": normal(3, 8, 1, 1, spread=0.3),
    "half": normal(4, 3, 1, 1).astype(np.float16),
    "sizes": np.int64([1, 3, 8, 8]),
    "cells": np.int64([1, -1, 256]),
    "side": 16.0,
    "three": np.int64(3),
    "start": np.float16(0),
    "step": np.float16(1),
}
IMAGE, STEM = "float[1,3,16,16] x", "a = Conv(x, w) r = Relu(a) c = Conv(r, w2)"
NMS = "local.EfficientNMS_TRT<score_threshold=0.5, iou_threshold=0.45, max_output_boxes=20, box_coding=1>"
CASES = {
    "uint8 mask": f"""g ({IMAGE}) => (float[1,4,16,16] y) {{ {STEM}
        p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(c) e = Equal(p, c)
        m = Cast<to=2>(e) f = Cast<to=1>(m) y = Mul(c, f) }}""",
    "uint8 input": """g (uint8[1,16,16,3] x) => (float[1,8,16,16] y) {
        t = Transpose<perm=[0,3,1,2]>(x) f = Cast<to=1>(t) y = Conv(f, w) }""",
    "antialias": f"""g ({IMAGE}) => (float[1,8,8,8] y) {{
        s = Resize<antialias=1, mode="linear">(x, "", "", sizes) y = Conv(s, w) }}""",
    "half range": """g (float[1,3,H,W] x) => (float16[1,4,H,W] y) { h = Cast<to=10>(x) c = Conv(h, half)
        s = Shape(c) n = Gather(s, three) end = Cast<to=10>(n) r = Range(start, end, step) y = Add(c, r) }""",
    "nms plugin": f"""g ({IMAGE}) => (int32[1,1] num_dets, float[1,20,4] det_boxes, float[1,20] det_scores,
                                      int32[1,20] det_classes) {{ {STEM}
        b = Reshape(c, cells) t = Transpose<perm=[0,2,1]>(b) u = Sigmoid(t) boxes = Mul(u, side)
        d = Conv(r, w3) l = Reshape(d, cells) k = Transpose<perm=[0,2,1]>(l) scores = Sigmoid(k)
        num_dets, det_boxes, det_scores, det_classes = {NMS}(boxes, scores) }}""",
}


def saved(folder, text):
    used = {name: values for name, values in CONSTANTS.items() if f" {name}" in text or f"({name}" in text}
    onnx.save(model_of(text, 18, **used), folder / "model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), np.uint8)
    np.savez(
        folder / "calib.npz", x=pixels if "(uint8" in text else pixels.transpose(0, 3, 1, 2) / np.float32(255)
    )
    return folder / "model.onnx"


def follow_fixes(model, out, **options):
    """Build as the findings say to, and return the bundle. It must leave TensorRT-RTX nothing to refuse."""
    report = inspect_model(model, Target.RTX)
    line = f"quantrt build {shlex.quote(str(model))} --out BUNDLE"
    fixes = [finding.fix for finding in report.findings if finding.severity != "warning"]
    assert all(fix.endswith((line, f"{line} --calib DATA")) for fix in fixes)
    calib = model.with_name("calib.npz") if any(fix.endswith("DATA") for fix in fixes) else None
    bundle = quantrt.build(model, out, calib=calib, **{"engine": "none", "effort": "fast", **options})
    assert inspect_model(bundle.path, Target.RTX).verdict == "ok"
    return bundle


@pytest.mark.parametrize("engine", ["none", pytest.param("rtx", marks=pytest.mark.large)])
@pytest.mark.parametrize("case", CASES)
def test_a_blocked_model_builds_with_every_layer_in_int8(case, engine, tmp_path):
    if engine == "rtx":
        require_rtx()
    model = saved(tmp_path, CASES[case])
    assert inspect_model(model, Target.RTX, preview=False).verdict == "blocked"

    bundle = follow_fixes(model, tmp_path / "b", engine=engine)

    assert len(int8_layers(onnx.load(bundle.model_path))) == CASES[case].count("Conv(")
    assert all(
        (change.output_sqnr_db or 150) > 100 for change in bundle.manifest.changes if change.kind == "exact"
    )


@pytest.mark.large
def test_the_fixes_work_for_the_whole_corpus(shared, tmp_path):
    models = sorted((shared / "corpus").glob("[!_]*/model.onnx"))
    faulty = [path for path in models if inspect_model(path, Target.RTX, preview=False).verdict != "ok"]
    assert len(faulty) > 20
    for path in faulty:
        follow_fixes(path, tmp_path / path.parent.name)


@pytest.mark.parametrize(
    "text",
    [
        CASES["antialias"].replace("[1,3,16,16]", "[1,3,H,W]"),
        f"g ({IMAGE}) => (float[1,3,16,16] y) {{ m = Cast<to=2>(x) n = BitwiseNot(m) y = Cast<to=1>(n) }}",
    ],
)
def test_the_build_is_not_advised_where_it_would_not_help(text, tmp_path):
    fixes = [finding.fix for finding in inspect_model(saved(tmp_path, text), Target.RTX).findings]
    assert rules.BEYOND_BUILD in fixes and not any("--out BUNDLE" in fix for fix in fixes)


def test_a_model_with_an_nms_plugin_gives_boxes(tmp_path):
    model = saved(tmp_path, CASES["nms plugin"])
    bundle = quantrt.build(model, tmp_path / "b", preset="efficient-nms", precision="fp32", engine="none")
    rgb = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    with quantrt.load(bundle.path, backend="onnxruntime") as loaded:
        found, raw = (
            loaded.predict(rgb).result,
            loaded.run({"x": rgb.transpose(2, 0, 1)[None] / np.float32(255)}),
        )
    assert len(found) == raw["num_dets"].item() > 2
    np.testing.assert_allclose(found.boxes_xyxy, raw["det_boxes"][0, : len(found)].clip(0, 16), atol=1e-4)


def test_paddles_cache_gives_its_scales(tmp_path):
    model = saved(tmp_path, f"g ({IMAGE}) => (float[1,4,16,16] c) {{ {STEM} }}")
    ranges = {
        "x": 1,
        "x.quantized.dequantized": 9,
        "r.quantized.dequantized": 4,
        "r.quantized.dequantized.0": 4,
    }
    lines = [f"{name}: {struct.pack('>f', size / 127).hex()}\n" for name, size in ranges.items()]
    (tmp_path / "cache").write_text("".join(["TRT-8XXX-EntropyCalibration2 \n", *lines]))

    built = onnx.load(
        quantrt.build(model, tmp_path / "b", cache=tmp_path / "cache", engine="none").model_path
    )

    assert [scales_at(built, name)[0] for name in "ac"] == [np.float32(1 / 127), np.float32(4 / 127)]


def test_a_model_exported_at_a_dummy_size_takes_its_specs_size(tmp_path, scene_folder):
    model = saved(tmp_path, f"g (float[10,3,8,8] x) => (float[10,4,8,8] c) {{ {STEM} }}")
    (tmp_path / "spec.toml").write_text('preset = "unet"\n[preprocess]\nheight = 48\nwidth = 64\n')

    bundle = quantrt.build(
        model, tmp_path / "b", config=tmp_path / "spec.toml", precision="fp32", engine="none"
    )

    shapes = [tensor.shape for tensor in (*bundle.manifest.inputs, *bundle.manifest.outputs)]
    assert shapes == [(1, 3, 48, 64), (1, 4, 48, 64)]
    options = EvalOptions(bundle=bundle.path, data=scene_folder, min_sqnr_db=100, max_samples=16)
    assert evaluate(options).accuracy.verdict == "pass"


def test_raw_tensors_are_gated_up_to_an_nms_plugin(tmp_path):
    model, options = saved(tmp_path, CASES["nms plugin"]), {"calib": tmp_path / "calib.npz", "engine": "none"}

    bundle = quantrt.build(model, tmp_path / "b", min_sqnr=25, effort="fast", **options)

    assert bundle.manifest.accuracy.verdict == "pass" and bundle.manifest.output_sqnr_db > 25
    with pytest.raises(quantrt.VerdictError):
        quantrt.build(model, tmp_path / "c", min_sqnr=70, recovery=False, **options)
