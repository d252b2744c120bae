"""`eval` and the build's gate agree."""

import numpy as np
import onnx

import quantrt
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from tests.graphs import model_of, normal

RANKED = """g (float[1,3,16,16] x) => (float[1,40,8] y) {
    features = Conv<pads=[1,1,1,1]>(x, w)
    flat = Reshape(features, shape)
    rows = Transpose<perm=[0,2,1]>(flat)
    best = ReduceMax<axes=[2], keepdims=1>(rows)
    values, order = TopK<axis=1>(best, k)
    indices = Expand(order, wide)
    y = GatherElements<axis=1>(rows, indices)
}"""


def test_raw_outputs_with_ranked_rows_are_compared_in_any_order(tmp_path):
    model = model_of(RANKED, w=normal(8, 3, 3, 3), shape=[1, 8, -1], k=[40], wide=[1, 40, 8])
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(data := tmp_path / "d.npz", x=np.random.default_rng(0).normal(size=(32, 3, 16, 16)).astype("f"))
    bundle = quantrt.build(tmp_path / "m.onnx", tmp_path / "b", calib=data, min_sqnr=20, engine="none")

    accuracy = evaluate(EvalOptions(bundle=bundle.path, data=data, min_sqnr_db=20)).accuracy
    assert (bundle.manifest.accuracy.verdict, accuracy.verdict) == ("pass", "pass")
