import numpy as np
import pytest

from quantrt.vision.draw import to_jpeg
from tests.service.images import JPEG, SCENE

URL = "/v1/vision/detection"


def as_frigate(client, key="", image=JPEG, query="", **fields):
    return client.post(URL + query, data={"api_key": key, **fields}, files={"image": image})


def test_the_only_detector_answers_with_whole_pixels_best_first(client):
    reply = as_frigate(client).json()
    wanted = client.post("/v1/models/detector/detect", content=JPEG).json()["detections"]
    assert reply["success"] is True and len(wanted) == 3
    for found, own in zip(reply["predictions"], wanted, strict=True):
        box = [found[key] for key in ("x_min", "y_min", "x_max", "y_max")]
        assert (found["label"], found["confidence"], {*map(type, box)}) == (own["label"], own["score"], {int})
        np.testing.assert_allclose(box, own["box"], atol=1)
    assert as_frigate(client, min_confidence="1").json()["predictions"] == []
    assert as_frigate(client, image=to_jpeg(0 * SCENE.rgb)).json()["predictions"] == []


def test_frigate_gets_no_more_than_its_20_rows(client):
    many = {"min_confidence": "0", "query": "?iou_threshold=1"}
    assert len(as_frigate(client, **many).json()["predictions"]) == 20
    many["query"] += "&max_detections=25"
    assert len(as_frigate(client, **many).json()["predictions"]) == 25


def test_the_key_may_be_in_the_form_and_nothing_is_told_without_it(serve, detector_bundle):
    client, _ = serve({"a": detector_bundle, "b": detector_bundle}, api_key="k")
    for reply in (as_frigate(client), as_frigate(client, "K"), client.post(URL, content=b"--x\r\n")):
        assert (reply.status_code, reply.json()["success"]) == (401, False)
    assert "several detectors: a, b" in as_frigate(client, "k").json()["error"]

    client, _ = serve({"a": detector_bundle, "b": detector_bundle}, api_key="k", deepstack_model="b")
    assert as_frigate(client, "k").headers["quantrt-model"] == "b"
    assert client.post(URL, files={"image": JPEG}, headers={"X-API-Key": "k"}).status_code == 200


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"content": JPEG}, 400, "not a form"),
        ({"files": {"file": JPEG}}, 400, "field 'image'"),
        ({"files": {"image": JPEG[:900]}}, 400, "cut off"),
        ({"files": {"image": JPEG}, "data": {"min_confidence": "45"}}, 422, "from 0 to 1"),
        ({"files": {"image": JPEG}, "params": {"format": "overlay"}}, 422, "Remove format"),
    ],
)
def test_errors_have_deepstacks_form(client, sent, status, cause):
    reply = client.post(URL, **sent)
    assert (reply.status_code, reply.json()["success"]) == (status, False)
    assert cause in reply.json()["error"]
