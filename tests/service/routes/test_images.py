import io
import json
import shutil
from urllib.parse import unquote

import numpy as np
import pytest
from PIL import Image

from quantrt.errors import MachineError
from service.http.schemas import reply_model, served_tasks
from service.telemetry.metrics import STAGES
from tests.quantrt.vision.masks import decode_rle
from tests.service.images import JPEG, SCENE, assert_finds_the_shapes, saved

DETECT, SEGMENT = "/v1/models/detector/detect", "/v1/models/segmenter/segment"


def assert_error(reply, status, *words):
    assert (reply.status_code, list(reply.json())) == (status, ["error"]), reply.text
    assert all(word in reply.json()["error"] for word in words), reply.text


def test_detect_finds_the_shapes_and_names_backend_and_stages(client):
    reply = client.post(DETECT, content=JPEG).json()
    assert_finds_the_shapes(reply)
    assert reply_model(served_tasks()["detect"]).model_validate(reply).model_dump(exclude_unset=True) == reply
    assert (reply["model"], reply["backend"]) == ("detector", "onnxruntime")
    assert tuple(reply["timing_ms"]) == STAGES
    *stages, total = reply["timing_ms"].values()
    assert total == pytest.approx(sum(stages), abs=0.01)


def test_parameters_apply_to_their_own_request_only(client):
    def scores(**parameters):
        reply = client.post(DETECT, content=JPEG, params=parameters).json()
        return [found["score"] for found in reply["detections"]]

    usual = scores()
    assert scores(max_detections=1) == [max(usual)]
    assert scores(score_threshold=1) == []
    assert len(scores(score_threshold=0, iou_threshold=1)) > len(scores(score_threshold=0, iou_threshold=0))
    assert scores() == usual


def test_boxes_are_in_the_pixels_of_a_phones_image_as_shown(client):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(SCENE.rgb)).save(file, "JPEG", exif=exif, quality=95)
    assert_finds_the_shapes(client.post(DETECT, content=file.getvalue()).json())


def test_segment_gives_the_same_true_masks_as_json_and_as_png(client):
    reply = client.post(SEGMENT, content=JPEG).json()
    png = client.post(SEGMENT, content=JPEG, params={"format": "png"})
    label_map = np.asarray(Image.open(io.BytesIO(png.content)))

    assert (
        reply_model(served_tasks()["segment"]).model_validate(reply).model_dump(exclude_unset=True) == reply
    )
    assert (label_map == SCENE.label_map)[(label_map | SCENE.label_map) > 0].mean() > 0.85
    assert sum(segment["area"] for segment in reply["segments"]) == label_map.size
    for segment in reply["segments"]:
        np.testing.assert_array_equal(decode_rle(segment["rle"]), label_map == segment["class_id"])
    assert (png.headers["content-type"], png.headers["quantrt-backend"]) == ("image/png", "onnxruntime")
    assert tuple(entry.split(";dur=")[0] for entry in png.headers["server-timing"].split(", ")) == STAGES


def test_wrong_requests_say_what_is_right(client):
    assert_error(client.post("/v1/models/detectr/detect", content=JPEG), 404, "'detectr'", "'detector'")
    assert_error(client.post("/detect", content=JPEG), 404, "/v1/models")
    assert_error(client.post("/v1/models/segmenter/detect", content=JPEG), 400, SEGMENT)
    assert_error(client.post("/v1/models/detector/segment", content=JPEG), 400, DETECT)
    assert_error(client.get(DETECT), 405, "Use POST")
    assert client.get(DETECT).headers["allow"] == "POST"
    assert_error(client.post(DETECT), 400, "no body")
    assert_error(client.post(DETECT, content=b"hello"), 400, "not an image")
    assert_error(client.post(DETECT, content=JPEG[:2000]), 400, "cut off")


