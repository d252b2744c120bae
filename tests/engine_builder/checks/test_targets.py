import pytest

from engine_builder.checks.targets import LIMITS, Target, parse_target
from quantrt.errors import InputError
from tests.engine_builder.inspection.graphs import ACTIVATION, conv, found, inspected, model, pair

B, X, F, W = "blocked", "silently_wrong", "runs_in_float", "warning"
TARGETS = ("jetpack4.4", "jetpack4.6", "trt8.5", "trt8.6", "jetpack6", "jetpack7", "trt11", "rtx", "portable")
HALF = model(f"{pair('y', 'x', 's_half, z')}", 19, "float16[1,4,8,8] x", "float16")
LAYER_NORM = model("y = LayerNormalization(x, b)", 17)
NON_ZERO = "i = NonZero(x) y = Cast<to=1>(i)"

# The severity on each of TARGETS.
DIFFERENCES = [
    ("asymmetric", conv(pair("a", "x", "s, z5")), [X, B, B, B, B, B, B, B, B]),
    ("runtime_scale", f"t = ReduceMax<keepdims=0>(x) {pair('y', 'x', 't, z')}", [B, B, B, B, B, F, F, F, B]),
    ("computed_parameter", f"t = Identity(s) {pair('y', 'x', 't, z')}", [B, B, B, B, B, F, 0, 0, B]),
    ("computed_parameter", f"t = Cast<to=1>(s_half) {pair('y', 'x', 't, z')}", [B, B, 0, 0, 0, 0, 0, 0, B]),
    ("missing_zero_point", conv(weights="k = DequantizeLinear(w_int8, s)"), [B, B, B, B, 0, 0, 0, 0, B]),
    ("missing_axis", conv(weights=pair("k", "w_square", "s4, z4")), [X, X, X, X, X, X, 0, 0, X]),
    ("scale_count", conv(weights=pair("k", "w", "s8, z8")), [0, 0, 0, 0, 0, 0, B, B, B]),
    ("scale_type", HALF, [B, B, B, B, 0, 0, 0, 0, B]),
    ("stored_int8", conv(weights="k = DequantizeLinear(w_int8, s, z)"), [W, W, W, W, W, W, 0, 0, W]),
    ("uint8_tensor", conv(weights="k = DequantizeLinear(w_uint8, s, u)"), [X, X, X, X, B, B, B, B, B]),
    ("one_element_scale", conv(pair("a", "x", "s_list, z_list")), [W, W, W, W, W, W, F, F, F]),
    (
        "between_pair",
        conv("q = QuantizeLinear(x, s, z) t = Transpose<perm=[0,1,3,2]>(q) a = DequantizeLinear(t, s, z)"),
        [W, W, W, W, W, W, 0, 0, W],
    ),
    (
        "conv_transpose",
        f"{ACTIVATION} {pair('k', 'w_square', 's4, z4', '<axis=1>')} y = ConvTranspose(a, k)",
        [X, X, W, W, W, W, W, F, X],
    ),
    ("unsupported_operator", LAYER_NORM, [B, B, B, 0, 0, 0, 0, 0, 0]),
    ("unsupported_operator", NON_ZERO, [B, B, 0, 0, 0, 0, 0, B, 0]),
    ("not_everywhere", NON_ZERO, [0, 0, 0, 0, 0, 0, 0, 0, W]),
    ("unsupported_setting", 'y = Resize<mode="cubic">(x, , doubled)', [B, B, 0, 0, 0, 0, 0, 0, 0]),
    ("tensor_type", model("y = Cast<to=1>(x)", inputs="uint8[1,4] x"), [B, B, 0, 0, 0, 0, 0, 0, 0]),
    ("plugin", "y = custom.EfficientNMS_TRT(x)", [W, W, W, W, W, W, W, 0, W]),
    ("opset", model("y = Relu(x)", 19), [W, W, W, W, 0, 0, 0, 0, W]),
    ("emulated_qdq", conv(), [W, 0, 0, 0, 0, 0, 0, 0, 0]),
    ("no_int8_hardware", conv(), [W, W, 0, 0, 0, 0, 0, 0, 0]),
]


@pytest.mark.parametrize(("code", "graph", "severities"), DIFFERENCES, ids=[case[0] for case in DIFFERENCES])
def test_targets_differ(tmp_path, code, graph, severities):
    assert [found(inspected(tmp_path, graph, target)).get(code, 0) for target in TARGETS] == severities


@pytest.mark.parametrize("target", Target)
def test_every_target_runs_the_portable_form_in_int8(tmp_path, target):
    report = inspected(tmp_path, conv(), parse_target(target.value))

    assert (report.target, report.verdict, report.coverage.int8_layers) == (target, "ok", 1)
    assert report.evidence == LIMITS[target].evidence


@pytest.mark.parametrize(
    ("spelling", "target"),
    [
        ("JetPack 6.1", "jetpack6"),
        ("jetpack6.0", "trt8.6"),
        ("jp5.1.2", "jetpack5"),
        ("jetpack4.5", "jetpack4.4"),
        ("TensorRT-10.3", "trt10"),
        ("trt10.x", "trt10"),
        ("trt8.2.1", "jetpack4.6"),
        ("tensorrt_rtx", "rtx"),
    ],
)
def test_a_release_is_read_as_the_target_that_covers_it(spelling, target):
    assert parse_target(spelling) == target


@pytest.mark.parametrize("spelling", ["trt8", "jetpack4", "jetpack3.3", "trt100", "orin", ""])
def test_an_ambiguous_or_unknown_target_is_refused_with_the_choices(spelling):
    with pytest.raises(InputError, match=r"jetpack4\.4, .* rtx"):
        parse_target(spelling)
