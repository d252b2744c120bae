"""The two forms of a large ArgMax, and the choice between them."""

import base64

import numpy as np
import onnx
import pytest

from engine_builder.engine.serving_graph.labels import reduce_argmax
from engine_builder.ir.run import Runner
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import require_pycuda
from tests.engine_builder.engine.serving_graph.graphs import parse

LARGE = """g (float[1,32,8,8] x) => (int64[1,256,256] y) <float[4] s = {1, 1, 32, 32}> {
    big = Resize(x, , s)   y = ArgMax<axis=1, keepdims=0>(big) }"""


@pytest.mark.parametrize("opset", [13, 19])
@pytest.mark.parametrize(("axis", "keepdims"), [(1, 0), (-1, 1)])
def test_two_reductions_give_the_first_of_the_largest(opset, axis, keepdims):
    graph = parse(
        f"g (float[2,7,5,9] x) => (int64[] y) {{ y = ArgMax<axis={axis}, keepdims={keepdims}>(x) }}"
    )
    graph.opset = opset
    x = np.random.default_rng(0).integers(-3, 3, (2, 7, 5, 9)).astype(np.float32)
    reduce_argmax(graph, graph.nodes[0], x.shape)

    assert "ArgMax" not in [node.op for node in graph.nodes]
    np.testing.assert_array_equal(
        Runner(graph)({"x": x})["y"], x.argmax(axis, keepdims=keepdims), strict=True
    )


@pytest.mark.parametrize(("version", "slow"), [("10.3", "ReduceMin"), ("11.4", "ArgMax")])
def test_the_form_that_is_slower_on_the_device_is_left_out(build_on, tmp_path, version, slow):
    require_pycuda()
    bundle = make_bundle(tmp_path / "b", LARGE, "fp16")
    record, plan = build_on(version, bundle, env={"FAKE_TENSORRT_SLOW_OP": slow})
    operators = {node.op_type for node in onnx.load_from_string(base64.b64decode(plan["model"])).graph.node}

    assert operators & {"ArgMax", "ReduceMin"} == {"ArgMax", "ReduceMin"} - {slow}
    assert record.comparison.equal_share > 0.95
