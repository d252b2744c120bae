"""Quantized weights and biases, in each spelling."""

import ml_dtypes
import numpy as np
import pytest

from quantrt.errors import InputError
from tests.graphs import (
    built,
    change_names,
    codes,
    converted,
    int8_layers,
    model_of,
    normal,
    ops,
    run,
    scales_at,
    sqnr,
)

STEPS = np.linspace(0.01, 0.02, 8, dtype=np.float32)
ZEROS = np.zeros(8, np.int8)
FLOATS = normal(8, 4, 1, 1, spread=0.3)
PAIR = "wq = QuantizeLinear{0}(w, ws, wz)  wd = DequantizeLinear{0}(wq, ws, wz)"


def layer(text, opset=17, shapes="(float[1,4,6,6] x) => (float[1,8,6,6] y)", **constants):
    text = text if " y = " in text else f"{text}  y = Conv(d, wd)"
    body = f"q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  {text}"
    return model_of(f"g {shapes} {{ {body} }}", opset, s=0.03, z=np.int8(0), **constants)


@pytest.mark.parametrize(
    ("text", "opset", "constants"),
    [
        (PAIR.format("<axis=0>"), 17, {"w": FLOATS, "wz": ZEROS}),
        (PAIR.format("<axis=-4>"), 17, {"w": FLOATS, "wz": ZEROS}),
        ("wd = DequantizeLinear<axis=0>(w, ws)", 17, {"w": codes(8, 4, 1, 1)}),
        (
            "wd = DequantizeLinear<axis=0>(w, ws, wz)",
            17,
            {"w": codes(8, 4, 1, 1, dtype=np.uint8), "wz": np.full(8, 128, np.uint8)},
        ),
        (
            "c = Clip(w, a, b)  wd = DequantizeLinear<axis=0>(c, ws, wz)",
            17,
            {"w": codes(8, 4, 1, 1), "wz": ZEROS, "a": np.int8(-7), "b": np.int8(7)},
        ),
        ("wd = DequantizeLinear<axis=0>(w, ws)", 21, {"w": (codes(8, 4, 1, 1) // 16).astype(ml_dtypes.int4)}),
        (
            "t = DequantizeLinear<axis=3>(w, ws, wz)  wd = Transpose<perm=[3,2,0,1]>(t)",
            17,
            {"w": codes(1, 1, 4, 8), "wz": ZEROS},
        ),
        (
            "t = DequantizeLinear<axis=0>(w, ws, wz)  wd = Reshape(t, to)",
            17,
            {"w": codes(8, 4), "wz": ZEROS, "to": np.array([8, 4, 1, 1])},
        ),
    ],
)
def test_trained_weight_scales_are_kept(text, opset, constants):
    source = layer(text, opset, ws=STEPS, **constants)
    result = converted(source)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)
    np.testing.assert_array_equal(scales_at(result, "y")[1], STEPS)


@pytest.mark.parametrize(
    ("text", "opset", "constants"),
    [
        (
            "wd = DequantizeLinear(w, ws, wz)",
            17,
            {"w": codes(8, 4, 1, 1, dtype=np.uint8), "ws": 0.01, "wz": np.uint8(60)},
        ),
        (
            "wd = DequantizeLinear<axis=0>(w, ws, wz)",
            17,
            {"w": codes(8, 4, 1, 1), "ws": STEPS, "wz": codes(8)},
        ),
        ("wd = DequantizeLinear<axis=1>(w, ws)", 17, {"w": codes(8, 4, 1, 1), "ws": STEPS[:4]}),
        (
            "wd = DequantizeLinear<axis=0>(w, ws)",
            17,
            {"w": codes(8, 4, 1, 1), "ws": STEPS * [0, -1, 1, 1, 1, 1, 1, 1]},
        ),
        (
            "wd = DequantizeLinear<axis=0>(w, ws)",
            21,
            {"w": codes(8, 4, 1, 1, dtype=np.int16), "ws": STEPS / 200},
        ),
        (
            "wd = DequantizeLinear<axis=1, block_size=2>(w, ws)",
            21,
            {"w": codes(8, 4, 1, 1), "ws": np.abs(normal(8, 2, 1, 1)) / 99},
        ),
        ("wd = Identity(w)", 17, {"w": FLOATS}),
    ],
)
def test_other_weights_are_quantized_by_output_channel(text, opset, constants):
    source = layer(text, opset, **constants)
    result = converted(source)
    assert sqnr(run(source), run(result)) > 40
    assert scales_at(result, "y")[1].shape == (8,)


@pytest.mark.parametrize(
    ("attribute", "opset", "zero"),
    [("", 10, ZEROS), ("", 17, ZEROS), ("<axis=2>", 17, ZEROS), ("<axis=0>", 17, np.int8(0))],
)
def test_a_missing_or_impossible_axis_is_repaired(attribute, opset, zero):
    meant = layer(PAIR.format("<axis=0>"), w=FLOATS, ws=STEPS, wz=ZEROS)
    result = converted(layer(PAIR.format(attribute), opset, w=FLOATS, ws=STEPS, wz=zero))
    np.testing.assert_allclose(run(result), run(meant), atol=1e-5)


def test_scales_that_fit_no_axis_are_refused():
    with pytest.raises(InputError, match=r"'wq' has 5 scales for a tensor of \[8, 4, 1, 1\]"):
        converted(layer(PAIR.format(""), w=FLOATS, ws=STEPS[:5], wz=ZEROS[:5]))


@pytest.mark.parametrize("bad", [0, np.nan, np.inf])
def test_an_unusable_scale_on_float_weights_is_replaced(bad):
    result = converted(
        layer(PAIR.format("<axis=0>"), w=FLOATS, ws=np.r_[bad, STEPS[1:]].astype(np.float32), wz=ZEROS)
    )
    assert sqnr(run(layer("wd = Identity(w)", w=FLOATS)), run(result)) > 30
    np.testing.assert_array_equal(scales_at(result, "y")[1][1:], STEPS[1:])


def test_integer_weights_with_no_finite_scale_are_refused():
    with pytest.raises(InputError, match=r"'wd'.*weights are lost"):
        converted(layer("wd = DequantizeLinear(w, ws)", w=codes(8, 4, 1, 1), ws=np.nan))


def test_an_int32_bias_becomes_float(tmp_path):
    text = "wd = DequantizeLinear<axis=0>(w, ws)  bd = DequantizeLinear<axis=0>(b, bs)  y = Conv(d, wd, bd)"
    source = layer(
        text, w=codes(8, 4, 1, 1), ws=STEPS, b=np.arange(8, dtype=np.int32) * 999, bs=STEPS * np.float32(0.03)
    )
    result, manifest = built(source, tmp_path, samples=0)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)
    assert scales_at(result, "y")[2] is None
    assert [(change.name, change.kind) for change in manifest.changes] == [("dequantize_constants", "exact")]


@pytest.mark.parametrize(
    ("product", "shape", "axis"),
    [
        ("y = MatMul(d, wd)", (4, 8), 1),
        ("y = Gemm<transB=1>(d, wd)", (8, 4), 0),
        ("t = Transpose(wd)  y = MatMul(d, t)", (8, 4), 0),
    ],
)
def test_matrix_products_keep_their_scales(product, shape, axis):
    text = f"wd = DequantizeLinear<axis={axis}>(w, ws)  {product}"
    source = layer(text, shapes="(float[3,4] x) => (float[3,8] y)", w=codes(*shape), ws=STEPS)
    result = converted(source)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)
    np.testing.assert_array_equal(scales_at(result, "y")[1], STEPS)


