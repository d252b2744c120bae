"""Implicit quantization, DLA and TensorRT's own calibrators, on the fake TensorRT."""

import hashlib
import shutil

import numpy as np
import pytest

from engine_builder.engine import describe_engine
from engine_builder.engine.builder.implicit import _Feeder, _raise_kept
from quantrt import InputError, MachineError
from quantrt.bundle import FLOAT_MODEL, MODEL
from tests.doubles.bundles import make_bundle, make_implicit_bundle
from tests.doubles.machines import require_binding

XAVIER = {"FAKE_TENSORRT_BOARD": "xavier"}
ROWS = np.random.default_rng(0).normal(size=(6, 16, 8, 8)).astype(np.float32)


@pytest.fixture
def bundle(tmp_path):
    return make_implicit_bundle(tmp_path / "b")


@pytest.fixture
def data(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    return str(tmp_path / "rows.npy")


@pytest.mark.parametrize("version", ["8.6", "10.16"])
def test_the_cache_gets_this_version_s_header_and_its_gaps_are_named(build_on, bundle, version):
    record, plan = build_on(version, bundle, implicit=True)

    assert plan["scales"] == {"x": pytest.approx(0.03), "a": 0.125, "b": 0.125}
    assert (record.int8_kernels, record.kernels) == (1, 2)
    assert "1 layer, first 'y', which will run in FP16" in describe_engine(record)


def test_dla_takes_a_fixed_shape_and_measured_gaps_and_lists_what_falls_back(build_on, bundle, data):
    record, plan = build_on("8.5", bundle, env=XAVIER, dla_core=1, calib=data)

    assert (plan["dla_core"], plan["profile"]["x"]) == (1, [[4, 16, 8, 8]] * 3)
    assert {"INT8", "FP16", "GPU_FALLBACK"} <= set(plan["flags"])
    assert plan["scales"]["x"] == pytest.approx(0.03) and plan["scales"]["y"] > 0
    assert "best" not in plan["scales"]
    assert "On the GPU, as DLA cannot run them: b, best." in describe_engine(record)


@pytest.mark.parametrize(("binding", "calibrator"), [("pycuda", "entropy"), ("cuda-python", "minmax")])
def test_tensorrt_s_calibrator_gets_every_sample_in_whole_batches(
    build_on, bundle, data, binding, calibrator
):
    require_binding(binding)
    record, plan = build_on("10.3", bundle, env={"QUANTRT_CUDA": binding}, calibrator=calibrator, calib=data)

    batches = [ROWS[:4], ROWS[[4, 5, 4, 5]]]
    assert plan["scales"]["batches"] == [hashlib.sha256(batch.tobytes()).hexdigest() for batch in batches]
    header = (bundle.path.parent / "engines" / f"{record.key}.cache").read_text().splitlines()[0]
    assert calibrator in header.lower()
    assert plan["pinned"] == {"best": "HALF"}, "the decode tail stays out of INT8"


@pytest.mark.parametrize(("version", "dtype"), [("8.6", np.int32), ("10.3", np.int64)])
def test_the_calibrator_gets_integers_at_the_width_that_tensorrt_reads(build_on, tmp_path, version, dtype):
    require_binding("pycuda")
    text = """g (int64[1,16,8,8] x) => (float[1,16,8,8] y) {
        f = Cast<to=1>(x)   y = Conv<pads=[1,1,1,1]>(f, w) }"""
    bundle, codes = make_bundle(tmp_path / "b", text), np.arange(1024).reshape(1, 16, 8, 8)
    shutil.copy(bundle.path / MODEL, bundle.path / FLOAT_MODEL)
    np.save(tmp_path / "codes.npy", codes)
    _, plan = build_on(version, bundle, calibrator="entropy", calib=str(tmp_path / "codes.npy"))

    assert plan["scales"]["batches"] == [hashlib.sha256(codes.astype(dtype).tobytes()).hexdigest()]


def test_an_exception_in_a_callback_fails_the_build_that_tensorrt_finished(build_on, bundle, tmp_path):
    require_binding("pycuda")
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/1.npy", ROWS[:4])
    np.save(tmp_path / "data/2.npy", ROWS[4:])
    with pytest.raises(MachineError, match=r"Calibration stopped halfway.*KeyError"):
        env = {"FAKE_TENSORRT_FAULT": "get_batch:unknown-name"}
        build_on("10.3", bundle, env=env, calibrator="entropy", calib=str(tmp_path / "data"))
    assert not (tmp_path / "engines").exists()


def test_a_cache_that_tensorrt_refuses_does_not_turn_into_a_calibration():
    feeder = _Feeder()
    feeder.setup(b"a cache", iter(()), None)

    assert feeder.get_batch(["x"]) is None
    with pytest.raises(MachineError, match="refused the calibration cache"):
        _raise_kept(feeder.error)


@pytest.mark.parametrize(
    ("version", "settings", "words"),
    [("11.4", {"implicit": True}, "has no calibrators"), ("10.3", {"dla_core": 0}, "finds 0 DLA cores")],
)
def test_what_the_machine_lacks_is_refused(build_on, bundle, version, settings, words):
    with pytest.raises(InputError, match=words):
        build_on(version, bundle, **settings)
