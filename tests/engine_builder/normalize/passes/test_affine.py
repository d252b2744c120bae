import numpy as np
import pytest

from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.normalize.passes.affine import fold_channel_arithmetic
from tests.graphs import graph_of, normal, ops, run

CONSTANTS = {
    "w": normal(4, 4, 3, 3),
    "half": normal(4, 2, 3, 3),
    "m": normal(4, 4),
    "b": normal(4),
    "k": normal(4, 1, 1),
    "g": normal(4, seed=1),
    "mean": normal(4, seed=2),
    "v": np.abs(normal(4, seed=3)),
    "two": 2.0,
    "none": np.zeros((4, 1, 1)),
    "map": normal(4, 4, 4),
}
NORM = "y = BatchNormalization(c, g, b, mean, v)"


def model(text, shape="[1,4,6,6]"):
    return FloatModel(graph_of(f"g (float{shape} x) => (float[] y) {{ {text} }}", **CONSTANTS))


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (f"c = Conv(x, w)  {NORM}", "[1,4,6,6]"),
        (f"c = Conv<group=2>(x, half, b)  {NORM}", "[1,4,6,6]"),
        (f"c = ConvTranspose(x, w, b)  {NORM}", "[1,4,6,6]"),
        (f"c = ConvTranspose<group=2>(x, half)  {NORM}", "[1,4,6,6]"),
        (f"c = Gemm<transB=1, alpha=0.5>(x, m, b)  {NORM}", "[3,4]"),
        ("c = Gemm(x, m)  d = Mul(c, g)  y = Add(d, two)", "[3,4]"),
        ("c = Conv(x, w, b)  d = Div(c, k)  e = Sub(k, d)  f = Mul(two, e)  y = Sub(f, k)", "[1,4,6,6]"),
    ],
)
def test_arithmetic_by_channel_is_folded(text, shape):
    float_model = model(text, shape)
    before = run(float_model.graph)
    assert fold_channel_arithmetic(float_model)
    assert len(ops(float_model.graph)) == 1
    np.testing.assert_allclose(run(float_model.graph), before, rtol=1e-4, atol=1e-4)
    assert fold_channel_arithmetic(float_model) == []


@pytest.mark.parametrize(
    "tail",
    [
        "y = Mul(c, b)",
        "y = Add(c, map)",
        "y = Div(k, c)",
        "y = Div(c, none)",
        "y = Mul(c, c)",
        "d = Mul(c, k)  y = Add(c, d)",
    ],
)
def test_near_misses_are_left_alone(tail):
    assert fold_channel_arithmetic(model(f"c = Conv(x, w)  {tail}")) == []


def test_shared_weights_and_trained_steps():
    float_model = model("c = Conv(x, w)  d = Mul(c, k)  e = Conv(x, w)  y = Add(d, e)")
    float_model.weight_steps[Edge("c", 1)] = np.float32(0.5)
    before = run(float_model.graph)
    assert fold_channel_arithmetic(float_model) == ["d"]
    np.testing.assert_allclose(run(float_model.graph), before, atol=1e-4)
    np.testing.assert_allclose(
        float_model.weight_steps[Edge("c", 1)].ravel(), 0.5 * np.abs(CONSTANTS["k"]).ravel()
    )