def test_bad_parameters_are_refused_by_name(client):
    refused = {
        "score_threshold": ["nan", "inf", "-0.1", "25", "0,5", "high"],
        "iou_threshold": ["NaN", "1.01"],
        "max_detections": ["0", "1.5", "2001", "9" * 5000],
        "classes": ["cat", "3", "-1", "circle,²"],
        "timeout_ms": ["0", "inf"],
        "format": ["png"],
        "threshold": ["0.5"],
    }
    for name, values in refused.items():
        for value in values:
            assert_error(client.post(DETECT, content=JPEG, params={name: value}), 422, name)
    assert_error(client.post(SEGMENT + "?format=jpg", content=JPEG), 422, "'png'")
    assert_error(client.post(SEGMENT + "?score_threshold=0.5", content=JPEG), 422, "score_threshold")


@pytest.mark.parametrize(
    ("failure", "shown"), [(MachineError("The GPU is gone."), "GPU is gone"), (KeyError("secret"), "its log")]
)
def test_a_failing_backend_gives_a_json_500_and_the_server_goes_on(serve, detector_bundle, failure, shown):
    def fail(feeds):
        raise failure

    client, repository = serve({"detector": detector_bundle})
    backend = repository.find("detector").model.backend
    backend.run = fail
    reply = client.post(DETECT, content=JPEG, headers={"connection": "close"})
    del backend.run

    assert (reply.status_code, shown.lower() in reply.json()["error"].lower()) == (500, True)
    assert "secret" not in reply.text
    assert_finds_the_shapes(client.post(DETECT, content=JPEG).json())


def test_a_model_of_plain_tensors_is_listed_but_takes_no_images(serve, detector_bundle, tmp_path):
    manifest = shutil.copytree(detector_bundle, tmp_path / "plain") / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "spec": None}))
    client, _ = serve({"plain": manifest.parent})
    (listed,) = client.get("/v1/models").json()["models"]
    assert (listed["task"], listed["route"], listed["labels"]) == (None, None, [])
    assert_error(client.post("/v1/models/plain/detect", content=JPEG), 400, "--preset")


def test_an_odd_name_works_through_the_route_that_is_listed(serve, segmenter_bundle):
    name = '猫 "v2" 100%?#\\'
    client, _ = serve({name: segmenter_bundle})
    (listed,) = client.get("/v1/models").json()["models"]
    assert client.post(listed["route"], content=JPEG).json()["model"] == listed["name"] == name
    assert (
        unquote(client.post(listed["route"] + "?format=png", content=JPEG).headers["quantrt-model"]) == name
    )


def test_models_and_probes(client):
    detector, segmenter = client.get("/v1/models").json()["models"]
    assert (detector["task"], detector["route"], segmenter["route"]) == ("detection", DETECT, SEGMENT)
    assert (detector["precision"], detector["labels"]) == ("int8", ["circle", "square", "triangle"])
    assert client.get("/v2/health/live").json() == {"live": True}
    assert client.get("/v2/health/ready").json() == {"ready": True}


def test_the_api_page_describes_bodies_parameters_and_errors(client):
    paths = client.get("/openapi.json").json()["paths"]
    detect, segment = (paths[f"/v1/models/{{name}}/{verb}"]["post"] for verb in ("detect", "segment"))
    assert "score_threshold" in [parameter["name"] for parameter in detect["parameters"]]
    assert set(segment["responses"]["200"]["content"]) == {"application/json", "image/png", "image/jpeg"}
    for route in (detect, segment):
        bodies = route["requestBody"]["content"]
        assert bodies["multipart/form-data"]["schema"]["required"] == ["file"]
        assert bodies["application/json"]["schema"]["required"] == ["image"]
        assert "ErrorReply" in json.dumps(route["responses"]["422"])


def test_a_reused_input_tensor_carries_nothing_into_the_next_reply(client):
    backend = client.server_context.repository.find("detector").model.backend
    run, seen = backend.run, []
    backend.run = lambda feeds: seen.extend(feeds.values()) or run(feeds)
    blank = saved(Image.new("RGB", SCENE.rgb.shape[1::-1], "grey"), "PNG")
    first, empty, again = (client.post(DETECT, content=each).json() for each in (JPEG, blank, JPEG))
    assert np.shares_memory(seen[0], seen[2])
    assert first["detections"] == again["detections"] != empty["detections"] == []
