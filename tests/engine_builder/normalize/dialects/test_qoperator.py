"""Each fused integer operator against its expansion."""

import numpy as np
import pytest

from engine_builder.ir.load import to_graph
from engine_builder.normalize.dialects.qoperator import expand_qoperators
from engine_builder.normalize.dialects.reference import without_saturating_kernels
from tests.graphs import codes, graph_of, lifted, model_of, ops, run

CONSTANTS = {
    "s": 0.03,
    "z": np.uint8(120),
    "t": 0.05,
    "u": np.uint8(100),
    "out": 0.2,
    "w": codes(4, 2, 3, 3, dtype=np.uint8),
    "ws": np.linspace(0.003, 0.006, 4),
    "wz": np.uint8(125),
    "m": codes(4, 4, dtype=np.uint8),
    "b": np.arange(4, dtype=np.int32) * 3000,
    "unit": 1 / 256,
    "nil": np.uint8(0),
    "k": codes(4, 1, 1, dtype=np.uint8),
    "mask": codes(1, 4, 4, 4) > 0,
    "rows": np.array([16, 4]),
    "mz": np.full(4, 125, np.uint8),
}
MS = "com.microsoft."


@pytest.mark.parametrize(
    "text",
    [
        "y = QLinearConv<group=2, pads=[1,1,1,1]>(q, s, z, w, ws, wz, t, u, b)",
        f"y = {MS}QLinearConv<group=2, channels_last=1>(q, s, z, w, ws, wz, t, u)",
        "y = QLinearMatMul(q, s, z, m, ws, mz, t, u)",
        f"r = Reshape(q, rows)  y = {MS}QGemm<transB=1, alpha=0.5>(r, s, z, m, ws, mz, b, t, u)",
        f"y = {MS}QLinearAdd(q, s, z, k, s, z, t, u)",
        f"y = {MS}QLinearMul(q, s, z, q, t, u, out)",
        f"y = {MS}QLinearLeakyRelu<alpha=0.1>(q, s, z, t, u)",
        f"y = {MS}QLinearSigmoid(q, s, z, unit, nil)",
        f"y = {MS}QLinearSoftmax<axis=1, opset=13>(q, s, z, unit, nil)",
        f"y = {MS}QLinearSoftmax<axis=2, opset=12>(q, s, z, unit, nil)",
        f"y = {MS}QLinearAveragePool<kernel_shape=[2,2]>(q, s, z, t, u)",
        f"y = {MS}QLinearAveragePool<kernel_shape=[2,2], channels_last=1>(q, s, z, t, u)",
        f"y = {MS}QLinearGlobalAveragePool<channels_last=1>(q, s, z, unit, u)",
        f"y = {MS}QLinearConcat<axis=1>(t, u, q, s, z, q, t, u)",
        f"y = {MS}QLinearWhere(mask, q, s, z, k, t, u, t, u)",
        f"y = {MS}NhwcMaxPool<kernel_shape=[2,2]>(q)",
    ],
)
def test_the_expansion_gives_the_same_codes(text):
    source = model_of(
        f"g (float[1,4,4,4] x) => (uint8[] y) {{ q = QuantizeLinear(x, s, z)  {text} }}", **CONSTANTS
    )
    graph, wanted = to_graph(source), run(source)
    assert expand_qoperators(graph) == ["y"]
    difference = np.abs(run(graph) - wanted)
    assert wanted.std() > 3 and difference.max() <= 1 and difference.mean() < 0.15
    assert expand_qoperators(graph) == []
    float_graph = lifted(source).graph
    assert not any("Linear" in op for op in ops(float_graph))
    assert np.abs(run(float_graph) - wanted).max() <= 2


def test_the_reference_is_right_on_cpus_whose_signed_kernels_saturate():
    graph = graph_of(
        "g (uint8[1,64] x) => (int32[1,2] y) { y = MatMulInteger(x, w) }",
        w=np.full((64, 2), [127, -128], np.int8),
    )
    found = run(without_saturating_kernels(graph), {"x": np.full((1, 64), 255, np.uint8)})
    assert found.tolist() == [64 * 255 * 127, 64 * 255 * -128]
