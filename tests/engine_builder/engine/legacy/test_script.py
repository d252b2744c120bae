"""`build-engine.sh`, with a trtexec that records what it was given."""

import os
import subprocess

import pytest

from engine_builder.checks.targets import Target
from engine_builder.engine.legacy.folder import write_target
from quantrt.options import Precision
from tests.engine_builder.engine.serving_graph.graphs import normal, parse

TRTEXEC = """#!/bin/sh
for flag; do
    printf '%s\\n' "$flag" >>"$RECORD"
    case $flag in
        --saveEngine=*) echo plan >"${flag#*=}" ;;
        --calib=*) cat "${flag#*=}" >>"$RECORD" ;;
    esac
done
echo "${SAYS:-}"
exit "${STATUS:-0}"
"""


@pytest.fixture
def board(tmp_path):
    graph, bundle = (
        parse("g (float[1,2] x) => (float[1,2] y) { y = Relu(x) }"),
        tmp_path / "it's $(touch a) bundle",
    )
    write_target(
        bundle, Target.JETPACK_4_6, Precision.INT8, (graph, graph), {"x": 0.125}, {"x": normal(1, 2)}
    )
    folder, root = bundle / "targets/jetpack4.6", tmp_path / "root"
    for name in ("usr/lib/aarch64-linux-gnu", "proc/device-tree"):
        (root / name).mkdir(parents=True)
    (root / "proc/meminfo").write_text("MemAvailable:    2048000 kB\n")
    (tmp_path / "trtexec").write_text(TRTEXEC)
    (tmp_path / "trtexec").chmod(0o755)

    def build(version, *flags, chip="tegra194", **env):
        (root / f"usr/lib/aarch64-linux-gnu/libnvinfer.so.{version}").write_text("library")
        (root / "proc/device-tree/compatible").write_bytes(f"nvidia,board\0nvidia,{chip}\0".encode())
        (record := tmp_path / "record").touch()
        env |= {"QUANTRT_SYSROOT": str(root), "TRTEXEC": str(tmp_path / "trtexec"), "RECORD": str(record)}
        command = [folder / "build-engine.sh", *flags]
        done = subprocess.run(command, env=os.environ | env, cwd=tmp_path, capture_output=True, text=True)
        assert [path.name for path in folder.glob("model.engine*")] == ["model.engine"] * (
            done.returncode == 0
        )
        return done, {line.replace(f"{folder}/", "") for line in record.read_text().splitlines()}

    return build


@pytest.mark.parametrize(
    ("version", "flags", "wanted"),
    [
        (
            "7.1.3",
            [],
            {"--onnx=float.onnx", "--explicitBatch", "--workspace=1000", "TRT-7103-EntropyCalibration2"},
        ),
        ("8.2.1", [], {"--onnx=model.onnx", "--workspace=1000"}),
        ("8.5.2", ["--", "a b"], {"--onnx=model.onnx", "--memPoolSize=workspace:1000", "a b"}),
        ("10.3.0", ["--dla", "1"], {"--useDLACore=1", "TRT-100300-EntropyCalibration2", "x: 3e000000"}),
    ],
)
def test_each_version_gets_its_own_flags_graph_and_header(board, version, flags, wanted):
    done, given = board(version, *flags)
    assert done.returncode == 0, done.stderr
    assert wanted | {"--int8", "--fp16"} <= given


def test_a_nano_gets_fp16_and_is_told(board):
    done, given = board("8.2.1", chip="tegra210")
    assert "no INT8 arithmetic" in done.stdout
    assert {"--onnx=float.onnx", "--fp16"} <= given and "--int8" not in given


@pytest.mark.parametrize(
    ("flags", "env", "status", "words"),
    [
        ([], {"SAYS": "[I] [TRT] Calibrated batch 0 in 0.1 seconds."}, 3, "calibrated on random data"),
        ([], {"STATUS": "137"}, 3, "lack of memory"),
        ([], {"STATUS": "1"}, 3, "failed with status 1"),
        ([], {"TENSORRT_VERSION": "$(id).1.3"}, 3, "No TensorRT from 7 to 10"),
        (["--dla", "0; id"], {}, 2, "number of a core"),
        (["--int4"], {}, 2, "no option '--int4'"),
    ],
)
def test_a_failure_is_explained_and_leaves_no_engine(board, flags, env, status, words):
    done, _ = board("7.1.3", *flags, **env)
    assert (done.returncode, words in done.stderr) == (status, True), done.stderr
