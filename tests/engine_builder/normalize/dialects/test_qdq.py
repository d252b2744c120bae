"""Q/DQ with constant scales, in each spelling."""

import ml_dtypes
import numpy as np
import pytest

from engine_builder.ir.load import to_graph
from engine_builder.normalize.dialects.reference import with_safe_kernels
from quantrt.errors import InputError
from tests.graphs import (
    ROUNDS_FP16,
    built,
    change_names,
    codes,
    converted,
    int8_layers,
    lifted,
    model_of,
    normal,
    ops,
    run,
    scales_at,
    sqnr,
)

HEAD = "g (float[1,4,6,6] x) => (float[1,8,6,6] y)"
WEIGHTS = {"w": codes(8, 4, 1, 1), "ws": np.linspace(0.01, 0.02, 8), "wz": np.zeros(8, np.int8)}
CONV = "wd = DequantizeLinear<axis=0>(w, ws, wz)  y = Conv(d, wd)"
PAIR = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"


def conv_after(text, opset=17, head=HEAD, **constants):
    return model_of(f"{head} {{ {text}  {CONV} }}", opset, **{**WEIGHTS, **constants})


@pytest.mark.parametrize(
    ("text", "zero"),
    [
        (PAIR, np.int8(0)),
        (PAIR, np.uint8(128)),
        ("q = QuantizeLinear(x, s, z)  c = Cast<to=2>(q)  d = DequantizeLinear(c, s, z)", np.uint8(128)),
        (
            "q = com.microsoft.QuantizeLinear(x, s, z)  d = com.microsoft.DequantizeLinear(q, s, z)",
            np.int8(0),
        ),
        (
            "t = Identity(s)  u = Cast<to=3>(z)  q = QuantizeLinear(x, t, u)  d = DequantizeLinear(q, t, u)",
            np.int32(0),
        ),
        (
            "q = QuantizeLinear(x, s, z)  t = Transpose<perm=[0,1,3,2]>(q)  d = DequantizeLinear(t, s, z)",
            np.uint8(128),
        ),
        (
            "q = QuantizeLinear(x, s, z)  p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(q) "
            "d = DequantizeLinear(p, s, z)",
            np.uint8(128),
        ),
    ],
)
def test_a_range_that_fits_int8_keeps_its_scale_and_its_outputs(text, zero):
    source = conv_after(text, s=0.01, z=zero)
    result = converted(source)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)
    activation, weights = scales_at(result, "y")
    assert activation == np.float32(0.01)
    np.testing.assert_array_equal(weights, WEIGHTS["ws"].astype(np.float32))


@pytest.mark.parametrize(("low", "high", "zero"), [(0, 127, 56), (0, 15, 0), (120, 135, 128)])
def test_a_range_reduced_by_clip_stays_exact(low, high, zero):
    text = "q = QuantizeLinear(x, s, z)  c = Clip(q, low, high)  d = DequantizeLinear(c, s, z)"
    source = conv_after(text, s=[0.02], z=[np.uint8(zero)], low=np.uint8(low), high=np.uint8(high))
    result = converted(source)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)
    assert scales_at(result, "y")[0].shape == ()


@pytest.mark.parametrize(
    ("text", "zero", "opset"),
    [
        (PAIR, np.uint8(0), 17),
        (PAIR, np.int8(-128), 17),
        (PAIR, np.uint8(77), 17),
        (PAIR, np.int8(100), 17),
        ("q = QuantizeLinear(x, s)  d = DequantizeLinear(q, s)", np.uint8(0), 17),
        ("q = QuantizeLinear<output_dtype=2>(x, s)  d = DequantizeLinear(q, s)", np.uint8(0), 21),
    ],
)
def test_an_asymmetric_range_keeps_its_saturation(text, zero, opset):
    # The range covers so little of the input that losing either limit would leave under 10 dB.
    source = conv_after(text, opset, s=0.004, z=zero)
    assert sqnr(run(source), run(converted(source))) > 38


