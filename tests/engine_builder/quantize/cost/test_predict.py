import numpy as np
import pytest

from engine_builder.checks.targets import Target
from engine_builder.quantize.cost import predict_cost
from tests.engine_builder.quantize.cost.architectures import Builder

PLANE = 8 * 8


def builder(*paired):
    return Builder((1, 32, 8, 8), paired)


def two_convs(net, activation="Relu", group=1):
    return net.finish(net.conv(net.conv(net.input, 32, 3, 1, activation, group, name="first"), 32))


def test_bytes_of_two_fused_convs():
    cost = predict_cost(two_convs(builder("layers")))
    assert (cost.kernels, cost.fp16_kernels, cost.int8_layers, cost.reformats) == (3, 3, 2, 1)
    # The FP32 input is converted, and the last Conv writes FP32.
    assert cost.bytes == 32 * PLANE * ((4 + 1) + (1 + 1) + (1 + 4))
    assert cost.fp16_bytes == 32 * PLANE * ((4 + 2) + (2 + 2) + (2 + 4))


def test_a_float_graph_costs_what_fp16_does():
    cost = predict_cost(two_convs(builder()))
    assert (cost.byte_ratio, cost.kernel_ratio, cost.costliest) == (1, 1, ())


def test_shapes_fix_the_free_sizes():
    graph = two_convs(Builder(("batch", 32, 8, 8), ["layers"]))
    assert predict_cost(graph, shapes={"x": (4, 32, 8, 8)}).bytes == 4 * predict_cost(graph).bytes


def test_an_added_mul_counts_against_the_baseline_and_is_blamed():
    net = builder("layers")
    scaled = net.op("Mul", net.conv(net.input, 32, name="first"), np.ones((32, 1, 1), "f"))
    graph = net.finish(net.conv(scaled, 32))
    cost = predict_cost(graph, baseline=two_convs(builder()))
    assert cost.byte_ratio > 1 > cost.best_byte_ratio
    assert cost.byte_ratio > predict_cost(graph).byte_ratio
    assert "do not fuse" in {each.node: each.reason for each in cost.costliest}["first"]


@pytest.mark.parametrize(("scale", "reformats"), [(0.1, 1), (0.2, 3)])
def test_readers_with_two_scales_cost_a_kernel_each(scale, reformats):
    net = builder("layers")
    x = net.conv(net.input, 32)
    assert predict_cost(net.finish(net.conv(x, 32), net.conv(x, 32, scale=scale))).reformats == reformats


@pytest.mark.parametrize(
    ("activation", "group", "target", "warning"),
    [
        ("SiLU", 1, Target.TRT_11, "no SiLU"),
        ("SiLU", 1, Target.JETPACK_6, None),
        ("Relu", 1, Target.TRT_11, None),
        ("LeakyRelu", 1, Target.JETPACK_4_6, "LeakyReLU"),
        ("LeakyRelu", 1, Target.JETPACK_5, None),
        ("SiLU", 32, Target.JETPACK_5, "not to build on Orin"),
        ("SiLU", 32, Target.JETPACK_6, None),
    ],
)
def test_warnings(activation, group, target, warning):
    warnings = predict_cost(two_convs(builder("layers"), activation, group), target).warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(("tokens", "head", "fused"), [(64, 32, True), (64, 48, False), (600, 32, False)])
def test_int8_attention_fuses_only_at_supported_sizes(tokens, head, fused):
    net = Builder((1, tokens, head), ["layers"])
    x = net.pair(net.input)
    weights = net.op("Softmax", net.op("MatMul", x, net.op("Transpose", x, perm=[0, 2, 1])))
    cost = predict_cost(net.finish(net.op("MatMul", net.pair(weights), x)))
    assert (cost.kernels == cost.fp16_kernels) == fused
    assert "transformer" in cost.warnings[0]


def test_a_plugin_does_not_stop_the_prediction():
    net = builder("layers")
    graph = net.finish(net.conv(net.op("Mystery_TRT", net.conv(net.input, 32)), 32))
    assert predict_cost(graph).int8_layers == 2
