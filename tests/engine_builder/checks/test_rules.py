"""Each fault beside a near miss that TensorRT-RTX runs as written."""

import pytest

from tests.engine_builder.inspection.graphs import (
    ACTIVATION,
    INPUT,
    WEIGHTS,
    behind_dq,
    conv,
    found,
    inspected,
    model,
    pair,
)

BLOCKED, WRONG, FLOAT, WARNING = "blocked", "silently_wrong", "runs_in_float", "warning"
BYTES = "uint8[1,4,8,8] x"
TF_RESIZE = """y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{}">
    (x, doubled, doubled)"""


def coded(coding, attributes=""):
    return conv(pair("a", "x", coding, attributes))


def weighted(*arguments):
    return conv(weights=pair("k", *arguments))


def scaled_by(operator):
    return f"scale = {operator} {coded('scale, z')}"


def cast_between(coding, to):
    return conv(f"q = QuantizeLinear(x, {coding}) c = Cast<to={to}>(q) a = DequantizeLinear(c, {coding})")


def product(axis):
    return f"{ACTIVATION} {pair('k', 'm', 's8, z8', f'<axis={axis}>')} y = MatMul(a, k)"


def branches(outside, inside):
    branch = "{0} () => (float[1,8,8,8] {0}_y) {{ {1} {0}_y = Conv(a, k) }}"
    arms = f"then_branch={branch.format('yes', inside)}, else_branch={branch.format('no', inside)}"
    return model(f"{outside} y = If<{arms}>(c)", inputs=f"{INPUT}, bool c")


def top(k):
    return model(f"y, i = TopK(x, {k})", inputs="float[1,5000] x")


def resize(attributes):
    return model(f'y = Resize<mode="linear"{attributes}>(x, , doubled)', 19)


def reduced(axes):
    return conv(
        weights=f"m1 = ReduceMax<axes={axes}, keepdims=0>(w) scale = Abs(m1)"
        + pair("k", "w", "scale, z8", "<axis=0>")
    )


STORED = conv(weights="k = DequantizeLinear(w_int8, s, z)")
MOVED_KERNEL = pair("t", "w_hwio", "s8, z8", "<axis=3>") + "k = Transpose<perm=[3,2,0,1]>(t)"
TRANSPOSED = f"{WEIGHTS} {ACTIVATION} h = Conv(a, k) {pair('g', 'h')} y = ConvTranspose(g, {{}})"

