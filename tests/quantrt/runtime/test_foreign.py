"""Engines that other tools built."""

import json
import struct

import numpy as np
import pytest
from PIL import Image

from quantrt import InputError, load
from tests.commands import SAMPLES, quantrt
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import require_pycuda, run_program
from tests.quantrt.runtime import programs

# In the plugin's form: the count hides the last row. The scores follow the image.
EFFICIENT_NMS = """g (float[1,3,32,32] x)
    => (int32[1,1] count, float[1,3,4] boxes, float[1,3] scores, int32[1,3] classes)
    <int32[1,1] n = {2}, float[1,3,4] b = {0,0,16,8, 0,0,16,9, 1,1,2,2}, int32[1,3] c = {1,1,0}> {
    count = Identity(n)   boxes = Identity(b)   classes = Identity(c)
    scores = ReduceMean<axes=[2,3], keepdims=0>(x) }"""
YOLOV8 = "g (float[N,3,4,4] x) => (float[N,6,8] y) <int64[3] s = {0,6,8}> { y = Reshape(x, s) }"


def prefixed(plan, **metadata):
    text = json.dumps(metadata).encode()
    return struct.pack("<I", len(text)) + text + plan


def test_an_ultralytics_prefix_and_efficient_nms_outputs_are_served(build_on, tmp_path):
    require_pycuda()
    plan = json.dumps(build_on("10.3", make_bundle(tmp_path / "b", EFFICIENT_NMS, "fp32"))[1]).encode()
    (folder := tmp_path / "yolo").mkdir()
    (folder / "best.engine").write_bytes(prefixed(plan, task="detect", names={"0": "cat", "1": "dog"}))
    (folder / "spec.toml").write_text('[preprocess]\nstd = 255\n[decoder]\ntype = "final"\n')
    Image.fromarray(np.full((64, 128, 3), [255, 204, 255], np.uint8)).save(tmp_path / "picture.png")
    env = {"PYTHONPATH": f"{next(tmp_path.glob('*/tensorrt.py')).parent}:{SAMPLES.parents[2]}"}
    command = ["predict", folder, tmp_path / "picture.png", "--json"]

    found = json.loads(quantrt(*command, env=env, cwd=tmp_path).stdout)["results"][0]["detections"]
    assert [(one["box"], round(one["score"], 2), one["label"]) for one in found] == [
        ([0, 0, 64, 16], 1.0, "dog"),
        ([0, 0, 64, 18], 0.8, "dog"),
    ]
    (folder / "best.engine").write_bytes(plan.replace(b"10.3.0", b"8.6.1"))
    assert (
        "only on the TensorRT version and the GPU that built it"
        in quantrt(*command, status=3, env=env).stderr
    )


def test_an_ultralytics_engine_needs_no_spec(build_on, tmp_path):
    require_pycuda()
    plan = json.dumps(build_on("8.6", make_bundle(tmp_path / "b", YOLOV8, "fp32"))[1]).encode()
    file = tmp_path / "best.engine"
    file.write_bytes(prefixed(plan, task="detect", imgsz=[4, 4], names={"0": "cat", "1": "dog"}))
    env = {"PYTHONPATH": f"{next(tmp_path.glob('*/tensorrt.py')).parent}:{SAMPLES.parents[2]}"}

    assert run_program(programs.describe, file, env=env).stdout == "detection ['cat', 'dog'] (4, 4) 4\n"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.engine": (SAMPLES / "detector.onnx").read_bytes()}, "is an ONNX model"),
        ({"a.engine": prefixed(b"", task="detect")[:-3]}, "cut off"),
        ({"a.engine": b"ftrt", "b.plan": b"ftrt"}, "holds 2 engines"),
        ({"a.engine": b"ftrt"}, "runs only on an NVIDIA GPU"),
    ],
    ids=["onnx", "cut off", "two", "no GPU"],
)
def test_what_cannot_be_served_is_named(root, tmp_path, files, words):
    (folder := tmp_path / "model").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        load(folder)
