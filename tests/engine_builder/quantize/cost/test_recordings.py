"""Predictions against engines built on real GPUs. The rules were drawn from these, so this checks the fit."""

import json
import math
from functools import partial

import pytest

from engine_builder.checks.targets import Target
from engine_builder.quantize.cost import predict_cost
from tests.engine_builder.quantize.cost.architectures import Builder, mobilenet_v2, resnet, yolov8s

LAYERS, SKIPS, POOL = ("layers",), ("layers", "skips"), ("layers", "skips", "pool")
WIDTHS = {"int8": 1, "fp16": 2, "fp32": 4}
resnet50 = partial(resnet, bottleneck=True)


def recorded(shared, name):
    return json.loads((shared / "recordings" / f"{name}.json").read_text())


def predicted(engine, network, paired, target=Target.TRT_10):
    side = 640 if network is yolov8s else 224
    return predict_cost(network(Builder((engine["batch"], 3, side, side), paired)), target)


def bytes_moved(kernels):
    total = 0
    for shape, kind, layout in (tensor for kernel in kernels for tensor in (*kernel["in"], *kernel["out"])):
        vector = int("".join(filter(str.isdigit, layout or "")) or 1)
        padded = [shape[0], math.ceil(shape[1] / vector) * vector, *shape[2:]]
        total += WIDTHS[kind] * math.prod(padded)
    return total


def layers_writing_float(kernels):
    layers = [kernel for kernel in kernels if kernel.get("macs") and kernel["in"][0][1] == "int8"]
    return sum(layer["out"][0][1] != "int8" for layer in layers)


@pytest.mark.parametrize(
    ("name", "network", "paired", "byte_error"),
    [
        ("resnet18_a100_fp16", resnet, (), 0.05),
        ("resnet18_a100_int8_layers", resnet, LAYERS, 0.3),  # TensorRT chose FP32 for the stem.
        ("resnet18_a100_int8_skips", resnet, SKIPS, 0.05),
        ("resnet18_a100_int8_skips_pool", resnet, POOL, 0.05),
        ("resnet18_rtx2000_int8_skips_pool", resnet, POOL, 0.05),
        ("resnet50_rtx3090_fp16", resnet50, (), 0.05),
        ("resnet50_rtx3090_int8", resnet50, POOL, 0.05),
        ("mobilenetv2_titan_int8_layers", mobilenet_v2, LAYERS, 0.05),
        ("mobilenetv2_titan_int8_skips", mobilenet_v2, SKIPS, 0.05),
    ],
)
def test_classifiers_on_tensorrt_8(shared, name, network, paired, byte_error):
    engine = recorded(shared, name)
    cost, kernels = predicted(engine, network, paired, Target.TRT_8_5), engine["kernels"]
    assert 0 <= len(kernels) - cost.kernels <= 3  # Changes of layout are not predicted.
    assert cost.int8_layers_writing_float == layers_writing_float(kernels)
    assert cost.reformats == sum(kernel["kind"].endswith("quantize") for kernel in kernels)
    assert cost.bytes == pytest.approx(bytes_moved(kernels), rel=byte_error)


def test_yolov8s_on_tensorrt_10(shared):
    int8, fp16 = (recorded(shared, f"yolov8s_rtx6000_trt10_{precision}") for precision in ("int8", "fp16"))
    cost = predicted(int8, yolov8s, SKIPS)
    assert cost.int8_layers_writing_float == layers_writing_float(int8["kernels"]) - 1  # The box decoding.
    assert cost.byte_ratio == pytest.approx(
        bytes_moved(int8["kernels"]) / bytes_moved(fp16["kernels"]), abs=0.05
    )
    assert cost.byte_ratio == pytest.approx(int8["total_ms"] / fp16["total_ms"], abs=0.1)


def test_yolov8s_on_tensorrt_11_gains_nothing(shared):
    engine = recorded(shared, "yolov8s_rtx6000_trt11_int8")
    cost = predicted(engine, yolov8s, SKIPS, Target.TRT_11)
    assert cost.int8_layers_writing_float == pytest.approx(layers_writing_float(engine["kernels"]), abs=3)
    assert cost.kernels == pytest.approx(len(engine["kernels"]), rel=0.1)
    assert cost.byte_ratio > 0.95