# code, severity, a node that is named, the faulty graph, the near miss
CASES = [
    ("runtime_scale", BLOCKED, "y", scaled_by("ReduceMax<keepdims=0>(x)"), scaled_by("Mul(s, one)")),
    ("computed_parameter", BLOCKED, "y", scaled_by("ReduceMax<keepdims=0>(s4)"), scaled_by("Identity(s)")),
    (
        "runtime_zero_point",
        BLOCKED,
        "a_q",
        f"low = ReduceMin<keepdims=0>(x) zp = Cast<to=3>(low) {coded('s, zp')}",
        f"zp = Identity(z) {coded('s, zp')}",
    ),
    ("asymmetric", BLOCKED, "a_q", coded("s, z5"), conv()),
    (
        "asymmetric",
        BLOCKED,
        "a",
        f"zp = Identity(z5) {coded('s, zp')}",
        f"zp = Cast<to=3>(u) {coded('s, zp')}",
    ),
    ("bad_scale", BLOCKED, "a_q", coded("zero, z"), conv()),
    ("bad_scale", BLOCKED, "k", weighted("w", "s8_dead, z8", "<axis=0>"), conv()),
    ("bad_scale", WRONG, "a_q", coded("endless, z"), conv()),
    ("tiny_scale", WARNING, "a_q", coded("tiny, z"), weighted("w", "tiny, z")),
    ("scale_count", BLOCKED, "k_q", weighted("w", "s8, z8"), weighted("w", "s8, z8", "<axis=-4>")),
    ("scale_count", BLOCKED, "k_q", weighted("w", "s8, z8", "<axis=7>"), weighted("w", "s, z", "<axis=7>")),
    ("scale_reduction", BLOCKED, "k_q", reduced([0, 2, 3]), conv()),
    ("zero_point_count", BLOCKED, "k_q", weighted("w", "s8, z", "<axis=0>"), coded("s, z_list")),
    (
        "scales_differ",
        WARNING,
        "a",
        conv("q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s2, z)"),
        conv(),
    ),
    ("uint8_codes", WRONG, "a_q", coded("s, u"), conv()),
    ("uint8_codes", WRONG, "a_q", coded("s"), conv(weights="k = DequantizeLinear(w_int8, s)")),
    ("uint8_tensor", BLOCKED, "k", conv(weights="k = DequantizeLinear(w_uint8, s, u)"), STORED),
    ("uint8_tensor", BLOCKED, "c", cast_between("s, u", 2), cast_between("s, z", 3)),
    (
        "uint8_tensor",
        BLOCKED,
        "t",
        model("t = Transpose(x) y = Cast<to=1>(t)", inputs=BYTES),
        model("t = Cast<to=1>(x) y = Transpose(t)", inputs=BYTES),
    ),
    (
        "int32_bias",
        BLOCKED,
        "bias",
        f"{ACTIVATION} {WEIGHTS} bias = DequantizeLinear(b_int32, s, z_long) y = Conv(a, k, bias)",
        f"{ACTIVATION} {WEIGHTS} {pair('bias', 'b')} y = Conv(a, k, bias)",
    ),
    ("code_type", BLOCKED, "a_q", model(coded("s, z_short"), 21), model(conv(), 21)),
    (
        "tensor_type",
        BLOCKED,
        "c",
        "c = Cast<to=5>(x) y = Cast<to=1>(c)",
        "c = Cast<to=6>(x) y = Cast<to=1>(c)",
    ),
    (
        "int8_constant",
        BLOCKED,
        "c",
        conv(weights="c = Clip(w_int8, z, z5) k = DequantizeLinear(c, s, z)"),
        conv(weights="q = QuantizeLinear(w, s, z) c = Clip(q, z, z5) k = DequantizeLinear(c, s, z)"),
    ),
    ("mixed_floats", BLOCKED, "y", "y = Conv(x, w, b_half)", "c = Cast<to=1>(b_half) y = Conv(x, w, c)"),
    ("one_element_scale", FLOAT, "y", coded("s_list, z_list"), weighted("w", "s_list, z_list")),
    ("per_channel_activation", FLOAT, "y", coded("s4, z4", "<axis=1>"), conv()),
    ("weight_axis", FLOAT, "y", weighted("w", "s4, z4", "<axis=1>"), conv(weights=MOVED_KERNEL)),
    ("weight_axis", FLOAT, "y", product(0), product(1)),
    ("float_weights", FLOAT, "y", f"{ACTIVATION} y = Conv(a, w)", "y = Conv(x, w)"),
    ("float_activation", FLOAT, "y", behind_dq("Relu(d)"), behind_dq("MaxPool<kernel_shape=[2,2]>(d)")),
    ("float_activation", FLOAT, "y", behind_dq("Resize(d, , doubled)"), behind_dq("Mul(d, s)")),
    ("float_activation", FLOAT, "y", behind_dq("Pad(d, border, one)"), behind_dq("Pad(d, border, zero)")),
    (
        "float_activation",
        FLOAT,
        "y",
        pair("e", "x", "s2, z") + behind_dq("Concat<axis=2>(d, e)"),
        pair("e", "x") + behind_dq("Concat<axis=2>(d, e)"),
    ),
    ("one_operand", FLOAT, "y", f"{ACTIVATION} y = MatMul(a, x)", f"{ACTIVATION} y = MatMul(a, a)"),
    ("conv_transpose", FLOAT, "y", pair("t", "w") + TRANSPOSED.format("t"), TRANSPOSED.format("w")),
    ("no_int8_layer", FLOAT, "h", f"h = Conv(x, w) {pair('y', 'h')}", pair("y", "x")),
    (
        "not_int8",
        FLOAT,
        "y",
        model(conv("q = QuantizeLinear<output_dtype=17>(x, s) a = DequantizeLinear(q, s)"), 21),
        model(conv("q = QuantizeLinear<output_dtype=3>(x, s) a = DequantizeLinear(q, s)"), 21),
    ),
    ("outer_dequantize", FLOAT, None, branches(ACTIVATION + WEIGHTS, ""), conv()),
    (
        "control_flow",
        WARNING,
        None,
        branches("", ACTIVATION + WEIGHTS),
        branches("a = Relu(x) k = Abs(w)", ""),
    ),
    (
        "integer_operator",
        BLOCKED,
        "c",
        "q = QuantizeLinear(x, s, z) c = QLinearConv(q, s, z, w_int8, s, z, s, z) y = Cast<to=1>(c)",
        conv().replace(" QuantizeLinear", " com.microsoft.QuantizeLinear"),
    ),
    (
        "dynamic_quantization",
        BLOCKED,
        "q",
        "q, qs, qz = DynamicQuantizeLinear(x) c = ConvInteger(q, w_uint8, qz) y = Cast<to=1>(c)",
        conv(),
    ),
    ("fake_quant", BLOCKED, "y", "y = custom.FakeQuantWithMinMaxVars(x, zero, one)", pair("y", "x")),
    ("unsupported_operator", BLOCKED, "y", "y = Det(x)", "y = com.microsoft.Gelu(x)"),
    ("unsupported_setting", BLOCKED, "y", top("k_large"), top("k_small")),
    ("unsupported_setting", BLOCKED, "y", resize(", antialias=1"), resize("")),
    (
        "resize_mode",
        BLOCKED,
        "y",
        model(TF_RESIZE.format("floor"), 11),
        model(TF_RESIZE.format("round_prefer_floor"), 11),
    ),
    ("unused_node", BLOCKED, "spare", f"spare = Det(x) {conv()}", f"spare = Relu(x) {conv()}"),
    ("unit_scales", WARNING, "a_q", coded("one, z"), pair("e", "x") + conv(pair("a", "e", "one, z"))),
    ("shape_mismatch", BLOCKED, "y", "h = Conv(x, w) y = Conv(h, w)", "h = Conv(x, w_square) y = Conv(h, w)"),
]


