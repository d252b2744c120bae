import shutil

import numpy as np
import pytest
from PIL import Image

import quantrt
from quantrt.errors import InputError
from quantrt.spec.file import read_spec
from tests.service.doubles import Gate, edit_manifest, until
from tests.service.images import JPEG, SCENE, assert_finds_the_shapes, saved

DETECT = "/v1/models/detector/detect"
# The scene lies in a large image, where the model's input shrinks its shapes to a few pixels.
LARGE = np.pad(SCENE.rgb, ((500, 580), (700, 740), (0, 0)), "edge")
PPM, ROI = saved(Image.fromarray(LARGE), "PPM"), "700,500,1180,860"


def in_the_scene(reply):
    moved = [each | {"box": np.subtract(each["box"], [700, 500] * 2)} for each in reply["detections"]]
    return {"image": {"width": 480, "height": 360}, "detections": moved}


def test_tiles_find_what_the_whole_image_misses(serve, detector_bundle, like_a_gpu):
    client, _ = serve({"detector": detector_bundle})
    assert len(client.post(DETECT, content=PPM).json()["detections"]) < 3
    reply = client.post(f"{DETECT}?tile=480&score_threshold=0.9", content=PPM).json()
    assert_finds_the_shapes(in_the_scene(reply))
    assert client.post(f"{DETECT}?tile=480&format=overlay", content=JPEG).status_code == 200


def test_a_region_gives_the_result_of_its_crop_in_the_images_pixels(client, detector_bundle):
    reply = client.post(f"{DETECT}?roi={ROI}", content=PPM).json()
    assert_finds_the_shapes(in_the_scene(reply))
    with quantrt.load(detector_bundle, backend="onnxruntime", threads=1) as model:
        assert model.predict(LARGE, roi=(700, 500, 1180, 860)).to_dict()["detections"] == reply["detections"]
    segment, crop = "/v1/models/segmenter/segment", saved(Image.fromarray(SCENE.rgb), "PPM")
    areas = [
        [each["area"] for each in client.post(url, content=body).json()["segments"][1:]]
        for url, body in ((f"{segment}?roi={ROI}", PPM), (segment, crop))
    ]
    assert areas[0] == areas[1] != []


def test_the_spec_gives_defaults_that_a_request_overrides(serve, detector_bundle, tmp_path):
    bundle = shutil.copytree(detector_bundle, tmp_path / "m")
    edit_manifest(bundle, spec=quantrt.Bundle.open(bundle).manifest.spec.model_dump() | {"tile": 480})
    client, _ = serve({"detector": bundle})
    assert_finds_the_shapes(in_the_scene(client.post(f"{DETECT}?score_threshold=0.9", content=PPM).json()))
    assert len(client.post(f"{DETECT}?tile=0", content=PPM).json()["detections"]) < 3

    (spec := tmp_path / "spec.toml").write_text("tile = 640\nroi = [0, 10, 900, 700]")
    assert read_spec(spec, "yolox").spec.roi == (0, 10, 900, 700)
    with pytest.raises(InputError, match="classification model takes no tile"):
        read_spec(spec, "imagenet")


def test_tiles_count_against_the_queue_and_stop_at_the_deadline(serve, detector_bundle, pool):
    client, repository = serve({"detector": detector_bundle}, max_queue=4)
    served = repository.find("detector")
    with Gate(served) as gate:
        late = pool.submit(client.post, f"{DETECT}?tile=64&timeout_ms=1000", content=JPEG)
        gate.await_call()
        assert client.post(DETECT, content=JPEG).status_code == 429
        assert late.result().status_code == 504
    until(lambda: served.queue_depth == 0)
    assert len(gate.feeds) == 1


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        ("tile=32&tile_overlap=0.5", 400, "the limit is 256"),
        ("roi=500,0,600,50", 400, "outside the 480x360"),
        ("roi=0,0,0.5,0.5", 422, "in pixels"),
        ("tile=640&tile_overlap=128", 422, "a fraction"),
        ("tile_overlap=0.1", 422, "without tile"),
    ],
)
def test_wrong_tiles_say_why(client, query, status, cause):
    reply = client.post(f"{DETECT}?{query}", content=JPEG)
    assert reply.status_code == status and cause in reply.json()["error"]
