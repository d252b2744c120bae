"""A free batch, the tail, FP16 and a layer taken out of INT8, each run before and after."""

import numpy as np
import onnx
import pytest

from engine_builder.engine.serving_graph.batch import with_free_batch
from engine_builder.engine.serving_graph.half import convert_to_fp16, measure_ranges
from engine_builder.engine.serving_graph.tail import split_tail
from engine_builder.engine.serving_graph.unquantize import nodes_without_a_kernel, unquantize
from engine_builder.ir.run import Runner
from engine_builder.ir.shapes import infer_types
from engine_builder.ir.sqnr import Agreement
from quantrt import InputError
from tests.engine_builder.engine.serving_graph.graphs import normal, parse, run
from tests.graphs import needs_fp16_rounding

X = {"x": normal(1, 4, 6, 6)}
QUANTIZED = """g (float[1,4,6,6] x) => (float[1,4,6,6] y)
    <float s = {0.03}, int8 z = {0}, int8[4] zs = {0,0,0,0}> {
    xq = QuantizeLinear(x, s, z)   xd = DequantizeLinear(xq, s, z)
    wq = QuantizeLinear<axis=0>(w, ws, zs)   wd = DequantizeLinear<axis=0>(wq, ws, zs)
    vq = QuantizeLinear(v, s, z)   vd = DequantizeLinear(vq, s, z)
    conv = Conv(xd, wd)   conv_1 = Conv(xd, vd)
    mean = ReduceMean<axes=[1]>(conv_1)   y = Add(conv, mean) }"""
STEPS = [
    "Relu({})",
    "Sigmoid({})",
    "Conv({}, w)",
    "Add({}, x)",
    "Mul({}, big)",
    "Softmax<axis=1>({})",
    "Div({}, big)",
]


def quantized(weight_scale=0.007):
    return parse(QUANTIZED, w=(4, 4, 1, 1), v=(4, 4, 1, 1), ws=np.full(4, weight_scale, np.float32))


def half_tensors(graph):
    return {name for name, kind in infer_types(graph).items() if kind.element == onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize(
    ("body", "independent"),
    [
        ("y = Reshape(x, flat)", True),
        ("r = Reshape(x, rows)  s = Softmax(r)  y = Reshape(s, flat)", True),
        ('r = Resize<mode="linear">(x, , , sizes)  y = Flatten(r)', True),
        ("m = ReduceMean(x)  s = Sub(x, m)  y = Flatten(s)", False),
        ("y = Reshape(x, rows)", False),
        ("s = Squeeze(x, first)  y = Flatten<axis=0>(s)", False),
    ],
)
def test_a_batch_is_freed_only_where_rows_do_not_meet(body, independent):
    constants = {"flat": [1, -1], "rows": [4, 36], "sizes": [1, 4, 9, 9], "first": [0]}
    graph = parse(
        f"g (float[1,4,6,6] x) => (float[A,B] y) {{ {body} }}",
        **{k: np.array(v) for k, v in constants.items()},
    )
    rows = [normal(1, 4, 6, 6, seed=seed) + seed for seed in range(5)]

    freed = with_free_batch(graph, {"x": rows[0]}, {"x": rows[1]})

    assert (freed is not None) == independent
    if independent:
        wanted = np.concatenate([run(graph, {"x": row})["y"] for row in rows])
        np.testing.assert_allclose(run(freed, {"x": np.concatenate(rows)})["y"], wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "cut"),
    [
        ("i = NonZero(a)  f = Cast<to=1>(i)  m = ReduceSum(x)  y = Add(f, m)", ["i", "f", "y"]),
        ("t, i = TopK(a, k)  f = Flatten(t)  y = Mul(f, f)", ["t", "f", "y"]),
        ("t, i = TopK(a, k)  f = MatMul(t, m)  y = Flatten(f)", None),
    ],
)
def test_the_graph_and_its_tail_together_equal_the_model(body, cut):
    text = f"g (float[1,4,6,6] x) => (float[A,B] y, float[1,4,6,6] a) {{ a = Relu(x)  {body} }}"
    graph = parse(text, k=np.array([2]), **({} if cut else {"m": (2, 3)}))
    source = graph.copy()

    tail = split_tail(graph, X)

    assert (tail and [node.name for node in tail.nodes]) == cut
    for seed in range(3) if cut else ():
        feeds = {"x": normal(1, 4, 6, 6, seed=seed)}
        tensors = feeds | run(graph, feeds)
        tensors |= run(tail, {tensor.name: tensors[tensor.name] for tensor in tail.inputs})
        np.testing.assert_equal({name: tensors[name] for name in ("y", "a")}, run(source, feeds))