def test_fake_quantize_with_unfolded_batch_norm_keeps_its_integers():
    text = f"{PAIR.format('<axis=0>')}  c = Conv(d, wd)  u = Div(c, factor) "
    text += "y = BatchNormalization(u, g, b, m, v)"
    statistics = {
        "g": normal(8),
        "b": normal(8, seed=1),
        "m": normal(8, seed=2),
        "v": np.abs(normal(8, seed=3)),
    }
    source = layer(text, w=FLOATS, ws=STEPS, wz=ZEROS, factor=normal(1, 8, 1, 1), **statistics)
    result = converted(source)
    assert set(ops(result)) == {"QuantizeLinear", "DequantizeLinear", "Conv"}
    assert sqnr(run(source), run(result)) > 100


RUN_TIME_WEIGHTS = """low = ReduceMin<axes={0}, keepdims=0>(w)  high = ReduceMax<axes={0}, keepdims=0>(w)
    a = Div(low, least)  b = Div(high, most)  ws = Max(a, b)
    n = Shape(ws)  wz = ConstantOfShape<value=int8[1] {{0}}>(n)"""


@pytest.mark.parametrize(("axes", "repaired"), [([1, 2, 3], False), ([0, 1, 2], True)])
def test_scales_computed_from_the_weights_are_folded(axes, repaired, tmp_path):
    def source(axes):
        return layer(
            f"{RUN_TIME_WEIGHTS.format(axes)}  {PAIR.format('<axis=0>')}", w=FLOATS, least=-127.0, most=127.0
        )

    result, manifest = built(source(axes), tmp_path, samples=0)
    np.testing.assert_allclose(run(result), run(source([1, 2, 3])), atol=1e-5)
    assert ("repair_scale_reductions" in change_names(manifest)) == repaired
    assert int8_layers(result) == ["y"]


def test_a_missing_axis_on_a_square_kernel_is_found_from_the_weights():
    weights = normal(4, 4, 3, 3) * np.array([1, 0.1, 3, 0.5], np.float32).reshape(4, 1, 1, 1)
    constants = {"w": weights, "ws": np.abs(weights).max(axis=(1, 2, 3)) / 127, "wz": ZEROS[:4]}
    shapes = "(float[1,4,6,6] x) => (float[1,4,4,4] y)"
    meant, written = (layer(PAIR.format(axis), shapes=shapes, **constants) for axis in ("<axis=0>", ""))
    np.testing.assert_allclose(run(converted(written)), run(meant), atol=1e-4)


def test_a_zero_scale_on_unsigned_weights_keeps_the_negative_ones():
    result = converted(layer(PAIR.format(""), w=FLOATS, ws=0.0, wz=np.uint8(0)))
    assert sqnr(run(layer("wd = Identity(w)", w=FLOATS)), run(result)) > 35
