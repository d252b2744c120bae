"""`quantrt inspect` predicts the cost for its target."""

from pathlib import Path

import numpy as np
import onnx

from engine_builder.checks.targets import Target
from engine_builder.inspection.render import render_report
from engine_builder.inspection.report import inspect_model

BUNDLE = Path(__file__).parents[2] / "fixtures/format1/bundle"


def silu_network(path):
    blocks = "".join(
        f"c{n} = Conv<pads=[1,1,1,1]>(x{n}, w) s{n} = Sigmoid(c{n}) x{n + 1} = Mul(c{n}, s{n}) "
        for n in range(4)
    )
    header = '<ir_version: 8, opset_import: ["": 17]> g (float[1,64,32,32] x0) => (float[1,64,32,32] x4)'
    model = onnx.parser.parse_model(f"{header} {{ {blocks} }}")
    weights = np.random.default_rng(0).normal(0, 0.05, (64, 64, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)
    return path


def test_a_float_model_gets_the_prediction_of_its_build_for_each_target(tmp_path):
    path = silu_network(tmp_path / "m.onnx")
    ten, eleven = (inspect_model(path, target) for target in (Target.TRT_10, Target.TRT_11))

    assert ten.predicted_cost is None and not ten.build.predicted_cost.warnings
    assert ten.build.predicted_cost.byte_ratio < 0.9 < eleven.build.predicted_cost.byte_ratio
    assert "Warning: TensorRT 11.3 was seen to fuse no SiLU" in render_report(eleven)


def test_an_older_bundle_is_predicted_with_its_costliest_nodes_and_no_time():
    report = inspect_model(BUNDLE, Target.JETPACK_5)
    cost, text = report.predicted_cost, render_report(report)

    assert (cost.target, cost.int8_layers) == ("jetpack5", 5)
    assert "Predicted cost on TensorRT 8" in text and "not a measurement" in text and " ms" not in text
    assert f"{cost.costliest[0].node}: {cost.costliest[0].reason}" in text
