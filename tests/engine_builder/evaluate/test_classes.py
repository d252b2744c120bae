"""The gate judges each class and each label, and calibration keeps the samples that alone show one."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

import quantrt
from engine_builder.data.samples import Samples
from engine_builder.evaluate.classes import ClassSurvey, ClassTally
from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.pipeline import convert
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from engine_builder.pipeline.summary import describe_accuracy
from quantrt.errors import VerdictError
from quantrt.options import BackendChoice
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.decoders.decoded import Rows
from quantrt.vision.decoders.semantic import Semantic
from quantrt.vision.results import Detections, Segmentation
from tests.classifiers import colour_classifier, inspection_model, part_image


def parts(folder, seed, count=100, defects=3):
    rng = np.random.default_rng(seed)
    folder.mkdir()
    for index, name in enumerate(rng.permutation(count)):
        Image.fromarray(part_image(rng, index % 2, index < defects)).save(folder / f"{name:03}.png")
    return folder


def build_inspection(tmp_path, seed, effort="fast", **options):
    model, spec = inspection_model(tmp_path)
    calib = parts(tmp_path / "calib", seed, **options)
    return quantrt.build(model, tmp_path / "b", config=spec, calib=calib, effort=effort, engine="none")


@pytest.mark.parametrize(("seed", "effort", "defects"), [(0, "fast", 3), (1, "default", 2), (2, "fast", 1)])
def test_a_class_that_only_outlier_samples_show_survives(seed, effort, defects, tmp_path):
    bundle = build_inspection(tmp_path, seed, effort, defects=defects)
    rng, accuracy = np.random.default_rng(99), bundle.manifest.accuracy
    with quantrt.load(bundle, backend="onnxruntime") as model:
        found = [model.predict(part_image(rng, n % 2, True)).result.class_ids[0] == 2 for n in range(50)]
    assert accuracy.verdict == "pass" and sum(found) >= 45
    assert accuracy.unchecked_classes == ["defect"] * (defects == 1)


def test_a_rare_class_that_stays_lost_fails_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "cover_pinned", lambda solution, _: solution)
    with pytest.raises(VerdictError, match="worst_class_recall is 0 for 'defect'"):
        build_inspection(tmp_path, 0)


def test_a_class_that_the_images_never_show_is_named(tmp_path):
    bundle = build_inspection(tmp_path, 0, count=32, defects=0)
    assert bundle.manifest.accuracy.unseen_classes == ["defect"]
    assert "never finds them in this data: defect." in (bundle.path / "report.html").read_text()


def test_a_label_that_is_never_on_fails(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for index, colour in enumerate(rng.integers(0, 256, (40, 3), np.uint8)):
        Image.fromarray(np.full((32, 32, 3), colour)).save(tmp_path / f"images/{index}.png")
    for name, last in (("good", -2), ("lost", -50)):
        onnx.save(colour_classifier([3, 3, last]), tmp_path / f"{name}.onnx")
    (tmp_path / "spec.toml").write_text('preset = "yolo-cls"\n[decoder]\nactivation = "sigmoid"\n')
    options = {"config": tmp_path / "spec.toml", "precision": "fp32", "engine": "none"}
    bundle = quantrt.build(tmp_path / "lost.onnx", tmp_path / "b", **options).path
    data, source, backend = tmp_path / "images", tmp_path / "good.onnx", BackendChoice.ONNXRUNTIME
    accuracy = evaluate(EvalOptions(bundle=bundle, data=data, source=source, backend=backend)).accuracy
    assert missed(accuracy) == {"label_score_error": None, "worst_class_recall": "2"}


def missed(accuracy):
    assert accuracy.verdict == "fail"
    return {measure.name: measure.label for measure in accuracy.measures if not measure.passed}


def gate_of(decoder, pairs):
    spec = SimpleNamespace(decoder=decoder, labels=["a", "b", "c"])
    gate = Gate(SimpleNamespace(spec=spec, outputs=[], decoder=lambda: decoder), gate_limits(decoder.task))
    for pair in pairs:
        gate.add_decoded(*pair)
    return gate.verdict()


def test_a_lone_label_that_is_never_off_fails():
    pairs = [(np.array([0.02 if index < 2 else 0.98]), np.array([0.98])) for index in range(40)]
    assert missed(gate_of(Classify(activation="sigmoid"), pairs)) == {"worst_class_recall": "not a"}


def test_near_ties_pass_and_show_in_the_plain_agreement():
    sure, tie = np.eye(3) * 0.97 + 0.01, np.array([0.49, 0.48, 0.03])
    pairs = [(sure[index % 2],) * 2 for index in range(33)] + [(tie, tie[[1, 0, 2]])] * 7
    accuracy = gate_of(Classify(), pairs)
    assert accuracy.verdict == "pass"
    assert "top1_agreement 0.998, top1_unweighted 0.825" in describe_accuracy(accuracy)[1]


def test_a_rare_class_of_a_detector_cannot_vanish():
    corners = np.arange(4)[:, None] * 20.0 + [0, 0, 10, 10]
    common, rare = (Detections(corners, np.full(4, 0.8), np.array([0, 0, 0, last])) for last in (0, 1))
    pairs = [(common, common)] * 14 + [(rare, rare[:3])] * 2
    assert missed(gate_of(Rows(), pairs)) == {"worst_class_recall": "b"}
    assert gate_of(Rows(), pairs[:-1]).unchecked_classes == ["b"]


def test_a_thin_class_of_a_segmenter_cannot_vanish():
    source = np.zeros((100, 100), np.uint8)
    source[:40], source[70, :30] = 1, 2
    pairs = [(Segmentation(source), Segmentation(source % 2))] * 16
    accuracy = gate_of(Semantic(), pairs)
    assert missed(accuracy) == {"worst_class_recall": "c"}
    assert "worst_class_recall 0 (c)" in describe_accuracy(accuracy)[1]


@pytest.mark.parametrize("seed", range(20))
def test_both_sides_of_the_split_get_each_rare_class(seed):
    items = [(None, index) for index in range(64)]
    evidence = {item: {0: 1.0} for item in items}
    rare = np.random.default_rng(seed).permutation(64)[:6]
    for index, class_id in zip(rare, [1, 1, 2, 2, 2, 3], strict=True):
        evidence[items[index]] = {class_id: 1.0}
    survey = ClassSurvey(evidence)
    rest, held_out = survey.stratify(*Samples(items, None, {}).split(16), used=())

    def classes(samples):
        return [class_id for item in samples.items for class_id in evidence[item]]

    assert len(held_out) == 16 and sorted([*rest.items, *held_out.items], key=items.index) == items
    assert (set(classes(rest)), set(classes(held_out))) == ({0, 1, 2, 3}, {0, 1, 2})
    checked = classes(held_out) + classes(survey.witnesses(rest, held_out))
    assert [checked.count(class_id) for class_id in (1, 2, 3)] == [2, 2, 1]


@pytest.mark.parametrize(
    ("images", "judged"),
    [
        ([(1.0, 0), (0.8, 1)], False),
        ([(1.0, 0), (0.8, 0)], True),
        ([(1.0, 1), (0.8, 1)], True),
        ([(1.0, 0), (1.0, 0), (0.8, 1)], True),
        ([(1.0, 0)], False),
    ],
)
def test_no_class_fails_on_a_single_image(images, judged):
    tally = ClassTally()
    for evidence, recall in images:
        tally.add(evidence, recall)
    assert tally.can_be_judged(0.5) == judged