def test_the_relu_that_a_range_stood_in_for_comes_back(tmp_path):
    result, manifest = built(conv_after(PAIR, s=6 / 255, z=np.uint8(0)), tmp_path, samples=0)
    assert ops(result)[0] == "Relu"
    kinds = {change.name: change.kind for change in manifest.changes}
    assert (kinds["restore_activations"], kinds["recentre_ranges"]) == ("exact", "lossy")
    assert all(change.output_sqnr_db > 25 for change in manifest.changes)


def test_the_float_graph_keeps_the_upper_limit_of_a_relu6():
    feeds = {"x": normal(1, 4, 6, 6, spread=8)}
    source = conv_after(PAIR, s=6 / 255, z=np.uint8(0))
    assert sqnr(run(source, feeds), run(lifted(source).graph, feeds)) > 45


def test_a_reduced_range_is_found_from_data(tmp_path):
    source = conv_after(PAIR, s=0.07, z=np.uint8(64))
    result, _ = built(source, tmp_path, recovery=False)
    assert scales_at(result, "y")[0] == np.float32(0.07)
    np.testing.assert_allclose(run(result), run(source), atol=1e-5)


@pytest.mark.parametrize("zero", [np.int16(0), np.uint16(30000)])
def test_sixteen_bits(zero):
    source = conv_after(PAIR, 21, s=1e-4, z=zero)
    assert sqnr(run(source), run(converted(source))) > 35


def test_scales_by_channel_on_an_activation():
    text = "q = QuantizeLinear<axis=1>(x, s, z)  d = DequantizeLinear<axis=1>(q, s, z)"
    source = conv_after(text, s=[0.02, 0.03, 0.02, 0.025], z=np.zeros(4, np.uint8))
    assert sqnr(run(source), run(converted(source))) > 28


def test_a_dq_with_another_scale_than_its_q():
    source = conv_after(
        "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, t, u)",
        s=0.03,
        z=np.int8(0),
        t=0.05,
        u=np.int8(3),
    )
    assert sqnr(run(source), run(converted(source))) > 35


def test_padding_and_concat_on_integers():
    text = """q = QuantizeLinear(x, s, z)  p = Pad(q, pads, fill)  c = Concat<axis=2>(p, p)
              d = DequantizeLinear(c, s, z)"""
    pads = np.array([0, 0, 1, 1, 0, 0, 0, 1])
    head = "g (float[1,4,2,4] x) => (float[1,8,6,6] y)"
    source = conv_after(text, head=head, s=0.02, z=np.uint8(128), pads=pads, fill=np.uint8(40))
    np.testing.assert_allclose(run(converted(source)), run(source), atol=1e-5)


def test_one_tensor_keeps_two_scales():
    source = model_of(
        f"""{HEAD} {{ {PAIR}  r = QuantizeLinear(x, t, z)  e = DequantizeLinear(r, t, z)
            wd = DequantizeLinear<axis=0>(w, ws, wz)  a = Conv(d, wd)  b = Conv(e, wd)  y = Mul(a, b) }}""",
        **WEIGHTS,
        s=0.01,
        t=0.05,
        z=np.int8(0),
    )
    result = converted(source)
    assert [scales_at(result, name)[0] for name in "ab"] == [np.float32(0.01), np.float32(0.05)]
    np.testing.assert_allclose(run(result), run(source), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "zero"), [("int8", np.int8(-20)), ("uint8", np.uint8(128)), ("int8", np.int8(0))]
)
def test_integer_inputs_and_outputs_keep_their_type(kind, zero, tmp_path):
    source = model_of(
        f"""g ({kind}[1,6,6,4] x) => ({kind}[1,288] y) {{
            t = Transpose<perm=[0,3,1,2]>(x)  d = DequantizeLinear(t, s, z)
            wd = DequantizeLinear<axis=0>(w, ws, wz)  c = Conv(d, wd)
            q = QuantizeLinear(c, out, z)  y = Flatten(q) }}""",
        **WEIGHTS,
        s=0.02,
        out=0.1,
        z=zero,
    )
    result, manifest = built(source, tmp_path / "first", samples=0)
    assert np.abs(run(result) - run(source)).max() <= 1
    assert (manifest.inputs[0].dtype, manifest.outputs[0].dtype) == (kind, kind)
    assert (manifest.outputs[0].scale, manifest.outputs[0].zero_point) == (pytest.approx(0.1), zero)
    assert ops(result)[0] in ("Cast", "DequantizeLinear")  # TensorRT transposes no uint8.
    again, second = built(result, tmp_path / "second", samples=0)
    assert second.outputs == manifest.outputs
    assert ops(again) == ops(result)
    np.testing.assert_array_equal(run(again), run(result))


