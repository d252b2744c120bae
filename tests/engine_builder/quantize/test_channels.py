"""Equalization folded across branches: exact, and with no operator added."""

import numpy as np
import pytest

from engine_builder.quantize.recovery.equalize import equalize, find_equalizations
from tests import networks
from tests.engine_builder.quantize.test_recovery import planned
from tests.graphs import feeds_for, model_of, normal, ops, run, sqnr


def fold(source):
    """Return the layers that were equalized for free, after checking the result."""
    model, plan, statistics = planned(source, [feeds_for(source, seed) for seed in range(3)])
    found, before = [e for e in find_equalizations(model, plan, statistics) if e.folds_into], ops(model.graph)
    equalize(model, found)
    assert ops(model.graph) == before
    assert sqnr(run(source), run(model.graph)) > 100
    return {name for each in found for name in each.layers}


def integers(net, *values):
    return net.constant(np.array(values, np.int64))


def shuffle_unit(net, x):
    kept, branch = (
        net.op("Slice", x, *(integers(net, n) for n in (at, at + 4, 1)), channels=4) for at in (0, 4)
    )
    x = net.op("Reshape", net.concat(kept, net.conv(branch, 4)), integers(net, 1, 2, 4, 16, 16))
    return net.op("Reshape", net.op("Transpose<perm=[0,2,1,3,4]>", x), integers(net, 1, 8, 16, 16))


def gate(net, x):
    return net.op("Mul", x, net.conv(net.op("GlobalAveragePool", x), 8, 1, activation="Sigmoid"))


def batch_norm(net, x):
    return net.op(
        "BatchNormalization", net.op("Tanh", x), *(net.constant(net.rng.random(8) + 1) for _ in range(4))
    )


def resize(net, x):
    larger = net.op('Resize<mode="linear">', x, '""', net.constant(np.array([1.0, 1, 2, 2])))
    return net.pool(larger, "AveragePool")


COMMUTING = {
    "shuffle": shuffle_unit,
    "residual": lambda net, x: net.residual(x),
    "gate": gate,
    "batch norm": batch_norm,
    "resize": resize,
    "difference": lambda net, x: net.op("Sub", x, net.conv(x, 8)),
    "pad": lambda net, x: net.op("Pad", x, integers(net, 0, 0, 1, 1, 0, 0, -1, -1)),
}
BLOCKING = {
    "SiLU": lambda net, x: net.activate(x, "SiLU"),
    "Relu6": lambda net, x: net.activate(x, "Relu6"),
    "offset": lambda net, x: net.op("Add", x, net.constant(1.0)),
    "square": lambda net, x: net.op("Mul", x, x),
    "reciprocal": lambda net, x: net.op("Div", net.constant(1.0), net.op("Exp", x), channels=8),
    "pad with one": lambda net, x: net.op(
        "Pad", x, integers(net, 0, 0, 1, 1, 0, 0, -1, -1), net.constant(1.0)
    ),
    "softmax": lambda net, x: net.op("Softmax<axis=1>", x),
}


@pytest.mark.parametrize("name", [*COMMUTING, *BLOCKING])
def test_factors_pass_only_through_operators_that_commute_with_them(name):
    net = networks.Network()
    last = net.conv({**COMMUTING, **BLOCKING}[name](net, net.conv("x", 8)), 8, activation=None)
    assert (last in fold(net.model(last))) == (name in COMMUTING)


@pytest.mark.parametrize("seed", range(40))
def test_random_mixtures_stay_exact(seed):
    net, blocks = networks.Network(seed), [*COMMUTING.values(), *BLOCKING.values()]
    x = net.conv("x", 8)
    for index in net.rng.choice(len(blocks), 4, p=[0.1] * 7 + [0.3 / 7] * 7):
        x = blocks[index](net, x)
    assert fold(net.model(net.conv(net.conv(x, 8), 8)))


@pytest.mark.parametrize(
    "norm",
    [
        "n = LayerNormalization(x, g, b)",
        "t = Tanh(x)  m = Mul(t, g)  n = Add(m, b)",
        "m = MatMul(x, v)  n = Add(b, m)",
    ],
)
def test_layer_norm_and_products_absorb_the_factors(norm):
    text = f"g (float[1,9,16] x) => (float[1,9,16] y) {{ {norm}  y = MatMul(n, w) }}"
    constants = {"g": normal(16, seed=1), "b": normal(16, seed=2), "w": normal(16, 16), "v": normal(16, 16)}
    assert fold(model_of(text, **constants)) == {"y"}


def test_a_graph_output_keeps_its_values():
    text = "g (float[1,4,4,4] x) => (float[1,4,4,4] a, float[1,4,4,4] y) { a = Conv(x, w)  y = Conv(a, w) }"
    assert not fold(model_of(text, w=normal(4, 4, 1, 1)))
