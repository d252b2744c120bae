"""The FP16 engine of an INT8 bundle has no equalizing Muls."""

import base64

import onnx
import pytest

from engine_builder.engine.serving_graph.unequalize import remove_equalization
from engine_builder.ir.export import write_model
from quantrt.bundle import FLOAT_MODEL
from tests.doubles.bundles import make_bundle
from tests.graphs import graph_of, normal, ops, run, sqnr


def equalized(layer, shape, weights, factors):
    sizes = ",".join(map(str, shape))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ e = Mul(x, f)  y = {layer}(e, w) }}"
    graph = graph_of(text, w=normal(*weights), f=0.5 + abs(normal(*factors)))
    graph.nodes[0].name = "x/equalized"
    return graph


@pytest.mark.parametrize(
    ("layer", "shape", "weights", "factors", "removed"),
    [
        ("Conv", (1, 4, 4, 4), (4, 4, 1, 1), (4, 1, 1), True),
        ("Conv<group=2, pads=[1,1,1,1]>", (1, 4, 4, 4), (4, 2, 3, 3), (4, 1, 1), True),
        ("Gemm<transB=1>", (3, 4), (4, 4), (4,), True),
        ("MatMul", (2, 3, 4), (4, 4), (4,), True),
        ("Conv", (1, 4, 4, 4), (4, 4, 1, 1), (4,), False),  # Along the width.
        ("Gemm<transA=1>", (4, 4), (4, 4), (4,), False),
    ],
)
def test_only_factors_along_the_input_channels_move_into_the_weights(layer, shape, weights, factors, removed):
    graph = equalized(layer, shape, weights, factors)
    before = run(graph)

    assert remove_equalization(graph) == ["x/equalized"] * removed
    assert ("Mul" not in ops(graph)) == removed and sqnr(before, run(graph)) > 100
    assert remove_equalization(graph) == []


def test_the_fp16_fallback_is_built_and_verified_without_them(build_on, tmp_path):
    bundle = make_bundle(tmp_path / "b", "g (float[1,4,4,4] x) => (float[1,4,4,4] y) { y = Relu(x) }")
    write_model(equalized("Conv", (1, 4, 4, 4), (4, 4, 1, 1), (4, 1, 1)), bundle.path / FLOAT_MODEL)
    _, plan = build_on("10.3", bundle, env={"FAKE_TENSORRT_BOARD": "nano"})

    assert ops(onnx.load_from_string(base64.b64decode(plan["model"]))) == ["Conv"]
