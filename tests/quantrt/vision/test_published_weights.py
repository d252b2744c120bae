"""Published files of the newer families, unchanged, on a photograph of one person."""

import pytest

from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt import load
from quantrt.options import EngineChoice, Precision


@pytest.fixture
def detect(shared, tmp_path):
    def detect(name, **options):
        fixed = {"engine": EngineChoice.NONE, "precision": Precision.FP32, "out": tmp_path / "b"}
        built = build_bundle(BuildOptions(model=shared / f"models/wild/{name}.onnx", **fixed, **options))
        with load(built.bundle.path, backend="onnxruntime") as model:
            image = shared / "images/val/images/000000004395.jpg"
            return model.predict(image).to_dict()["detections"]

    return detect


@pytest.mark.parametrize(("name", "preset"), [("nanodet_m_320", "nanodet"), ("deimv2_atto", "rt-detr-final")])
def test_detectors_find_the_person_first(detect, name, preset):
    best = detect(name, preset=preset)[0]
    assert (best["label"], best["box"]) == ("person", pytest.approx([0, 0, 425, 640], abs=15))


def test_ultraface_with_its_own_labels_gives_only_the_face(detect, shared, tmp_path):
    labels = shared / "models/wild/ultraface_labels.txt"
    (tmp_path / "s.toml").write_text(
        f"preset = 'boxes'\nlabels = '{labels}'\n[preprocess]\nmean = 127\nstd = 128"
    )
    (face,) = detect("ultraface_rfb320", config=tmp_path / "s.toml")
    assert (face["label"], face["box"]) == ("face", pytest.approx([181, 10, 334, 195], abs=8))


@pytest.mark.large
def test_a_pose_model_is_found_from_its_metadata(detect):
    (person,) = detect("yolo11n-pose_int8")
    assert (person["label"], person["score"]) == ("person", pytest.approx(0.92, abs=0.02))
    assert len(person["keypoints"]) == 17
    assert person["keypoints"][0] == pytest.approx([298, 120, 1], abs=8)  # The nose.