@pytest.mark.parametrize("scale", [0.0, np.nan, np.inf])
def test_an_unusable_activation_scale_is_measured_or_refused(scale, tmp_path):
    source = conv_after(PAIR, s=scale, z=np.int8(0))
    with pytest.raises(InputError, match=r"'q'.*zero or not finite(.|\n)*--calib"):
        converted(source)
    result, _ = built(source, tmp_path)
    assert sqnr(run(conv_after("d = Identity(x)")), run(result)) > 35


def test_a_negative_scale():
    source = conv_after(PAIR, s=-0.03, z=np.int8(0))
    assert sqnr(run(source), run(converted(source))) > 35


def test_fp16_graph_behind_fp16_inputs_and_outputs(tmp_path):
    head = "g (float16[1,4,6,6] x) => (float16[1,8,6,6] y)"
    source = conv_after(PAIR, 19, head, s=np.float16(0.03), z=np.int8(0), ws=WEIGHTS["ws"].astype(np.float16))
    result, manifest = built(source, tmp_path, samples=0)
    assert sqnr(run(with_safe_kernels(to_graph(source))), run(result)) > 40
    assert manifest.output_sqnr_db > 40
    if ROUNDS_FP16:
        assert sqnr(run(source), run(with_safe_kernels(to_graph(source)))) > 40
    assert (manifest.inputs[0].dtype, manifest.outputs[0].dtype) == ("float16", "float16")
    assert "widen_half_precision" in change_names(manifest)


def test_fp8_is_refused_by_name():
    with pytest.raises(InputError, match=r"'q'.*FP8"):
        converted(conv_after(PAIR, 19, s=0.1, z=np.zeros((), ml_dtypes.float8_e4m3fn)))


def test_qdq_in_a_local_function():
    source = model_of(
        f"""{HEAD} {{ d = local.Fake(x, s, z)  {CONV} }}
        <domain: "local", opset_import: ["" : 17]>
        Fake (x, s, z) => (d) {{ {PAIR} }}""",
        **WEIGHTS,
        s=0.02,
        z=np.int8(0),
    )
    np.testing.assert_allclose(run(converted(source)), run(source), atol=1e-5)


BRANCHES = """r = ReduceSum<keepdims=0>(x)  c = Greater(r, s)
    b = If(c) <then_branch = t () => (float[1,4,6,6] d2) {{ {} }},
               else_branch = e () => (float[1,4,6,6] n) {{ n = Mul(x, s) }}>
    q = QuantizeLinear(b, s, z)  d = DequantizeLinear(q, s, z)"""


def test_qdq_inside_if_is_refused_by_name():
    inner = "[inner] q2 = QuantizeLinear(x, s, z)  d2 = DequantizeLinear(q2, s, z)"
    with pytest.raises(InputError, match="'inner' is inside If 'b'"):
        converted(conv_after(BRANCHES.format(inner), s=0.02, z=np.int8(0)))


