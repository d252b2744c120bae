"""Founding reports 1 and 4, from the ONNX file to an engine and a prediction."""

import json

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from engine_builder.ir.load import to_graph
from engine_builder.normalize.dialects.reference import without_saturating_kernels
from quantrt import load
from quantrt.vision.images import read_image
from tests import networks
from tests.commands import SAMPLES, quantrt
from tests.doubles.machines import require_rtx
from tests.engine_builder.normalize.dialects.test_ort_quantizer import quantized
from tests.graphs import checked, ops, run


def with_run_time_scales(model):
    """What tf2onnx makes of quantize_and_dequantize(range_given=False) after each activation."""
    nodes, make = [], onnx.helper.make_node
    for name, value in (("least", np.float32(-128)), ("most", np.float32(127)), ("zero", np.int8(0))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value), name))
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type in ("LeakyRelu", "Relu"):
            y = node.output[0]
            x = node.output[0] = f"{y}/float"
            nodes += [
                make("ReduceMin", [x], [f"{y}/min"], keepdims=0),
                make("ReduceMax", [x], [f"{y}/max"], keepdims=0),
                make("Div", [f"{y}/min", "least"], [f"{y}/low"]),
                make("Div", [f"{y}/max", "most"], [f"{y}/high"]),
                make("Max", [f"{y}/low", f"{y}/high"], [f"{y}/scale"]),
                make("QuantizeLinear", [x, f"{y}/scale", "zero"], [f"{y}/q"]),
                make("DequantizeLinear", [f"{y}/q", f"{y}/scale", "zero"], [y]),
            ]
    graph = model.graph
    graph.CopyFrom(onnx.helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))
    return model


def test_1_run_time_scales_become_one_scale_for_each_layer_on_old_jetpack(scene_folder, tmp_path):
    require_rtx()
    onnx.save(with_run_time_scales(onnx.load(SAMPLES / "detector.onnx")), tmp_path / "m.onnx")
    assert "ReduceMax" in ops(onnx.load(tmp_path / "m.onnx"))
    flags = ["--config", SAMPLES / "detector.toml", "--target", "jetpack4.4", "--engine", "rtx", "--json"]

    built = json.loads(
        quantrt("build", tmp_path / "m.onnx", "--calib", scene_folder, "--out", tmp_path / "b", *flags).stdout
    )

    assert (
        built["accuracy"]["verdict"] == "pass"
        and built["engine"]["int8_kernels"] > 0.7 * built["engine"]["kernels"]
    )
    assert "ReduceMax" not in ops(checked(onnx.load(tmp_path / "b" / "model.onnx")))
    target = tmp_path / "b" / "targets" / "jetpack4.4"
    old = onnx.load(target / "float.onnx")
    assert old.opset_import[0].version == 11 and "QuantizeLinear" not in ops(old)
    cached = {line.rpartition(":")[0] for line in (target / "calibration.cache").read_text().splitlines()}
    assert {node.input[0] for node in old.graph.node if node.op_type == "Conv"} <= cached


@pytest.mark.parametrize("family", ["alexnet", "shufflenet"])
def test_4_grouped_per_channel_zoo_models_classify_as_they_did(family, scene_folder, tmp_path):
    require_rtx()
    types = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
    form = {"quant_format": quantization.QuantFormat.QOperator, "per_channel": True}
    source = quantized(networks.make(getattr(networks, family)), tmp_path, **form, **types)
    assert "QLinearConv" in ops(source)
    flags = ["--preset", "imagenet", "--calib", scene_folder, "--engine", "rtx", "--json"]

    built = json.loads(quantrt("build", tmp_path / "int8.onnx", "--out", tmp_path / "b", *flags).stdout)

    assert built["coverage"]["int8_multiply_add_share"] > 0.9 and built["engine"]["int8_kernels"]
    with load(tmp_path / "b", backend="onnxruntime") as model:
        for path in sorted(scene_folder.iterdir())[:4]:
            powers = np.exp(
                run(without_saturating_kernels(to_graph(source)), model.prepare(read_image(path))[0])
            )
            found = model.predict(path).result
            np.testing.assert_allclose(found.scores, (powers / powers.sum())[found.class_ids], atol=0.04)
            assert found.scores[0] == pytest.approx(powers.max() / powers.sum(), abs=0.04)
