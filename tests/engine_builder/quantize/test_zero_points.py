"""Zero points folded into biases: exact without rounding, and twice as fine with it."""

from dataclasses import replace

import numpy as np
import pytest

from engine_builder.ir.edit import Editor, tidy
from engine_builder.quantize.cost import predict_cost
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.zero_points import apply_zero_points, choose_zero_points
from tests import networks
from tests.engine_builder.quantize.test_recovery import planned
from tests.graphs import as_model, checked, feeds_for, run, sqnr
from tests.networks import Network


def shifted(source):
    model, plan, _ = planned(source, [feeds_for(source, seed) for seed in range(4)])
    return model, plan, choose_zero_points(model.graph, plan)


def shifted_layers(plan):
    return [edge.node for edge, entry in plan.activations.items() if entry.zero_point]


@pytest.mark.parametrize("activation", ["Relu", "Relu6", "SiLU", "HardSwish"])
def test_a_shift_gains_most_of_a_bit_and_costs_no_kernel(activation):
    net = Network(channels=32)
    source = net.model(last := net.conv(net.conv("x", 32, activation=activation), 32, 1, activation=None))
    model, *plans = shifted(source)
    inputs_only = [portable_graph(model, Plan(plan.only([last]).activations)) for plan in plans]
    before, after = (sqnr(run(source), run(graph)) for graph in inputs_only)
    assert after > before + 4.5
    plain, result = (portable_graph(model, plan) for plan in plans)
    checked(as_model(result))
    assert predict_cost(result).bytes == predict_cost(plain).bytes


@pytest.mark.parametrize(
    ("activation", "readers"),
    [("Relu", [3]), ("Relu", [1, 3]), ("LeakyRelu", [1]), (None, [1])],
    ids=["padded", "one padded", "unbounded", "linear"],
)
def test_tensors_that_cannot_be_shifted_are_left_alone(activation, readers):
    net = Network()
    x = net.conv("x", 8, activation=activation)
    source = net.model(net.concat(*(net.conv(x, 8, kernel, activation=None) for kernel in readers)))
    assert not shifted_layers(shifted(source)[2])


@pytest.mark.parametrize("seed", range(30))
def test_shifts_are_exact_for_a_whole_plan_and_for_a_part(seed):
    def family(net):
        x = networks.random_network(net)
        x = net.pool(net.concat(*(net.conv(x, 4, activation=kind) for kind in ("Relu6", "SiLU"))))
        return net.concat(net.conv(x, 4, 1), net.conv(x, 4, 1))

    source = networks.make(family, seed)
    model, _, plan = shifted(source)
    assert len(shifted_layers(plan)) >= 2
    for part in (plan, plan.only(shifted_layers(plan)[:-1])):
        graph = model.graph.copy()
        apply_zero_points(Editor(graph), replace(part, weights={}))
        tidy(graph)
        np.testing.assert_allclose(run(graph), run(source), atol=2e-4)