def test_a_model_that_is_all_tail_is_refused():
    with pytest.raises(InputError, match="nothing is left for an engine"):
        split_tail(parse("g (float[1,4,6,6] x) => (int64[4,N] y) { y = NonZero(x) }"), X)


@pytest.mark.parametrize("seed", range(20))
def test_no_fp16_tensor_overflows_and_the_outputs_stay_close(seed):
    steps = np.random.default_rng(seed).choice(STEPS, 6)
    body = " ".join(f"t{index + 1} = {step.format(f't{index}')}" for index, step in enumerate(steps))
    text = f"g (float[1,4,6,6] x) => (float[1,4,6,6] y) {{ t0 = Abs(x) {body} y = Add(t6, x) }}"
    graph = parse(text, w=(4, 4, 1, 1), big=np.float32(3e4))

    half = convert_to_fp16(graph, measure_ranges(graph, [X]))

    # As outputs, they really are rounded to FP16: ONNX Runtime would otherwise compute them in float.
    halves = Runner(half, [t.name for n in half.nodes for t in n.outputs if t.name in half_tensors(half)])(X)
    assert halves and all(np.isfinite(values).all() for values in halves.values())
    assert Agreement.of(run(graph, X)["y"], run(half, X)["y"]).sqnr_db > 30


@needs_fp16_rounding
def test_fp16_pairs_keep_every_weight_code_and_feed_their_layer_directly():
    graph = quantized()
    half = convert_to_fp16(graph, measure_ranges(graph, [X]))

    assert half.opset == 19
    assert all(t.inputs[0].op == "DequantizeLinear" for n in half.nodes if n.op == "Conv" for t in n.inputs)
    assert {"conv/half", "y/half"} <= half_tensors(half)
    np.testing.assert_equal(Runner(half, ["wq", "vq"])(X), Runner(graph, ["wq", "vq"])(X))
    assert Agreement.of(run(graph, X)["y"], run(half, X)["y"]).sqnr_db > 30


def test_a_scale_that_fp16_cannot_hold_keeps_its_layer_and_pairs_in_fp32():
    graph = quantized(weight_scale=1e-9)
    half = convert_to_fp16(graph, measure_ranges(graph, [X]))

    assert all(node.inputs[1].dtype == np.float32 for node in half.nodes if node.name in ("xq", "wq", "wd"))
    assert all(t.inputs[0].op == "DequantizeLinear" for n in half.nodes if n.op == "Conv" for t in n.inputs)
    assert Agreement.of(run(graph, X)["y"], run(half, X)["y"]).sqnr_db > 30


def test_arithmetic_on_sizes_stays_exact():
    graph = parse("g (float[2051] x) => (float[1] y) { s = Shape(x)  f = Cast<to=1>(s)  y = Abs(f) }")
    feeds = {"x": normal(2051)}
    assert not half_tensors(convert_to_fp16(graph, measure_ranges(graph, [feeds])))


@pytest.mark.parametrize(
    ("named", "nodes"),
    [
        ("w + wq + conv + PWN(y).)", ["conv"]),
        ("v + vq + conv_1.", ["conv_1"]),
        ("{ForeignNode[v...conv_1]}.", ["conv_1"]),
        ("xq.", ["conv", "conv_1"]),
        ("mean.", []),
    ],
)
def test_tensorrt_s_error_is_traced_to_int8_nodes(named, nodes):
    assert nodes_without_a_kernel(quantized(), f"Could not find any implementation for node {named}") == nodes


def test_one_layer_leaves_int8_and_its_neighbour_stays():
    graph, before = quantized(), Runner(quantized(), ["conv_1"])(X)
    unquantize(graph, ["conv"])

    found, weights = Runner(graph, ["conv", "conv_1"])(X), graph.tensors()["w"].values[..., 0, 0]
    np.testing.assert_allclose(found["conv"], np.einsum("oc,nchw->nohw", weights, X["x"]), atol=1e-5)
    np.testing.assert_array_equal(found["conv_1"], before["conv_1"])
