"""Pairs between the layers, judged by the engine that they are predicted to give."""

import numpy as np
import pytest

from engine_builder.checks.targets import Target
from engine_builder.ir.float_model import FloatModel
from engine_builder.quantize.calibration.statistics import TensorStatistics
from engine_builder.quantize.cost import predict_cost
from engine_builder.quantize.placement import FASTER_IN_FLOAT, NO_ATTENTION_KERNEL, place
from engine_builder.quantize.plan import edge_tensors, make_plan
from engine_builder.quantize.portable import portable_graph
from quantrt.options import Method
from tests.engine_builder.quantize.cost.architectures import Builder, mobilenet_v2, resnet, yolov8s


def placed(graph, target=Target.PORTABLE):
    """(placement, predicted cost), with a different range for every tensor."""
    model, tensors, rng = FloatModel(graph), edge_tensors(graph), np.random.default_rng(0)
    placement = place(model, can_measure=True, target=target)
    names = [tensors[edge].name for edge in placement.activations]
    statistics = {name: TensorStatistics.of(rng.random((1, 1), np.float32)) for name in names}
    plan = make_plan(model, placement, statistics, Method.MINMAX)
    return placement, predict_cost(portable_graph(model, plan), target)


def paired_inputs(placement, node):
    return sorted(edge.slot for edge in placement.activations if edge.node == node)


@pytest.mark.parametrize(("network", "side"), [(resnet, 224), (mobilenet_v2, 224), (yolov8s, 640)])
def test_the_recorded_networks_stay_in_int8_from_their_input_on(network, side):
    _, cost = placed(network(Builder((1, 3, side, side))))
    assert cost.reformats == 1
    assert cost.byte_ratio < 0.62 and cost.best_kernel_ratio <= 1.15


def test_both_inputs_of_an_add_after_silu_get_a_pair():
    net = Builder((1, 32, 80, 80))
    x = net.conv(net.input, 32, 3, activation="SiLU")
    for _ in range(6):
        x = net.conv(x, 32)
    x = net.op("Add", net.conv(x, 32, 3, activation="SiLU"), x)
    placement, cost = placed(net.finish(net.conv(x, 32)))
    assert (paired_inputs(placement, "Add"), cost.reformats) == ([0, 1], 1)


def separable(side, blocks=1):
    net = Builder((1, 64, side, side))
    x = net.input
    for _ in range(8):
        x = net.conv(x, 64)
    for _ in range(blocks):
        x = net.conv(net.conv(x, 64, 3, activation="SiLU", group=64), 64)
    return net.finish(x)


@pytest.mark.parametrize(
    ("side", "target", "split"),
    [(80, Target.PORTABLE, True), (20, Target.PORTABLE, False), (20, Target.JETPACK_5, True)],
)
def test_silu_after_a_depthwise_conv_gets_a_pair_if_that_pays_or_must_be(side, target, split):
    placement, cost = placed(separable(side), target)
    assert paired_inputs(placement, "Sigmoid") == ([0] if split else [])
    assert any("Orin" in warning for warning in cost.warnings) != split


def test_pairs_that_split_kernels_stop_at_the_kernel_limit():
    placement, cost = placed(separable(80, blocks=10))
    assert 0 < len(placement.together) < 10
    assert 1.1 < cost.best_kernel_ratio <= 1.15


def test_squeeze_and_excitation_stays_in_int8():
    net = Builder((1, 64, 56, 56))
    x = net.conv(net.conv(net.input, 64), 64, 3, group=64)
    gate = net.conv(net.conv(net.op("GlobalAveragePool", x), 16), 64, activation="HardSigmoid")
    _, cost = placed(net.finish(net.conv(net.op("Mul", x, gate), 64)))
    assert (cost.reformats, cost.int8_layers_writing_float) == (1, 1)


def test_one_scale_across_a_channel_shuffle():
    net = Builder((1, 64, 40, 40))
    x = net.conv(net.input, 64)
    for _ in range(3):
        kept, branch = (net.op("Slice", x, [at], [at + 32], [1], channels=32) for at in (0, 32))
        x = net.op("Reshape", net.concat(kept, net.conv(branch, 32)), [1, 2, 32, 40, 40])
        x = net.op("Reshape", net.op("Transpose", x, perm=[0, 2, 1, 3, 4]), [1, 64, 40, 40])
    assert placed(net.finish(net.conv(x, 64)))[1].reformats == 1


def product(net, x, rows, columns, name=None):
    return net.op("MatMul", x, np.zeros((rows, columns), "f"), name=name)


@pytest.mark.parametrize(("tokens", "head", "int8"), [(196, 64, True), (196, 48, False), (1024, 64, False)])
def test_attention_without_an_int8_kernel_stays_in_float(tokens, head, int8):
    net = Builder((1, tokens, head))
    queries, keys, values = (product(net, net.input, head, head) for _ in range(3))
    scores = net.op("MatMul", queries, net.op("Transpose", keys, perm=[0, 2, 1]), name="scores")
    mixed = net.op("MatMul", net.op("Softmax", scores), values, name="mixed")
    placement, _ = placed(net.finish(product(net, mixed, head, head)))
    assert placement.float_layers == ({} if int8 else dict.fromkeys(["scores", "mixed"], NO_ATTENTION_KERNEL))


def test_a_matrix_vector_product_behind_a_float_operator_stays_in_float():
    net = Builder((1, 196, 256))
    pooled = net.op("ReduceMean", product(net, net.input, 256, 256), axes=[1], keepdims=0)
    placement, _ = placed(net.finish(product(net, pooled, 256, 1000, "head")))
    assert placement.float_layers == {"head": FASTER_IN_FLOAT}
