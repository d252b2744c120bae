"""The gate passes sound models, and fails those that tensor metrics would let through."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import quantrt as api
from engine_builder.data.samples import open_samples
from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.ir.edit import Editor, bypass, tidy
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.specs.fit import fit_spec
from quantrt.bundle import Bundle
from quantrt.errors import InputError, VerdictError
from quantrt.spec.file import read_spec
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.results import Detections, Segmentation
from quantrt.vision.tasks.detection import BoxAgreement
from quantrt.vision.tasks.segmentation import MaskAgreement
from tests import networks
from tests.commands import SAMPLES, quantrt
from tests.graphs import built


def judged(bundle, folder, *, edit=None, after=lambda outputs: outputs, count=16, spec=None):
    """The verdict on the bundle's float graph, tampered with, against the source."""
    manifest = Bundle.open(bundle).manifest
    pipeline = Pipeline(spec or manifest.spec, manifest.inputs[0], manifest.outputs)
    graph = load_graph(bundle / "float.onnx")
    if edit:
        edit(graph)
        tidy(graph)
    candidate, samples = Runner(graph), open_samples(folder, manifest.inputs, pipeline, count)
    source = Runner(load_graph(SAMPLES / f"{bundle.name}.onnx"))
    gate = Gate(pipeline, gate_limits(manifest.spec.task))
    return gate.compare(samples.in_full(), source, lambda feeds: after(candidate(feeds)))


def missed(accuracy):
    return {measure.name for measure in accuracy.measures if not measure.passed}


def test_both_samples_pass_on_images_that_calibration_did_not_use(detector_bundle, segmenter_bundle):
    for bundle in (detector_bundle, segmenter_bundle):
        manifest = Bundle.open(bundle).manifest
        assert (manifest.accuracy.verdict, manifest.accuracy.samples, manifest.calibration.samples) == (
            "pass",
            8,
            24,
        )
    assert set(manifest.accuracy.class_agreement) == {"background", "circle", "square", "triangle"}


def test_halved_scores_fail(detector_bundle, scene_folder):
    def halve(outputs):
        for grid in outputs.values():
            half = 0.5 / (1 + np.exp(-grid[:, 4::8].astype(np.float64)))
            grid[:, 4::8] = np.log(half / (1 - half))
        return outputs

    assert judged(detector_bundle, scene_folder).verdict == "pass"
    accuracy = judged(detector_bundle, scene_folder, after=halve)
    assert accuracy.verdict == "fail"
    assert missed(accuracy) == {"recall", "score_drift", "confirmed_boxes", "worst_class_recall"}


def test_lost_relus_fail(segmenter_bundle, scene_folder):
    def lose_relus(graph):
        for node in [node for node in graph.nodes if node.op == "Relu"]:
            bypass(graph, node)

    assert judged(segmenter_bundle, scene_folder, edit=lose_relus).verdict == "fail"


def test_a_relu_fused_ahead_of_the_residual_add_fails(shared):
    """On a real network: the sample segmenter is too shallow to suffer from it."""
    path = shared / "models" / "deeplabv3_257" / "model.onnx"
    source, broken = load_graph(path), load_graph(path)
    editor = Editor(broken)
    for add in [node for node in broken.nodes if node.op == "Add"]:
        add.inputs[0] = editor.add("Relu", "early", [add.inputs[0]])
    tidy(broken)
    pipeline = fit_spec(read_spec(Path(__file__).parents[3] / "benchmarks/models/deeplabv3_257.toml"), source)
    samples = open_samples(shared / "images" / "calib" / "images", [pipeline.image_input], pipeline, 8)
    gate = Gate(pipeline, gate_limits("segmentation"))
    assert gate.compare(samples.in_full(), Runner(source), Runner(broken)).verdict == "fail"


