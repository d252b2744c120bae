"""Real builds by TensorRT-RTX."""

import importlib
import json
import shutil
import subprocess
import sys

import pytest

from engine_builder.engine import build_engine, choose_builder, describe_engine
from engine_builder.engine.builder.kernels import is_weighted
from quantrt import MachineError
from quantrt.bundle import Bundle
from quantrt.options import EngineChoice
from tests.commands import quantrt
from tests.doubles.bundles import FLOAT_CONV, UNKNOWN_OPERATOR, WITH_NMS, make_bundle
from tests.doubles.machines import HERE, RTX_VERSION, require_rtx

CONV_SILU = """g (float[1,16,8,8] x) => (float[1,16,8,8] y) {
    a = Conv<pads=[1,1,1,1]>(x, w)   b = Sigmoid(a)   y = Mul(a, b) }"""
SCALES_ON_THE_REDUCED_AXIS = f"""g (float[4,32] x) => (float[4,64] y) <float s = {{0.03}}, int8 z = {{0}},
    float[32,64] m = {{{",".join(str(index % 7) for index in range(32 * 64))}}},
    float[32] ms = {{{",".join(str(index + 1) for index in range(32))}}}, int8[32] mz = {{{"0," * 31}0}}> {{
    xq = QuantizeLinear(x, s, z)   xd = DequantizeLinear(xq, s, z)
    mq = QuantizeLinear<axis=0>(m, ms, mz)   md = DequantizeLinear<axis=0>(mq, ms, mz)
    y = MatMul(xd, md) }}"""
TOP_4000 = """g (float[1,5000] x, float[4000,2] m) => (float[1,2] y) <int64[1] k = {4000}> {
    best, i = TopK(x, k)   y = MatMul(best, m) }"""
RUN_TIME_SCALE = """g (float[1,16,8,8] x) => (float[1,16,8,8] y) <float s = {0.03}, int8 z = {0}> {
    scale = ReduceMax<keepdims=0>(x)
    xq = QuantizeLinear(x, scale, z)   xd = DequantizeLinear(xq, scale, z)
    wq = QuantizeLinear(w, s, z)   wd = DequantizeLinear(wq, s, z)   y = Conv<pads=[1,1,1,1]>(xd, wd) }"""


@pytest.fixture(scope="module", autouse=True)
def rtx():
    require_rtx()
    return choose_builder(EngineChoice.RTX)


def test_the_record_counts_int8_kernels_and_the_summary_labels_the_engine(rtx, tmp_path):
    record = build_engine(make_bundle(tmp_path / "b"), rtx, tmp_path / "engines")

    assert (record.flavour, record.int8_kernels, record.kernels) == ("rtx", 1, 2)
    assert [layer.precision for layer in record.layers if is_weighted(layer)] == ["int8", "fp16"]
    assert sorted(path.name for path in (tmp_path / "engines").iterdir()) == [
        f"{record.key}.json",
        f"{record.key}.plan",
    ]
    assert (tmp_path / "engines" / f"{record.key}.plan").read_bytes()[:4] == b"vtrt"
    summary = describe_engine(record)
    for words in ("for RTX cards", "1 of 2", "outside INT8 may run in FP16", "Jetson it is only a check"):
        assert words in summary


def test_an_fp16_bundle_gets_fp16_kernels_with_no_flag(rtx, tmp_path):
    record = build_engine(make_bundle(tmp_path / "b", FLOAT_CONV, "fp16"), rtx, tmp_path)

    assert [layer.precision for layer in record.layers if is_weighted(layer)] == ["fp16"]
    assert "all layers may run in FP16" in describe_engine(record)


@pytest.mark.parametrize("graph", [CONV_SILU, SCALES_ON_THE_REDUCED_AXIS], ids=["fused", "cast first"])
def test_a_fused_float_kernel_is_counted_and_not_as_int8(rtx, tmp_path, graph):
    record = build_engine(make_bundle(tmp_path / "b", graph), rtx, tmp_path)
    assert (record.int8_kernels, record.kernels) == (0, 1)


def test_input_names_are_not_read_as_patterns(rtx, tmp_path):
    graph = 'g (float[N,16,8,8] "x[0]") => (float[N,16,8,8] y) { y = Conv<pads=[1,1,1,1]>("x[0]", w) }'
    assert build_engine(make_bundle(tmp_path / "b", graph, "fp32"), rtx, tmp_path).kernels == 1


def test_the_sample_detector_runs_in_int8_as_its_manifest_says(rtx, detector_bundle, tmp_path):
    bundle = Bundle.open(detector_bundle)
    record = build_engine(bundle, rtx, tmp_path)

    assert record.int8_kernels == bundle.manifest.coverage.int8_layers > 0
    assert (record.takes_pixels, record.batches, record.float_precision) == (True, True, "fp16")


def test_non_max_suppression_which_rtx_lacks_goes_to_the_cpu(rtx, tmp_path):
    record = build_engine(make_bundle(tmp_path / "b", WITH_NMS, "fp16"), rtx, tmp_path)
    assert record.cpu_nodes == ["kept"]


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (UNKNOWN_OPERATOR, "First error: .*Frobnicate.*Plugin not found"),
        (
            TOP_4000,
            "First error: .*K exceeds the maximum",
        ),
        (RUN_TIME_SCALE, "crashed: its process died of signal 11"),
    ],
    ids=["parser", "builder", "segfault"],
)
def test_a_failed_build_is_explained_and_writes_nothing(rtx, tmp_path, graph, words):
    with pytest.raises(MachineError, match=words) as caught:
        build_engine(make_bundle(tmp_path / "b", graph, "fp32"), rtx, tmp_path / "engines")

    assert "cudaError 35" not in str(caught.value)
    assert not (tmp_path / "engines").exists()


def test_the_command_builds_once_and_finds_an_engine_in_the_bundle(tmp_path):
    bundle, folder = make_bundle(tmp_path / "bündle one").path, tmp_path / "kept"
    command = ["engine", bundle, "--engine", "rtx", "--engine-dir", folder]

    built = json.loads(quantrt(*command, "--json").stdout)
    assert (built["reused"], built["int8_kernels"]) == (False, 1)
    assert sorted(path.name for path in bundle.iterdir()) == ["manifest.json", "model.onnx"]
    assert f"Reused {built['plan']}" in quantrt(*command).stdout

    shutil.move(folder, bundle / "engines")
    assert f"Reused {bundle / 'engines'}" in quantrt(*command).stdout
    assert not folder.exists()


def test_the_stored_api_is_what_the_dump_script_reads_from_the_real_binding():
    stored = (HERE / "api" / f"{RTX_VERSION}.json").read_text()
    if importlib.import_module("tensorrt_rtx").__version__ != json.loads(stored)["version"]:
        pytest.skip("another release of TensorRT-RTX is installed")
    command = [sys.executable, HERE / "dump_api.py", "tensorrt_rtx"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == stored
