import json
import shutil

import numpy as np
import onnx
import pytest

from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from quantrt.errors import InputError
from quantrt.options import EngineChoice, Precision
from tests.commands import SAMPLES, quantrt
from tests.doubles.machines import pretend_gpu, require_pycuda
from tests.engine_builder.evaluate.labels.datasets import write_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def edited(bundle, folder, **fields):
    copy = shutil.copytree(bundle, folder / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | fields))
    return copy


def test_coco_and_yolo_labels_give_the_same_high_score(detector_bundle, dataset):
    reply = json.loads(quantrt("eval", detector_bundle, "--data", dataset, "--json").stdout)
    yolo = evaluate(EvalOptions(bundle=detector_bundle, data=dataset, labels=dataset / "labels")).labels
    assert (reply["accuracy"]["verdict"], reply["accuracy"]["samples"]) == ("pass", 10)
    assert (reply["labels"]["format"], yolo.format) == ("COCO JSON", "YOLO text")
    assert reply["labels"]["scores"] == yolo.model_dump(mode="json")["scores"]
    assert yolo.scores[0].bundle.value > 60


def test_the_bundle_can_run_on_tensorrt(segmenter_bundle, dataset, tmp_path):
    require_pycuda()
    flags = ["--data", dataset, "--backend", "tensorrt", "--json"]
    env = pretend_gpu(tmp_path, "10.3")
    reply = json.loads(quantrt("eval", segmenter_bundle, *flags, env=env).stdout)
    assert (reply["backend"], reply["accuracy"]["verdict"]) == ("tensorrt", "pass")
    assert reply["labels"]["scores"][0]["bundle"]["value"] > 85
    flags += ["--against-simulation", "--min-sqnr", 40]
    reply = json.loads(quantrt("eval", segmenter_bundle, *flags, env=env).stdout)
    assert (reply["source"], reply["accuracy"]["verdict"]) == (str(segmenter_bundle / "model.onnx"), "pass")


def test_a_failure_exits_1_with_its_scores_and_markdown(segmenter_bundle, dataset, tmp_path):
    flags = ["--data", dataset, "--threshold", "pixel_agreement=1", "--markdown", tmp_path / "ci.md"]
    said = quantrt("eval", segmenter_bundle, *flags, status=1).stdout
    text = (tmp_path / "ci.md").read_text(encoding="utf-8")
    assert "Accuracy: fail" in said
    assert "| ≥ 1 | FAIL |" in text
    assert float(text.split("| mIoU | ")[1].split()[0]) > 85


def test_a_bundle_that_failed_its_gate_opens_and_few_samples_are_unverified(
    detector_bundle, dataset, tmp_path
):
    bundle = edited(detector_bundle, tmp_path, accuracy={"verdict": "fail"})
    result = evaluate(EvalOptions(bundle=bundle, data=dataset, max_samples=3))
    assert (result.accuracy.verdict, result.labels.pictures) == ("unverified", 3)


def test_fp16_is_not_passed_on_the_cpu(detector_bundle, dataset, tmp_path):
    bundle = edited(detector_bundle, tmp_path, precision="fp16")
    assert (
        evaluate(EvalOptions(bundle=bundle, data=dataset, backend="onnxruntime")).accuracy.verdict
        == "unverified"
    )


@pytest.mark.parametrize(("name", "cause"), [("gone.onnx", "no longer at"), ("detector.onnx", "has changed")])
def test_a_moved_or_changed_source_is_named(name, cause, detector_bundle, dataset, tmp_path):
    bundle = edited(detector_bundle, tmp_path, source={"path": str(SAMPLES / name), "sha256": "0"})
    (bundle / "float.onnx").unlink()
    with pytest.raises(InputError, match=f"{cause}.*--source"):
        evaluate(EvalOptions(bundle=bundle, data=dataset))


def test_another_source_is_compared_if_it_fits(detector_bundle, dataset, tmp_path):
    model = onnx.compose.add_prefix(onnx.load(SAMPLES / "detector.onnx"), "other/")
    for node in (node for node in model.graph.node if node.op_type in ("Relu", "LeakyRelu")):
        node.op_type = "Identity"
        del node.attribute[:]
    onnx.save(model, tmp_path / "other.onnx")
    result = evaluate(EvalOptions(bundle=detector_bundle, data=dataset, source=tmp_path / "other.onnx"))
    assert result.labels.scores[0].difference.value > 50
    assert "not the file that this bundle was built from" in result.notes[0]
    with pytest.raises(InputError, match="but the bundle"):
        evaluate(EvalOptions(bundle=detector_bundle, data=dataset, source=SAMPLES / "segmenter.onnx"))


def test_plain_tensors_are_held_to_min_sqnr_and_not_thinned(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 13]> g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "relu.onnx")
    onnx.save(onnx.parser.parse_model(text.replace("Relu", "Abs")), tmp_path / "abs.onnx")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((1100, 4), np.float32))
    plain = {"precision": Precision.FP32, "engine": EngineChoice.NONE}
    build_bundle(BuildOptions(model=tmp_path / "relu.onnx", out=tmp_path / "b", **plain))

    def accuracy(**more):
        return evaluate(EvalOptions(bundle=tmp_path / "b", data=tmp_path / "x.npy", **more)).accuracy

    assert (accuracy().verdict, accuracy().samples) == ("unverified", 1100)
    assert accuracy(min_sqnr_db=30).verdict == "pass"
    assert accuracy(min_sqnr_db=30, source=tmp_path / "abs.onnx").verdict == "fail"
    with pytest.raises(InputError, match="Drop --labels"):
        accuracy(labels=tmp_path)
