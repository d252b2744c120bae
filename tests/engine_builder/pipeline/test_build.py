"""What a good build writes and says."""

import json
import shutil
import struct

import numpy as np
import onnx
import pytest

import quantrt as api
from quantrt.options import Precision
from tests import networks
from tests.commands import SAMPLES, quantrt
from tests.graphs import built, checked, int8_layers, ops, run, scales_at, sqnr


def test_run_time_scales_end_as_one_constant_for_each_layer(detector_bundle):
    source, result = onnx.load(SAMPLES / "detector.onnx"), checked(onnx.load(detector_bundle / "model.onnx"))
    assert "ReduceMax" in ops(source) and "ReduceMax" not in ops(result)
    assert len(int8_layers(result)) == ops(source).count("Conv")
    assert (result.graph.input, result.graph.output) == (source.graph.input, source.graph.output)


def test_the_cache_fits_the_float_graph_and_holds_the_scales_of_the_model(segmenter_bundle):
    header, *lines = (segmenter_bundle / "calibration.cache").read_text().splitlines()
    cache = {
        name: struct.unpack(">f", bytes.fromhex(bits))[0]
        for name, bits in (row.rsplit(": ", 1) for row in lines)
    }
    floats, result = (onnx.load(segmenter_bundle / name) for name in ("float.onnx", "model.onnx"))
    assert header.startswith("TRT-") and "QuantizeLinear" not in ops(floats)
    for conv in (node for node in floats.graph.node if node.op_type == "Conv"):
        assert cache[conv.input[0]] == scales_at(result, conv.name)[0]
    assert sqnr(run(onnx.load(SAMPLES / "segmenter.onnx")), run(floats)) > 90


def test_the_cpu_backend_gives_the_probes_outputs(segmenter_bundle):
    """The probe comes from unfused float kernels, which cannot saturate on any CPU."""
    with (
        np.load(segmenter_bundle / "probe.npz") as probe,
        api.load(segmenter_bundle, backend="onnxruntime") as model,
    ):
        assert sqnr(probe["0/output/logits"], model.run({"images": probe["0/input/images"]})["logits"]) > 45


def test_the_same_inputs_give_the_same_bytes_and_the_summary_says_what_next(
    segmenter_bundle, scene_folder, tmp_path
):
    data = shutil.copytree(scene_folder, tmp_path / "my pictures")
    (data / "broken.jpg").write_bytes(b"\xff\xd8")
    options = ["--config", SAMPLES / "segmenter.toml", "--calib", data, "--engine", "none", "--no-probe"]
    fresh = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = quantrt(
        "build", SAMPLES / "segmenter.onnx", "--out", "my bundle", *options, cwd=tmp_path, env=fresh
    )
    assert (tmp_path / "my bundle" / "model.onnx").read_bytes() == (
        segmenter_bundle / "model.onnx"
    ).read_bytes()
    assert "broken.jpg" in done.stderr
    assert not (tmp_path / "my bundle" / "probe.npz").exists()
    for words in (
        "Calibrated activations",
        "Accuracy: pass",
        "quantrt serve 'my bundle'",
        "quantrt engine 'my bundle'",
    ):
        assert words in done.stdout


@pytest.mark.parametrize("precision", [Precision.FP16, Precision.FP32])
def test_a_float_build_strips_the_pairs_and_needs_no_data(precision, tmp_path):
    result, manifest = built(onnx.load(SAMPLES / "detector.onnx"), tmp_path, samples=0, precision=precision)
    assert "QuantizeLinear" not in ops(result)
    assert (manifest.coverage.int8_layers, manifest.accuracy.verdict) == (0, "unverified")
    assert manifest.output_sqnr_db > 20


def test_json_output_and_a_portable_model_that_needs_no_change(tmp_path):
    result, _ = built(networks.make(networks.resnet), tmp_path)
    done = quantrt(
        "build", tmp_path / "bundle" / "model.onnx", "--out", tmp_path / "b", "--engine", "none", "--json"
    )
    report = json.loads(done.stdout)
    assert (report["changes"], report["engine"], report["coverage"]["int8_multiply_add_share"]) == (
        [],
        None,
        1,
    )
    assert onnx.load(tmp_path / "b" / "model.onnx") == result


@pytest.mark.parametrize(
    "name", ["tf23_yolo_runtime_scale", "torch_eager_deeplab_fbgemm", "_broken/tf_yolo_runtime_per_channel"]
)
def test_files_from_real_exporters(name, shared, tmp_path):
    folder = shared / "corpus" / name
    data = (
        folder / "calib.npz"
        if (folder / "calib.npz").exists()
        else folder.parents[1] / "tf_yolo_runtime_scale" / "calib.npz"
    )
    source = onnx.load(folder / "model.onnx")
    with np.load(data) as arrays:
        samples = [{source.graph.input[0].name: sample[None]} for sample in arrays[arrays.files[0]]]
    result, manifest = built(source, tmp_path, samples)
    with np.load(folder / "check.npz") as check:
        (image,) = (check[spec.name][:1] for spec in manifest.inputs)
        wanted = np.concatenate([check[spec.name][0].ravel() for spec in manifest.outputs])
    assert sqnr(wanted, run(result, {manifest.inputs[0].name: image})) > 26
    assert manifest.coverage.int8_multiply_add_share > 0.9
