"""`quantrt tune` end to end, on the doubles with scripted timings, for a bundle of format 1."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image

from quantrt.cli.demo.processes import running_server
from tests.commands import quantrt
from tests.doubles.bundles import make_implicit_bundle
from tests.doubles.machines import pretend_gpu, require_binding

BUNDLE = Path(__file__).parents[2] / "fixtures/format1/bundle"
IMAGE = BUNDLE.with_name("picture.png")
OWN = "int8:5"


def script(**kinds):
    return {"FAKE_TENSORRT_SCRIPT": json.dumps({OWN if k == "own" else k: v for k, v in kinds.items()})}


def tune(env, *flags, status=0):
    done = quantrt("tune", BUNDLE, "--runs", 2, "--json", *flags, env=env, status=status)
    result = json.loads(done.stdout)
    return result, {one["name"]: one for one in result["candidates"]}, done.stderr


def column(trials, field):
    return {name: one[field] for name, one in trials.items()}


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    """An interrupted run, in which the bundle's plan fails to build, and the run that resumes it."""
    require_binding("cuda-python")
    folder = tmp_path_factory.mktemp("tune")
    env, pid_file = pretend_gpu(folder, "10.3"), folder / "pid"
    faults = script(
        own={"fault": "build_serialized_network:refuse"}, implicit={"fault": "build_serialized_network:hang"}
    )
    with subprocess.Popen(
        [sys.executable, "-m", "quantrt", "tune", BUNDLE],
        env=os.environ | env | faults | {"FAKE_TENSORRT_PID_FILE": str(pid_file)},
        stderr=subprocess.DEVNULL,
    ) as process:
        while not pid_file.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    left = sorted(path.suffix for path in Path(env["XDG_CACHE_HOME"], "quantrt/engines").iterdir())
    return env, process.returncode, left, tune(env | script(float={"ms": 9}, implicit={"ms": 2}))


@pytest.fixture(scope="module")
def env(first_runs):
    return first_runs[0]


def test_an_interrupt_saves_no_choice_and_the_next_run_resumes(first_runs):
    _, status, left, (_, _, log) = first_runs

    assert status == 130 and left == [".json", ".plan", ".timings", ".tuning"]
    assert "Resuming: 'bundle' was found failed" in log and log.count("Building the engine") == 1


def test_a_failed_build_does_not_stop_the_rest_and_the_cache_needs_data_to_win(first_runs):
    result, trials, _ = first_runs[3]

    assert column(trials, "status") == {"fp16": "right", "bundle": "failed", "cache": "unproven"}
    assert column(trials, "p50_ms") == {"fp16": 9, "bundle": None, "cache": 2}
    assert (result["winner"], result["checked_on"], result["batch"]) == ("fp16", "probe", 8)
    assert "the reason that TensorRT logged" in trials["bundle"]["detail"]


def test_fp16_wins_and_the_server_says_that_it_serves(env, monkeypatch):
    done = quantrt("tune", BUNDLE, "--runs", 2, env=env | script(float={"ms": 4}, own={"ms": 5}))

    assert (
        "Chose 'fp16' (FP16)" in done.stdout
        and "4.000" in done.stdout
        and "only on the bundle's probe" in done.stdout
    )
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(env["PYTHONPATH"].split(os.pathsep)[0])  # A child gets this sys.path.
    with (
        running_server(BUNDLE, "--port", 0) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        (model,) = client.get("/v1/models").json()["models"]
        assert (model["backend"], model["precision"]) == ("tensorrt", "fp16")
        assert client.post(model["route"], content=IMAGE.read_bytes()).status_code == 200


def test_a_fast_and_wrong_candidate_loses_to_a_slower_right_one(env, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(tmp_path / f"{index}.png")
    timings = script(float={"ms": 9}, own={"ms": 2, "gain": 0.5}, implicit={"ms": 6})
    result, trials, _ = tune(env | timings, "--data", tmp_path, "--threshold", "top_score_error=0.05")

    assert column(trials, "status") == {"fp16": "right", "bundle": "wrong", "cache": "right"}
    assert (result["winner"], result["checked_on"], trials["bundle"]["p50_ms"]) == ("cache", "data", 2)
    assert "top_score_error" in trials["bundle"]["detail"]


def test_when_every_candidate_is_wrong_no_choice_is_left(env):
    wrong = {"gain": -1}
    result, trials, log = tune(env | script(float=wrong, own=wrong, implicit=wrong), status=1)

    assert result["winner"] is None and set(column(trials, "status").values()) == {"wrong"}
    assert "No candidate gave right results" in log and not list(Path(env["XDG_CACHE_HOME"]).rglob("*.tun*"))
    assert "wrong on this GPU" in quantrt("engine", BUNDLE, env=env).stderr


def test_without_a_gpu_the_candidates_are_listed_with_their_predicted_cost(tmp_path):
    result, trials, log = tune({"XDG_CACHE_HOME": str(tmp_path)}, status=3)

    assert column(trials, "status") == dict.fromkeys(["fp16", "bundle", "cache"], "not measured")
    assert not result["measured"] and trials["bundle"]["predicted_cost"]["kernels"] > 0
    assert "Nothing was measured" in log and not list(tmp_path.iterdir())


def test_raw_tensors_are_held_to_their_sqnr(env, tmp_path):
    """The scripted error, at 10 dB, is too small for the engine's own verification."""
    bundle = make_implicit_bundle(tmp_path / "b").path
    (bundle / "calibration.cache").unlink()
    timings = {"FAKE_TENSORRT_SCRIPT": json.dumps({"int8:1": {"gain": 0.7}, "float": {"ms": 4}})}
    table = quantrt("tune", bundle, "--runs", 1, "--engine-dir", tmp_path / "e", env=env | timings).stdout

    assert "bundle: Its outputs are 10 dB from the CPU's, under 20 dB." in table and "Chose 'fp16'" in table
