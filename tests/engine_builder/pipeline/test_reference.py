"""The gate and `eval` compare with the user's file, and not with quantrt's reading of it."""

import numpy as np
import pytest

from engine_builder.ir import load
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from quantrt.options import BackendChoice
from tests.graphs import built, model_of, normal, run

WITH_FUNCTION = """
g (float[1,3,8,8] x) => (float[1,3,8,8] y) { c = Conv(x, w) y = local.Act(c) }
<domain: "local", opset_import: ["" : 17]>
Act <alpha: float = 0.5> (i) => (o) { o = LeakyRelu<alpha: float = @alpha>(i) }
"""
EYE = np.eye(3)[..., None, None]


def evaluated(folder):
    options = {"min_sqnr_db": 30, "backend": BackendChoice.ONNXRUNTIME}
    return evaluate(EvalOptions(bundle=folder / "bundle", data=folder / "data.npz", **options)).accuracy


def test_a_default_attribute_reaches_the_bundle(tmp_path):
    model, manifest = built(model_of(WITH_FUNCTION, w=EYE), tmp_path, min_sqnr_db=30)
    assert (manifest.accuracy.verdict, manifest.accuracy.stand_in) == ("pass", None)
    assert run(model, {"x": np.full((1, 3, 8, 8), -1, np.float32)}) == pytest.approx(-0.5, abs=0.02)


def test_a_fault_of_the_loader_fails_the_gate_and_eval(tmp_path, monkeypatch):
    inline = load.inline_functions

    def dropping_defaults(model):
        del model.functions[0].attribute_proto[:]
        return inline(model)

    monkeypatch.setattr(load, "inline_functions", dropping_defaults)
    _, manifest = built(model_of(WITH_FUNCTION, w=EYE), tmp_path, min_sqnr_db=30)
    assert manifest.accuracy.verdict == evaluated(tmp_path).verdict == "fail"
    assert manifest.output_sqnr_db < 15


def test_a_file_that_cannot_run_gets_a_stand_in_that_is_named(tmp_path):
    # Scales for the output channels with no axis, which then defaults to the input channels.
    text = "g (float[1,3,8,8] x) => (float[1,4,8,8] y) { w = DequantizeLinear(q, s, z) y = Conv(x, w) }"
    steps = (40 * normal(4, 3, 1, 1)).clip(-127, 127).astype(np.int8)
    model = model_of(text, q=steps, s=np.float32([0.01, 0.02, 0.03, 0.04]), z=np.zeros(4, np.int8))
    _, manifest = built(model, tmp_path, min_sqnr_db=30)
    for accuracy in (manifest.accuracy, evaluated(tmp_path)):
        assert accuracy.verdict == "pass" and accuracy.stand_in.startswith("ONNX Runtime cannot")
        assert f"stood in for its file: {accuracy.stand_in}" in accuracy.reason
