import numpy as np
import onnx
import pytest

from engine_builder.normalize.passes.opset import lower_opset, nodes_needing_a_newer_opset, raise_opset
from tests.graphs import as_model, graph_of, normal, run

CONSTANTS = {
    "axes": np.array([2, 3]),
    "pads": np.array([1, 0, 2, 1]),
    "sizes": np.array([9, 12]),
    "twice": [1, 1, 2.0, 3.0],
    "mixed": [1, 1, 0.7, 2.0],
    "half": [1, 1, 0.5, 0.5],
    "g": normal(4),
    "b": normal(4, seed=1),
    "grid": normal(1, 3, 3, 2),
    "w": normal(64, 4, 3, 3),
}


def graph(text, opset):
    return graph_of(f"g (float[1,4,6,6] x) => (float[] y) {{ {text} }}", opset, **CONSTANTS)


def assert_rewritten(graph, rewrite, opset):
    before = run(graph)
    assert rewrite(graph)
    assert graph.opset == opset
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = 8, {"": opset}
    for node in as_model(graph).graph.node:
        onnx.checker.check_node(node, context)
    np.testing.assert_allclose(run(graph), before, atol=1e-5)
    assert rewrite(graph) == []


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("c = Conv(x, w)  y = Softmax<axis=1>(c)", 11),
        ("u = Unsqueeze<axes=[0]>(x)  s = Squeeze<axes=[1]>(u)  y = ReduceSum<axes=[1]>(s)", 12),
        ("a, y = Split<axis=1, split=[1,3]>(x)", 11),
        ("y = Clip<min=0.0, max=0.5>(x)", 10),
        ("y = Pad<pads=[0,0,1,1,0,0,0,2], value=3.0>(x)", 10),
        ('y = Resize<mode="nearest">(x, twice)', 10),
        ('y = Resize<mode="nearest">(x, half)', 10),
        ('y = Resize<mode="nearest">(x, mixed)', 10),
        ('y = Resize<mode="linear">(x, twice)', 10),
        ('y = Upsample<mode="linear">(x, twice)', 9),
        ('y = Upsample<mode="nearest", scales=[1.0,1.0,2.0,2.0]>(x)', 7),
        ("y = Slice<starts=[1], ends=[3], axes=[1]>(x)", 9),
    ],
)
def test_raising(text, opset):
    assert_rewritten(graph(text, opset), raise_opset, 13)


@pytest.mark.parametrize(
    ("text", "opset"),
    [
        ("y = ReduceMean<keepdims=0, noop_with_empty_axes=0>(x, axes)", 18),
        ("y = ReduceL2(x)", 18),
        ("a, c, y = Split<axis=2, num_outputs=3>(x)", 18),
        ('y = Pad(x, pads, "", axes)', 18),
        ('y = Resize<axes=[2,3], antialias=0, mode="linear">(x, "", "", sizes)', 19),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)", 19),
        ("y = Cast<to=1, saturate=1>(x)", 19),
        ("y = Mish(x)", 18),
        ("y = Gelu(x)", 20),
        ('y = Gelu<approximate="tanh">(x)', 20),
        ('y = GridSample<mode="linear">(x, grid)', 20),
        ("y = GroupNormalization<num_groups=2>(x, g, b)", 21),
        ("c = Conv(x, w)  y = Relu(c)", 22),
    ],
)
def test_lowering(text, opset):
    assert_rewritten(graph(text, opset), lower_opset, 17)


@pytest.mark.parametrize(
    "text",
    [
        'y = Resize<antialias=1, mode="linear">(m, "", half)',
        "y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(m)",
    ],
)
def test_a_graph_with_no_exact_form_stays_whole(text):
    stuck = graph(f"m = Mish(x)  {text}", 19)
    before = as_model(stuck)
    assert lower_opset(stuck) == []
    assert nodes_needing_a_newer_opset(stuck) == ["y"]
    assert as_model(stuck) == before
