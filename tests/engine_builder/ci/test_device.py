"""`quantrt ci` on a GPU runner, with the doubles. Their GPU clock always reads 1 ms."""

import json

import pytest

from tests.commands import quantrt
from tests.doubles.machines import pretend_gpu, require_binding
from tests.engine_builder.ci.jobs import ROOT, detail, statuses


@pytest.fixture
def on_gpu(tmp_path):
    require_binding("cuda-python")

    def run(env, *flags, status):
        bundle, places = ROOT / "tests/fixtures/format1/bundle", ["--cache-dir", "cache", "--out", "out"]
        done = quantrt("ci", bundle, *places, "--json", *flags, env=env, cwd=tmp_path, status=status)
        return json.loads(done.stdout)

    return run


def test_the_engine_is_built_compared_and_held_to_the_budget_on_every_run(on_gpu, tmp_path):
    env, budget = pretend_gpu(tmp_path, "10.3"), ["--latency-stage", "gpu", "--max-latency-ms"]
    first = on_gpu(env, *budget, 1.5, status=0)
    second = on_gpu(env, *budget, 0.5, status=1)

    assert set(statuses(first).values()) == {"pass"}
    assert "TensorRT 10.3" in detail(first, "engine") and "dB from ONNX Runtime" in detail(first, "outputs")
    assert (first["cache_hit"], second["cache_hit"], statuses(second)["latency"]) == (False, True, "fail")
    assert "takes 1 ms at p95" in detail(second, "latency")
    assert sorted(path.suffix for path in (tmp_path / "out/engines").iterdir()) == [".json", ".plan"]


def test_a_tuned_job_keeps_the_winner_and_the_choice(on_gpu, tmp_path):
    slow_int8 = {"float": {"ms": 2}, "int8:5": {"ms": 5}}
    env = pretend_gpu(tmp_path, "11.4") | {"FAKE_TENSORRT_SCRIPT": json.dumps(slow_int8)}
    result = on_gpu(env, "--tune", status=0)
    kept = {path.suffix: path for path in (tmp_path / "out/engines").iterdir()}

    assert "Chose 'fp16'" in detail(result, "tune") and "has no implicit INT8" in detail(result, "tune")
    assert set(kept) == {".json", ".plan", ".tuned"}
    assert json.loads(kept[".json"].read_text())["options"]["precision"] == "fp16"


def test_an_engine_with_wrong_outputs_is_an_error_and_is_not_kept(on_gpu, tmp_path):
    env = pretend_gpu(tmp_path, "10.3") | {"FAKE_TENSORRT_FAULT": "kernel:wrong"}

    assert "gives wrong results" in detail(on_gpu(env, "--allow-unverified", status=3), "engine")
    assert not list(tmp_path.rglob("*.plan"))


def test_a_gpu_runner_without_tensorrt_is_an_error_and_not_a_skip(on_gpu, tmp_path):
    assert "TensorRT is not installed" in detail(on_gpu(pretend_gpu(tmp_path, None), status=3), "engine")