@pytest.mark.parametrize(
    ("code", "severity", "node", "faulty", "near_miss"), CASES, ids=[c[0] for c in CASES]
)
def test_a_fault_is_found_and_its_near_miss_is_not(tmp_path, code, severity, node, faulty, near_miss):
    report = inspected(tmp_path, faulty)
    finding = next(f for f in report.findings if (f.code, f.severity) == (code, severity))
    assert node in finding.nodes if node else finding.nodes
    assert report.verdict == ("ok" if severity == WARNING else severity)

    assert found(inspected(tmp_path, near_miss)) == {}


def test_a_float_layer_may_share_the_dq_of_an_int8_layer(tmp_path):
    report = inspected(tmp_path, f"{ACTIVATION} {WEIGHTS} p = Conv(a, k) f = Conv(a, w) y = Add(p, f)")

    assert report.verdict == "ok"
    assert report.coverage.float_layers == {"f": "not_quantized"}


def test_a_dq_that_only_casts_an_int8_input_leaves_a_float_model_float(tmp_path):
    def verdict(scale):
        body = f"a = DequantizeLinear(x, {scale}, z) y = Conv(a, w)"
        return inspected(tmp_path, model(body, inputs="int8[1,4,8,8] x")).verdict

    assert (verdict("one"), verdict("s")) == ("ok", FLOAT)


def test_the_int8_share_counts_multiply_adds_and_conv_transpose(tmp_path):
    # 64 pixels times 32 weights in INT8; then 64 times 32 transposed, and 64 times 16, in float.
    body = f"{ACTIVATION} {WEIGHTS} h = Conv(a, k) t = ConvTranspose(h, w) y = Conv(t, w_square)"

    coverage = inspected(tmp_path, model(body, inputs="float[N,4,8,8] x")).coverage

    assert (coverage.int8_layers, coverage.layers, coverage.int8_multiply_add_share) == (1, 3, 0.4)
