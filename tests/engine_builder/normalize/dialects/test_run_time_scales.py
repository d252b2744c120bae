"""Scales that depend on the input: founding report 1, and dynamic quantization."""

import numpy as np
import pytest

from quantrt.errors import InputError
from quantrt.options import Method
from tests.graphs import (
    built,
    change_names,
    codes,
    converted,
    feeds_for,
    int8_layers,
    model_of,
    normal,
    run,
    scales_at,
    sqnr,
)

SIGNED = """low = ReduceMin<keepdims=0>(x)  high = ReduceMax<keepdims=0>(x)
    a = Div(low, least)  b = Div(high, most)
    s = Max(a, b)  q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"""
UNSIGNED = """high = ReduceMax<keepdims=0>(x)  s = Div(high, full)
    q = QuantizeLinear(x, s, u)  d = DequantizeLinear(q, s, u)"""
DYNAMIC = "q, s, p = DynamicQuantizeLinear(x)  d = DequantizeLinear(q, s, p)"
CONSTANTS = {"least": -128.0, "most": 127.0, "full": 255.0, "z": np.int8(0), "u": np.uint8(0)}


def conv_after(text):
    return model_of(
        f"g (float[N,4,16,16] x) => (float[N,8,16,16] y) {{ {text}  y = Conv(d, w) }}",
        w=normal(8, 4, 1, 1),
        **CONSTANTS,
    )


@pytest.mark.parametrize(
    "text",
    [
        SIGNED,
        UNSIGNED,
        DYNAMIC,
        SIGNED.replace("d = DequantizeLinear(q, s", "t = Max(a, b)  d = DequantizeLinear(q, t"),
    ],
)
def test_a_run_time_scale_is_frozen(text, tmp_path):
    source = conv_after(text)
    result, manifest = built(source, tmp_path)
    assert sqnr(run(source), run(result)) > 33
    assert int8_layers(result) == ["y"]
    assert "freeze_scales" in change_names(manifest)
    assert manifest.inputs[0].shape[0] == -1


def test_without_data_the_error_names_the_node_and_the_fix():
    with pytest.raises(InputError, match=r"scale of 'q': it is computed at run time(.|\n)*--calib"):
        converted(conv_after(SIGNED))


@pytest.mark.parametrize("method", list(Method))
@pytest.mark.parametrize(("count", "factor"), [(32, 3), (32, 1e4), (4, 50)])
def test_one_outlier_does_not_set_the_scale(method, count, factor, tmp_path):
    source = conv_after(SIGNED)
    samples = [feeds_for(source, seed) for seed in range(count)]
    usual = max(np.abs(feeds["x"]).max() for feeds in samples)
    samples[1]["x"] *= factor
    result, _ = built(source, tmp_path, samples, method=method)
    assert 0.5 * usual < 127 * scales_at(result, "y")[0] <= 1.001 * usual


# uint8 weights: ONNX Runtime's own uint8-by-int8 kernels are wrong on some CPUs.
WEIGHTS = {
    "w": codes(16, 8, dtype=np.uint8),
    "ws": np.linspace(0.01, 0.02, 8),
    "wz": np.full(8, 120, np.uint8),
    "b": normal(8),
}
QUANTIZE = "q, s, p = DynamicQuantizeLinear(x)"
PRODUCT = f"{QUANTIZE}  i = MatMulInteger(q, w, p, wz)  f = Cast<to=1>(i)"


@pytest.mark.parametrize(
    "text",
    [
        f"{PRODUCT}  m = Mul(s, ws)  y = Mul(f, m)",
        f"{PRODUCT}  m = Mul(ws, f)  y = Mul(m, s)",
        f"{QUANTIZE}  y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, p, wz, b)",
        f"{QUANTIZE}  i = MatMulInteger(q, w, p, wz)  m = Mul(s, ws)  e = Div(b, m)  k = Round(e) "
        "c = Cast<to=6>(k)  a = Add(i, c)  f = Cast<to=1>(a)  y = Mul(f, m)",
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        "q = QuantizeLinear(x, t, u)  i = MatMulInteger(q, w, u, wz)  f = Cast<to=1>(i)  y = Mul(f, ws)",
    ],
)
def test_integer_products(text, tmp_path):
    source = model_of(
        f"g (float[1,9,16] x) => (float[1,9,8] y) {{ {text} }}", **WEIGHTS, t=0.03, u=np.uint8(128)
    )
    result, manifest = built(source, tmp_path)
    assert sqnr(run(source), run(result)) > 33
    assert len(int8_layers(result)) == 1
    (expansion,) = (change for change in manifest.changes if change.name == "expand_integer_products")
    assert expansion.output_sqnr_db > 80


def test_a_product_of_two_dynamic_inputs(tmp_path):
    source = model_of(
        f"""g (float[1,9,16] x, float[1,16,5] k) => (float[1,9,5] y) {{
            {QUANTIZE}  r, t, o = DynamicQuantizeLinear(k)
            i = MatMulInteger(q, r, p, o)  f = Cast<to=1>(i)  m = Mul(s, t)  y = Mul(f, m) }}"""
    )
    result, _ = built(source, tmp_path)
    assert sqnr(run(source), run(result)) > 30
    assert len(int8_layers(result)) == 1


def test_a_product_that_is_never_rescaled_is_refused():
    source = model_of(f"g (float[1,9,16] x) => (float[1,9,8] f) {{ {PRODUCT} }}", **WEIGHTS)
    with pytest.raises(InputError, match=r"MatMulInteger 'i'.*not directly multiplied"):
        converted(source)
