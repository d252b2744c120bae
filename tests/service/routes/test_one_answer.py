"""Calibration, `predict` and the server see the same pixels, and none hides an impossible score."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import quantrt
from engine_builder.data.samples import open_samples
from quantrt.demo.scenes import make_scene

DETECT = "/v1/models/detector/detect"


def edited(bundle, folder, table, **keys):
    shutil.copytree(bundle, folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["spec"][table] |= keys
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


@pytest.fixture(scope="module")
def jpeg_4k(tmp_path_factory):
    """Grainy, so that a decode at reduced scale and a plain resize give different pixels."""
    rng, path = np.random.default_rng(3), tmp_path_factory.mktemp("large") / "4k.jpg"
    rgb = np.asarray(Image.fromarray(make_scene(rng).rgb).resize((3840, 2160), Image.NEAREST))
    Image.fromarray(rgb ^ rng.integers(0, 16, (2160, 3840, 1), np.uint8)).save(path, quality=90)
    return path


def test_a_4k_jpeg_gives_one_answer_everywhere_under_either_setting(
    serve, detector_bundle, jpeg_4k, tmp_path
):
    answers = []
    for scaled in (True, False):
        bundle = edited(detector_bundle, tmp_path / str(scaled), "preprocess", scaled_decode=scaled)
        served = serve({"detector": bundle})[0].post(DETECT, content=jpeg_4k.read_bytes()).json()
        with quantrt.load(bundle, backend="onnxruntime", threads=1) as model:
            predicted = model.predict(jpeg_4k)
            samples = open_samples(jpeg_4k, model.bundle.manifest.inputs, model.pipeline)
            (feeds,), (sample,) = samples, samples.in_full()
            evaluated = model.finish(model.run(feeds), sample.framing).to_dict(predicted.labels)

        assert served["detections"] == predicted.to_dict()["detections"] == evaluated["detections"] != []
        assert served["image"] == predicted.to_dict()["image"] == {"width": 3840, "height": 2160}
        assert predicted.image_rgb.shape == sample.rgb.shape == (2160, 3840, 3)
        assert "warning" not in served and predicted.warning is None
        answers.append(served["detections"])
    assert answers[0] != answers[1]


def test_a_small_jpeg_is_decoded_in_full(detector_bundle, tmp_path):
    Image.new("RGB", (640, 480)).save(tmp_path / "vga.jpg")
    with quantrt.load(detector_bundle, backend="onnxruntime") as model:
        assert model.pipeline.load(tmp_path / "vga.jpg").pixels.shape == (480, 640, 3)


def test_an_impossible_score_is_flagged_in_each_reply_and_logged_once(
    serve, detector_bundle, scene_folder, monkeypatch, caplog
):
    found = quantrt.Detections(np.array([[1.0, 1, 9, 9]]), np.array([657.0]), np.array([0]))
    monkeypatch.setattr("quantrt.spec.pipeline.Pipeline.decode", lambda *_: found)
    image = scene_folder / "00.jpg"
    with quantrt.load(detector_bundle, backend="onnxruntime") as model:
        replies = [model.predict(image).to_dict() for _ in range(2)]
    assert caplog.text.count("657 is outside 0 to 1") == 1
    replies.append(serve({"detector": detector_bundle})[0].post(DETECT, content=image.read_bytes()).json())

    assert all("657 is outside 0 to 1" in reply["warning"] for reply in replies)