@pytest.mark.parametrize("opset", [11, 17, 21])
def test_a_float_if_is_kept(opset):
    text = BRANCHES.format("d2 = Relu(x)")
    source = conv_after(text, opset, s=0.02, z=np.int8(0), ws=0.01, wz=np.int8(0))
    if opset < 13:
        source.graph.node[-2].ClearField("attribute")
    result = converted(source)
    for sign in (1, -1):
        feeds = {"x": sign * normal(1, 4, 6, 6)}
        np.testing.assert_allclose(run(result, feeds), run(source, feeds), atol=1e-5)
    assert int8_layers(result) == ["y"]


@pytest.mark.parametrize(("bits", "narrow"), [(8, 0), (8, 1), (4, 0)])
def test_leftover_fake_quant(bits, narrow):
    node = f"d = local.FakeQuantWithMinMaxVars<num_bits={bits}, narrow_range={narrow}>(x, low, high)"
    x, steps = normal(1, 4, 6, 6), 2**bits - 1 - narrow
    scale = 2.5 / steps
    low = -np.floor(1 / scale + 0.5) * scale  # Nudged so that zero is a code.
    wanted = np.round(x.clip(low, low + steps * scale) / scale) * scale
    result = converted(conv_after(node, low=-1.0, high=1.5))
    assert (
        sqnr(run(conv_after("d = Identity(x)"), {"x": wanted.astype(np.float32)}), run(result, {"x": x})) > 38
    )


def test_an_operator_with_no_qdq_form_is_refused_by_name():
    with pytest.raises(InputError, match="QAttention 'd'"):
        converted(conv_after("d = com.microsoft.QAttention(x)"))


@pytest.mark.parametrize("samples", [0, 16])
@pytest.mark.parametrize("tail", ["y = Identity(e)", "y = Add(e, e)"])
def test_a_dropped_pair_leaves_its_limits_where_they_act(tail, samples, tmp_path):
    text = f"""{HEAD} {{ {PAIR}  wd = DequantizeLinear<axis=0>(w, ws, wz)  c = Conv(d, wd)
        r = QuantizeLinear(c, t, z)  e = DequantizeLinear(r, t, z)  {tail} }}"""
    source = model_of(text, **WEIGHTS, s=0.03, t=1 / 127, z=np.int8(0))
    assert sqnr(run(source), run(built(source, tmp_path, samples)[0])) > 45


@pytest.mark.parametrize(
    ("scales", "zeros"), [([0.03] * 4, [0, 128, 0, 128]), ([0.002, 0.02, 0.004, 0.01], [0] * 4)]
)
def test_each_channel_keeps_its_own_limits(scales, zeros):
    text = "q = QuantizeLinear<axis=1>(x, s, z)  d = DequantizeLinear<axis=1>(q, s, z)"
    source = conv_after(text, s=scales, z=np.array(zeros, np.uint8))
    assert sqnr(run(source), run(converted(source))) > 25


def test_an_int8_input_with_scales_by_channel():
    head = "g (int8[1,4,6,6] x) => (float[1,8,6,6] y)"
    source = conv_after("d = DequantizeLinear<axis=1>(x, s)", head=head, s=[0.02, 0.03, 0.02, 0.025])
    assert sqnr(run(source), run(converted(source))) > 38


def test_integers_used_as_indexes_stay_integers():
    text = f"i = Cast<to=7>(x)  t = Gather(table, i)  {PAIR.replace('(x,', '(t,')}"
    head = "g (uint8[1,4,6,6] x) => (float[1,8,6,6] y)"
    source = conv_after(text, head=head, table=normal(256), s=0.03, z=np.int8(0))
    np.testing.assert_allclose(run(converted(source)), run(source), atol=1e-5)


def test_a_result_far_from_its_source_comes_with_a_warning(tmp_path, capsys):
    built(conv_after(PAIR, 21, s=0.05, z=np.int16(0)), tmp_path, samples=0)
    assert "outputs are only" in capsys.readouterr().err
