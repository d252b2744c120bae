"""NVIDIA's placement rules, on what the build writes."""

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
from tests.networks import Network


def build(net, output, tmp_path, **options):
    source = net.model(output)
    result, manifest = built(source, tmp_path, recovery=False, **options)
    assert sqnr(run(source), run(result)) > 20
    return result, manifest


def quantized_slots(model, name):
    return [scale is not None for scale in scales_at(model, name)]


@pytest.mark.parametrize("activation", ["Relu", "Relu6", "SiLU"])
def test_no_q_between_a_conv_and_its_activation_nor_on_the_output(activation, tmp_path):
    net = Network()
    result, _ = build(
        net, net.conv(net.conv("x", 8, activation=activation), 8, activation=activation), tmp_path
    )
    convs = {node.output[0] for node in result.graph.node if node.op_type == "Conv"}
    assert not [
        node for node in result.graph.node if node.op_type == "QuantizeLinear" and node.input[0] in convs
    ]
    assert ops(result)[-1] != "DequantizeLinear"
    assert len(int8_layers(result)) == 2


@pytest.mark.parametrize("channels", [None, 16])
def test_the_skip_input_of_a_residual_add_is_quantized_and_the_branch_is_not(channels, tmp_path):
    net = Network()
    result, _ = build(net, net.conv(net.residual(net.conv("x", 8), channels), 8), tmp_path)
    (add,) = (node.name for node in result.graph.node if node.op_type == "Add")
    assert quantized_slots(result, add) == [False, True]


def test_an_add_that_leads_to_no_int8_layer_gets_no_pair(tmp_path):
    net = Network()
    result, _ = build(net, net.residual(net.conv("x", 8), 16), tmp_path)
    (add,) = (node.name for node in result.graph.node if node.op_type == "Add")
    assert quantized_slots(result, add) == [False, False]


def test_one_scale_across_a_concat_and_a_max_pool(tmp_path):
    net = Network()
    narrow = net.conv("x", 8)
    wide = net.op("Mul", net.conv(narrow, 8), net.constant(3.0))
    output = net.conv(net.pool(net.concat(narrow, wide)), 8, activation=None)
    result, _ = build(net, output, tmp_path)
    _, second, third = int8_layers(result)
    assert scales_at(result, second)[0] == scales_at(result, third)[0]


def test_conv_transpose_and_the_box_distribution_stay_in_float(tmp_path):
    net = Network()
    up = net.op(
        "ConvTranspose<strides=[2,2]>", net.conv("x", 8), net.constant(normal(8, 16, 2, 2, spread=0.2))
    )
    side = net.op("Conv", net.op("Softmax<axis=1>", up), net.constant(np.arange(16.0).reshape(1, 16, 1, 1)))
    result, manifest = build(net, side, tmp_path)
    assert int8_layers(result) == ["Conv0"]
    assert list(manifest.coverage.float_layers) == [up, side]
    assert "decode tail" in manifest.coverage.float_layers[side]


HALF_QUANTIZED = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
    q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  wd = DequantizeLinear(w, ws)
    both = Conv(d, wd)  r = QuantizeLinear(both, t, z)  e = DequantizeLinear(r, t, z)  act = Relu(e)
    inputs_only = Conv(act, f)  weights_only = Conv(inputs_only, wd)  neither = Conv(weights_only, f)
    o = QuantizeLinear(neither, t, z)  y = DequantizeLinear(o, t, z) }"""


@pytest.fixture
def half_quantized():
    constants = {"w": codes(4, 4, 1, 1), "f": normal(4, 4, 1, 1, spread=0.5)}
    return model_of(HALF_QUANTIZED, s=0.03, t=0.05, z=np.int8(0), ws=0.005, **constants)


def test_without_data_only_layers_with_ranges_are_completed(half_quantized, tmp_path):
    result, manifest = built(half_quantized, tmp_path, samples=0)
    assert int8_layers(result) == ["both", "inputs_only"]
    assert scales_at(result, "inputs_only")[0] == np.float32(0.05)
    assert "no data" in manifest.coverage.float_layers["neither"]
    assert quantized_slots(result, "act") == [False]
    assert "drop_pairs" in change_names(manifest)


def test_with_data_every_layer_is_completed_and_trained_scales_stay(half_quantized, tmp_path):
    result, _ = built(half_quantized, tmp_path)
    assert len(int8_layers(result)) == 4
    assert [scales_at(result, name)[0] for name in ("both", "inputs_only")] == [
        np.float32(0.03),
        np.float32(0.05),
    ]


@pytest.mark.parametrize("samples", [0, 16])
def test_keep_placement_leaves_every_pair_where_it_was(half_quantized, samples, tmp_path):
    result, _ = built(half_quantized, tmp_path, samples, keep_placement=True)
    slots = {
        name: quantized_slots(result, name)
        for name in ("both", "act", "inputs_only", "weights_only", "neither")
    }
    assert slots == {
        "both": [True, True],
        "act": [True],
        "inputs_only": [False, False],
        "weights_only": [False, True],
        "neither": [False, False],
    }
    np.testing.assert_allclose(run(result), run(half_quantized), atol=1e-6)


def test_keep_float_takes_patterns_and_refuses_one_that_matches_nothing(half_quantized, tmp_path):
    result, _ = built(half_quantized, tmp_path, keep_float=["*_only"])
    assert int8_layers(result) == ["both", "neither"]
    with pytest.raises(InputError, match=r"'head\*' matches no node.*both"):
        built(half_quantized, tmp_path, keep_float=["head*"])


def test_scales_are_never_invented():
    net = Network()
    with pytest.raises(InputError, match=r"never invented(.|\n)*--calib"):
        converted(net.model(net.conv("x", 8)))
