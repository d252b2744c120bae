"""`quantrt engine` under real Polygraphy, on the API of each classic TensorRT. Fake plans are JSON."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from engine_builder.engine import describe_engine
from quantrt import MachineError
from tests.doubles.bundles import FLOAT_CONV, make_bundle, make_implicit_bundle
from tests.doubles.machines import CLASSIC_VERSIONS, pretend_gpu, require_pycuda
from tests.doubles.trt_faults import REASON
from tests.graphs import ROUNDS_FP16

OVERFLOWING = """g (float[1,16,8,8] x) => (float[1,16,8,8] y) <float k = {1e5}> {
    a = Conv<pads=[1,1,1,1]>(x, w)   big = Mul(a, k)   y = Div(big, k) }"""


@pytest.mark.parametrize("version", CLASSIC_VERSIONS)
def test_an_int8_bundle_gets_fp16_by_flag_or_else_in_the_graph(build_on, tmp_path, version):
    record, plan = build_on(version, make_bundle(tmp_path / "b"), max_batch=6)

    has_flags = version != "11.4"
    assert plan["flags"] == (["FP16", "INT8"] if has_flags else [])
    assert plan["profile"] == {"x": [[1, 16, 8, 8], [4, 16, 8, 8], [6, 16, 8, 8]]}
    assert [layer.precision for layer in record.layers] == ["int8", "fp32" if has_flags else "fp16", "int8"]
    assert (record.int8_kernels, record.kernels, record.batches) == (1, 2, True)
    assert record.comparison.sqnr_db > (30 if has_flags or ROUNDS_FP16 else 20)
    assert "layers outside INT8 may run in FP16" in describe_engine(record)


@pytest.mark.parametrize(("precision", "flags"), [("fp32", []), ("int8", ["FP16"])])
def test_a_graph_without_qdq_never_gets_the_int8_flag(build_on, tmp_path, precision, flags):
    assert build_on("8.6", make_bundle(tmp_path / "b", FLOAT_CONV, precision))[1]["flags"] == flags


def test_under_the_fp16_flag_what_would_overflow_is_pinned_to_fp32(build_on, tmp_path):
    record, plan = build_on("10.3", make_bundle(tmp_path / "b", OVERFLOWING, "fp16"))

    assert plan["pinned"] == {"big": "FLOAT", "y": "FLOAT"}
    assert "PREFER_PRECISION_CONSTRAINTS" in plan["flags"]
    assert "In FP32, as FP16 cannot hold their values: big, y." in describe_engine(record)


def test_a_board_without_int8_gets_fp16_and_is_told(build_on, tmp_path):
    record, plan = build_on("8.5", make_implicit_bundle(tmp_path / "b"), env={"FAKE_TENSORRT_BOARD": "nano"})

    assert (plan["flags"], record.int8_kernels, record.precision) == (["FP16"], 0, "fp16")
    assert "no INT8 arithmetic" in describe_engine(record)


def test_a_node_without_an_int8_kernel_is_built_again_in_float(build_on, tmp_path, capfd):
    record, plan = build_on("10.3", make_bundle(tmp_path / "b"), env={"FAKE_TENSORRT_NO_KERNEL": "a"})

    assert (record.float_retries, record.int8_kernels, plan["flags"]) == (["a"], 0, ["FP16"])
    progress = capfd.readouterr().err
    assert "No INT8 kernel for 'a'" in progress
    assert "Building engine: 50%" in progress


def test_timings_are_reused_unless_damaged_and_the_workspace_is_half_the_free_memory(build_on, tmp_path):
    require_pycuda()
    bundle, card = make_bundle(tmp_path / "b"), {"CUDA_DOUBLE_DISCRETE": "1"}
    assert build_on("10.3", bundle, env=card, workspace_mib=100_000)[1]["workspace"] == 3 << 29
    _, plan = build_on("10.3", bundle, env=card, workspace_mib=64)
    assert (plan["timings"], plan["workspace"]) == ("timed;", 64 << 20)

    (timings,) = (tmp_path / "engines").glob("*.timings")
    timings.write_text("damaged")
    assert build_on("10.3", bundle, verify=False)[1]["timings"] == ""

    timings.write_text("damaged")
    with pytest.raises(MachineError, match=f"First error: {REASON}"):
        build_on("10.3", bundle, env={"FAKE_TENSORRT_FAULT": "build_serialized_network:refuse"})


def test_an_engine_with_wrong_outputs_is_not_kept(build_on, tmp_path):
    require_pycuda()
    with pytest.raises(MachineError, match=r"(?s)wrong results.*--no-verify"):
        build_on("10.3", make_bundle(tmp_path / "b"), env={"FAKE_TENSORRT_FAULT": "kernel:wrong"})
    assert not (tmp_path / "engines").exists()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("build_serialized_network:SIGSEGV", "crashed: its process died of signal 11"),
        ("build_serialized_network:SIGKILL", "ran out of memory"),
        ("build_serialized_network:refuse", f"First error: {REASON}"),
        ("deserialize_cuda_engine:refuse", f"First error: {REASON}"),
    ],
)
def test_a_failed_build_is_explained_and_leaves_only_its_log(build_on, tmp_path, fault, words):
    with pytest.raises(MachineError, match=words) as caught:
        build_on("10.3", make_bundle(tmp_path / "b"), env={"FAKE_TENSORRT_FAULT": fault})

    (log,) = (path for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if path.is_file())
    assert f"The full log is in '{log}'" in str(caught.value)
    assert not (tmp_path / "engines").exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.mark.parametrize(
    ("command", "stop"),
    [
        ("engine", signal.SIGINT),
        ("engine", signal.SIGKILL),
        ("serve", signal.SIGTERM),
    ],
)
def test_stopping_the_command_stops_the_builder(tmp_path, command, stop):
    if command == "serve":
        require_pycuda()
    pid_file = tmp_path / "pid"
    hang = {"FAKE_TENSORRT_FAULT": "build_serialized_network:hang", "FAKE_TENSORRT_PID_FILE": str(pid_file)}
    with subprocess.Popen(
        [sys.executable, "-m", "quantrt", command, make_bundle(tmp_path / "b").path]
        + (["--port", "0"] if command == "serve" else []),
        env={**os.environ, **pretend_gpu(tmp_path, "10.3"), **hang, "TMPDIR": str(tmp_path)},
        stderr=subprocess.PIPE,
        text=True,
        # A job that a shell started in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            wait_until(lambda: pid_file.exists() and pid_file.read_text().endswith("\n"))
            parent.send_signal(stop)
            assert "Traceback" not in parent.communicate(timeout=120)[1]
        finally:
            parent.kill()

    wait_until(lambda: not is_running(int(pid_file.read_text())))
    assert not list(tmp_path.rglob("*.plan"))
    assert stop == signal.SIGKILL or not list(tmp_path.glob("quantrt-engine-*"))
