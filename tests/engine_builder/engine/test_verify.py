"""Verification of an engine whose rows a TopK orders, as in a DETR."""

import numpy as np
import pytest

from engine_builder.engine import describe_engine
from quantrt import MachineError
from quantrt.bundle import MANIFEST, Bundle
from quantrt.spec import Spec
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import require_pycuda

# Each pixel is a query. Their ranks are so close that FP16 reorders them; a layer follows the selection.
DETR = """g (float[1,3,8,8] x) => (float[1,48,3] logits, float[1,48,4] boxes)
    <float[1,3,1,1] rank = {0.01, 0.01, 0.01}, float[1] bias = {1}, int64[1] k = {48}, int64[1] flat = {64},
     int64[2] planes = {3, 64}, int64[1] first = {0},
     float[3,3] classify = {4, -3, -3, -3, 4, -3, -3, -3, 4},
     float[3,4] locate = {1, 0, 0.02, 0.02, 0, 1, 0.02, 0.02, 0, 0, 0.02, 0.02}> {
    ranks = Conv(x, rank, bias)   listed = Reshape(ranks, flat)   best, chosen = TopK(listed, k)
    columns = Reshape(x, planes)   table = Transpose(columns)   rows = Gather(table, chosen)
    queries = Unsqueeze(rows, first)   logits = MatMul(queries, classify)
    boxes = MatMul(queries, locate) }"""
SPEC = {"preprocess": {"height": 8, "width": 8, "layout": "NCHW", "std": 255}, "decoder": {"type": "rt-detr"}}
ROUNDING = {"FAKE_TENSORRT_ROUNDS": "1"}


def detr(folder, spec):
    require_pycuda()
    manifest = make_bundle(folder, DETR, "fp16").manifest
    manifest.spec = spec and Spec.model_validate(spec)
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    np.savez(folder / "probe.npz", **{"0/input/x": np.random.default_rng(0).random((1, 3, 8, 8), np.float32)})
    return Bundle.open(folder)


@pytest.mark.parametrize("spec", [SPEC, None])
def test_a_correct_engine_is_kept_though_rounding_reorders_its_rows(build_on, tmp_path, spec):
    record, _ = build_on("10.3", detr(tmp_path / "b", spec), env=ROUNDING)

    assert record.comparison.sqnr_db > 20
    assert ("% of ONNX Runtime's confident boxes" in describe_engine(record)) == bool(spec)


def test_right_values_in_the_wrong_rows_are_not_kept(build_on, tmp_path):
    with pytest.raises(MachineError, match=r"wrong results.*finds \d+% of ONNX Runtime's confident boxes"):
        build_on("10.3", detr(tmp_path / "b", SPEC), env={"FAKE_TENSORRT_FAULT": "kernel:shuffled"})


def test_an_engine_that_is_wrong_only_in_large_batches_is_not_kept(build_on, detector_bundle):
    require_pycuda()
    with pytest.raises(MachineError, match="wrong results"):
        build_on("10.3", Bundle.open(detector_bundle), env={"FAKE_TENSORRT_FAULT": "kernel:wrong-in-batches"})