def test_too_few_images_or_a_blind_source_is_never_a_pass(detector_bundle, segmenter_bundle, scene_folder):
    assert judged(segmenter_bundle, scene_folder, count=4).verdict == "unverified"
    for bundle in (detector_bundle, segmenter_bundle):
        spec = Bundle.open(bundle).manifest.spec
        washed_out = spec.preprocess.model_copy(update={"std": (255.0 * 255,) * 3})
        accuracy = judged(bundle, scene_folder, spec=spec.model_copy(update={"preprocess": washed_out}))
        assert accuracy.verdict == "unverified"
        assert "pre-processing" in accuracy.advice[0]


def test_box_measures_on_known_boxes():
    def boxes(*rows):
        table = np.array(rows, float)
        return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))

    agreement = BoxAgreement(threshold=0.5)
    source = boxes([0, 0, 10, 10, 0.8, 0], [20, 0, 30, 10, 0.6, 0], [40, 0, 50, 10, 0.6, 1])
    agreement.add(source, boxes([0, 0, 10, 8, 0.72, 0], [40, 0, 50, 10, 0.6, 2], [20, 0, 30, 10, 0.4, 0]))
    assert agreement.measures() == pytest.approx(
        {"matched_boxes": 0.7, "confirmed_boxes": 0.5, "recall": 0.4, "box_iou": 0.9, "score_drift": 0.2}
    )


def test_mask_measures_on_known_masks():
    agreement = MaskAgreement()
    agreement.add(
        *(Segmentation(np.array([row], np.uint8)) for row in ([0] * 6 + [1] * 4, [0] * 8 + [1] * 2))
    )
    assert agreement.by_class() == pytest.approx({0: 0.75, 1: 0.5})
    measures = agreement.measures()
    assert (measures["pixel_agreement"], measures["foreground_iou"]) == pytest.approx((0.8, 0.5))


@pytest.mark.parametrize("text", ["recall", "recall=high", "recall=90", "recall=nan", "speed=1"])
def test_a_bad_threshold_is_refused(text):
    with pytest.raises(InputError, match="--threshold"):
        gate_limits("detection", [text])


@pytest.mark.parametrize(("limit", "verdict"), [(None, "unverified"), (20, "pass"), (90, "fail")])
def test_plain_tensors_fail_only_under_min_sqnr(limit, verdict, tmp_path):
    assert built(networks.make(networks.vgg), tmp_path, min_sqnr_db=limit)[1].accuracy.verdict == verdict


def test_a_failure_exits_1_blames_layers_spares_the_good_bundle_and_is_refused(
    detector_bundle, scene_folder, tmp_path
):
    good = shutil.copytree(detector_bundle, tmp_path / "b")
    options = ["--config", SAMPLES / "detector.toml", "--calib", scene_folder, "--effort", "fast", "--json"]
    done = quantrt(
        "build", SAMPLES / "detector.onnx", "--out", good, *options, "--threshold", "box_iou=1", status=1
    )
    report = json.loads(done.stdout)
    assert "box_iou" in done.stderr
    assert (report["bundle"], report["engine"]) == (str(tmp_path / "b.failed"), None)
    layers = {node.name for node in onnx.load(good / "model.onnx").graph.node}
    assert report["accuracy"]["blamed_layers"] and set(report["accuracy"]["blamed_layers"]) <= layers
    assert Bundle.open(good).manifest.accuracy.verdict == "pass"
    with pytest.raises(VerdictError, match="--allow-failed"):
        api.load(tmp_path / "b.failed", backend="onnxruntime")
    with api.load(tmp_path / "b.failed", backend="onnxruntime", allow_failed=True) as model:
        assert model.task == "detection"


@pytest.mark.parametrize(("limit", "verdict"), [(20, "unverified"), (90, "fail")])
def test_too_few_samples_can_still_miss_min_sqnr(limit, verdict, tmp_path):
    assert built(networks.make(networks.vgg), tmp_path, 10, min_sqnr_db=limit)[1].accuracy.verdict == verdict
