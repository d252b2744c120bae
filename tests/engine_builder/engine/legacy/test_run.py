"""`run.py`, and the routes of `build-engine.sh` that use it. They run under Python 3.6 where there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from engine_builder.checks.targets import Target
from engine_builder.engine.legacy.folder import write_target
from engine_builder.ir.load import load_graph
from quantrt.options import Precision
from quantrt.spec import Spec
from tests.doubles.bundles import FLOAT_CONV, make_bundle
from tests.doubles.machines import HERE, pretend_gpu, require_pycuda
from tests.engine_builder.engine.serving_graph.graphs import normal, parse

PYTHON_36 = Path(sys.prefix, "python3.6/bin/python")
# A plan of the double is "MILLISECONDS GAIN", and any gain but 1 is an error.
TRTEXEC = """#!/bin/sh
case "$*" in *model.onnx*) plan=$QDQ ;; *--calib=*) plan=$CACHE ;; *) plan=$FP16 ;; esac
[ "$plan" != fails ] || exit 1
for flag; do case $flag in --saveEngine=*) echo "$plan" >"${flag#*=}" ;; esac; done
"""
FLOAT = "g (float[1,64] x) => (float[1,64] y) { y = Relu(x) }"
QUANTIZED = """g (float[1,64] x) => (float[1,64] y) <float s = {0.2}, int8 z = {0}> {
    q = QuantizeLinear(x, s, z)   d = DequantizeLinear(q, s, z)   y = Relu(d) }"""


@pytest.fixture
def kit(tmp_path):
    graphs, spec = (parse(FLOAT), parse(QUANTIZED)), Spec(labels=["cat", "süß"])
    write_target(tmp_path, Target.JETPACK_4_6, Precision.INT8, graphs, {"x": 0.2}, {"x": normal(1, 64)}, spec)
    (tmp_path / "trtexec").write_text(TRTEXEC)
    (tmp_path / "trtexec").chmod(0o755)
    return tmp_path / "targets/jetpack4.6"


def on_the_board(kit, *command, **variables):
    env = {
        "PYTHON": str(PYTHON_36 if PYTHON_36.exists() else sys.executable),
        "PYTHONPATH": str(HERE / "jetpack4"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "TRTEXEC": str(kit.parents[1] / "trtexec"),
        "TENSORRT_VERSION": "8.2.1",
        "LC_ALL": "C",
    }
    done = subprocess.run(command, env=os.environ | env | variables, cwd=kit, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_python_3_6_checks_and_times_an_engine(kit):
    if not PYTHON_36.exists():
        pytest.skip("needs Python 3.6 with NumPy: run tests/doubles/install-python36.sh VENV")
    (kit / "model.engine").write_text("2.5 1")
    done = on_the_board(kit, PYTHON_36, "run.py")

    assert done.returncode == 0 and "'y': right" in done.stdout and "GPU time: 2.500 ms" in done.stdout
    assert (kit / "labels.txt").read_text(encoding="utf-8") == "cat\nsüß\n"


@pytest.mark.parametrize(
    ("plans", "kept", "listed"),
    [
        ({"QDQ": "12 1", "CACHE": "9 1", "FP16": "10 1"}, "9 1", "qdq    12.000 ms"),
        # 10 dB would pass a fixed INT8 limit, but the bundle's own Q/DQ model is far closer than that.
        ({"QDQ": "fails", "CACHE": "1 0.75", "FP16": "10 1"}, "10 1", "cache  failed its check"),
    ],
)
def test_the_fastest_route_that_is_right_is_kept(kit, plans, kept, listed):
    done = on_the_board(kit, "./build-engine.sh", "--fastest", **plans)

    assert done.returncode == 0 and listed in done.stdout, done.stdout + done.stderr
    assert [path.read_text() for path in kit.glob("model.engine*")] == [f"{kept}\n"]


@pytest.mark.parametrize(
    ("flags", "variables", "status", "words"),
    [
        ([], {"QDQ": "1 0"}, 3, "gives wrong results"),
        ([], {"QDQ": "1 nan"}, 3, "gives wrong results"),
        (["--route", "cache"], {"CACHE": "damaged"}, 3, "could not be run"),
        (["--fastest"], {"PYTHONPATH": "", "PYTHON": sys.executable}, 3, "--fastest needs run.py"),
        (["--route", "qdq"], {"TENSORRT_VERSION": "7.1.3"}, 2, "Choose from: cache fp16"),
    ],
)
def test_a_failure_leaves_the_earlier_engine(kit, flags, variables, status, words):
    (kit / "model.engine").write_text("earlier")
    done = on_the_board(kit, "./build-engine.sh", *flags, **variables)

    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
    assert [path.read_text() for path in kit.glob("model.engine*")] == ["earlier"]


def test_without_the_probe_the_folder_holds_none_of_the_data(tmp_path):
    graph, feeds = parse(FLOAT), {"x": normal(1, 64)}
    write_target(tmp_path, Target.JETPACK_5, Precision.FP16, (graph, graph), {}, feeds, keep_feeds=False)
    with np.load(tmp_path / "targets/jetpack5/probe.npz") as probe:
        assert not np.isin(probe["0/input/x"], feeds["x"]).any()


@pytest.mark.parametrize("version", ["8.5", "10.3"])
def test_real_pycuda_and_the_recorded_signatures_accept_its_calls(build_on, tmp_path, version):
    require_pycuda()
    bundle = make_bundle(tmp_path / "b", FLOAT_CONV, "fp32")
    graph = load_graph(bundle.model_path)
    write_target(tmp_path, Target.JETPACK_5, Precision.FP32, (graph, graph), {}, {"x": normal(1, 16, 8, 8)})
    kit = tmp_path / "targets/jetpack5"
    (kit / "model.engine").write_text(json.dumps(build_on(version, bundle, verify=False)[1]))
    done = on_the_board(kit, sys.executable, "run.py", "--runs=3", **pretend_gpu(tmp_path, version))

    assert (done.returncode, done.stderr) == (0, "") and "'y': right" in done.stdout, done.stderr
