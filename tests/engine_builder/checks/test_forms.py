"""Dialect names and the portable form, which `quantrt build` relies on."""

import pytest

from engine_builder.checks.dialect import name_dialects
from engine_builder.checks.portable import portable_form_problems
from engine_builder.ir.export import serialize
from engine_builder.ir.load import to_graph
from tests.engine_builder.inspection.graphs import ACTIVATION, WEIGHTS, conv, model, pair

QOPERATOR = """q = QuantizeLinear(x, s, z5) c = QLinearConv(q, s, z5, w_int8, s, z, s, z5)
    y = DequantizeLinear(c, s, z5)"""
PYTORCH = f"""q = QuantizeLinear(x, s, u) c = Cast<to=2>(q) a = DequantizeLinear(c, s, u) {WEIGHTS}
    bias = DequantizeLinear(b_int32, s, z_long) y = Conv(a, k, bias)"""
COMPUTED = f"t = Mul(s, one) {conv(pair('a', 'x', 't, z'))}"


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("y = Conv(x, w)", ["float"]),
        (conv(), ["symmetric int8 Q/DQ"]),
        (COMPUTED, ["symmetric int8 Q/DQ"]),
        (pair("e", "x") + conv(pair("a", "e", "s, z5")), ["asymmetric int8 Q/DQ"]),
        (f"{WEIGHTS} y = Conv(x, k)", ["symmetric int8 Q/DQ", "weights only"]),
        (
            f"t = ReduceMax<keepdims=0>(x) {pair('a', 'x', 't, z')} y = Conv(a, w)",
            ["Q/DQ with run-time scales", "activations only"],
        ),
        (PYTORCH, ["symmetric uint8 Q/DQ", "Cast between Q and DQ (PyTorch)", "int32 biases"]),
        (QOPERATOR, ["QOperator"]),
        ("q, t, p = DynamicQuantizeLinear(x) y = DequantizeLinear(q, t, p)", ["dynamic quantization"]),
        ("y = custom.FakeQuantWithMinMaxVars(x, zero, one)", ["TensorFlow FakeQuant nodes"]),
    ],
)
def test_dialects_are_named_and_the_graph_is_left_alone(body, names):
    graph = to_graph(model(body))
    before = serialize(graph)

    assert name_dialects(graph) == names
    assert serialize(graph) == before


@pytest.mark.parametrize(
    ("body", "node"),
    [
        (QOPERATOR, "c"),
        (PYTORCH, "bias"),
        (COMPUTED, "a_q"),
        (conv(pair("a", "x", "s, z_list")), "a_q"),
        (pair("y", "x", "s_list, z_list"), "y_q"),
        (pair("y", "x", "s4, z4", "<axis=1>"), "y_q"),
        (conv(weights="k = DequantizeLinear(w_int8, s, z)"), "k"),
        (conv(weights=pair("k", "w", "s4, z4", "<axis=1>")), "y"),
        (conv("q = QuantizeLinear(x, s, z) t = Identity(q) a = DequantizeLinear(t, s, z)"), "t"),
        (conv("q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s2, z)"), "a"),
        (conv().replace(" QuantizeLinear", " com.microsoft.QuantizeLinear"), "a_q"),
        (f"{ACTIVATION} {WEIGHTS} {pair('bias', 'b')} y = Conv(a, k, bias)", "y"),
        (f"{ACTIVATION} {pair('k', 'w_square', 's4, z4', '<axis=1>')} y = ConvTranspose(a, k)", "y"),
    ],
)
def test_a_departure_from_the_portable_form_names_its_node(body, node):
    assert f"'{node}'" in " ".join(portable_form_problems(to_graph(model(body))))


@pytest.mark.parametrize(
    "body",
    [
        conv(),
        f"{ACTIVATION} y = Conv(a, w)",
        f"{ACTIVATION} {pair('k', 'w_square')} y = ConvTranspose(a, k)",
        f"{ACTIVATION} h = Gelu(a) y = custom.Plugin(h)",
    ],
)
def test_placement_opset_and_float_operators_are_no_part_of_the_form(body):
    assert portable_form_problems(to_graph(model(body, 20))) == []
