"""Whole networks through ONNX Runtime's quantizer, and then through quantrt."""

import logging

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as q

from engine_builder.ir.load import to_graph
from engine_builder.normalize.dialects.reference import without_saturating_kernels
from tests import networks
from tests.graphs import built, converted, feeds_for, int8_layers, ops, run, sqnr

ZOO = ["alexnet", "zfnet", "vgg", "resnet", "googlenet", "squeezenet", "shufflenet"]
U8, S8 = q.QuantType.QUInt8, q.QuantType.QInt8


class Reader(q.CalibrationDataReader):
    def __init__(self, model):
        self.feeds = (feeds_for(model, seed) for seed in range(16))

    def get_next(self):
        return next(self.feeds, None)


def quantized(model, folder, dynamic=False, **settings):
    onnx.save(model, folder / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        if dynamic:
            q.quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", **settings)
        else:
            q.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(model), **settings)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(folder / "int8.onnx")


def outputs(model):
    runnable = without_saturating_kernels(to_graph(model))
    return np.concatenate([run(runnable, feeds_for(model, seed)) for seed in range(4)])


def assert_within_the_rounding_bound(original, source, result):
    """A symmetric range doubles the step (6 dB), and the two models' rounding errors add up."""
    wanted = outputs(source)
    assert sqnr(wanted, outputs(result)) > min(sqnr(outputs(original), wanted) - 9, 35)


@pytest.mark.parametrize("family", ZOO)
def test_zoo_families_with_per_channel_and_grouped_qlinear_conv(family, tmp_path):
    original = networks.make(getattr(networks, family), opset=12)
    settings = {
        "quant_format": q.QuantFormat.QOperator,
        "per_channel": True,
        "activation_type": U8,
        "weight_type": S8,
    }
    source = quantized(original, tmp_path, **settings)
    assert "QLinearConv" in ops(source)
    result, manifest = built(source, tmp_path, samples=0)
    assert len(int8_layers(result)) == ops(original).count("Conv") + 1
    assert_within_the_rounding_bound(original, source, result)
    (expansion,) = (change for change in manifest.changes if change.name == "expand_qoperators")
    assert expansion.output_sqnr_db > 35


def test_dynamic_quantization(tmp_path):
    original = networks.make(networks.squeezenet)
    source = quantized(original, tmp_path, dynamic=True, weight_type=U8)
    assert {"ConvInteger", "DynamicQuantizeLinear"} <= set(ops(source))
    result, _ = built(source, tmp_path)
    assert len(int8_layers(result)) == ops(original).count("Conv") + 1
    assert_within_the_rounding_bound(original, source, result)


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_and_settings(seed, tmp_path):
    rng = np.random.default_rng(seed)
    original = networks.make(networks.random_network, seed, opset=int(rng.choice([13, 17, 19, 21])))
    activation_type, weight_type = [(U8, U8), (U8, S8), (S8, S8)][rng.integers(3)]
    flags = (
        "ActivationSymmetric",
        "WeightSymmetric",
        "AddQDQPairToWeight",
        "DedicatedQDQPair",
        "QuantizeBias",
    )
    source = quantized(
        original,
        tmp_path,
        quant_format=q.QuantFormat.QDQ if rng.integers(3) else q.QuantFormat.QOperator,
        per_channel=bool(rng.integers(2)) and weight_type == S8,
        reduce_range=bool(rng.integers(2)),
        activation_type=activation_type,
        weight_type=weight_type,
        extra_options={
            flag: bool(rng.integers(2)) or (flag == "WeightSymmetric" and weight_type == S8) for flag in flags
        },
    )
    result = built(source, tmp_path)[0] if seed % 2 else converted(source)
    assert len(int8_layers(result)) == ops(original).count("Conv")
    assert_within_the_rounding_bound(original, source, result)
    assert converted(result) == result
