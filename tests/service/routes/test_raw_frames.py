import json

import cv2
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from tests.service.images import SCENE, assert_finds_the_shapes, saved, scene_with

DETECT, SIZE = "/v1/models/detector/detect", "width=480&height=360"


def nv12(rgb):
    luma, chroma = np.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420), [len(rgb)])
    return luma.tobytes() + chroma.reshape(2, -1).T.tobytes()


def test_rgb_and_bgr_give_exactly_the_result_of_a_png(client):
    for route, key in ((DETECT, "detections"), ("/v1/models/segmenter/segment", "segments")):
        wanted = client.post(route, content=saved(Image.fromarray(SCENE.rgb), "PNG")).json()[key]
        for name, pixels in (("rgb", SCENE.rgb), ("bgr", SCENE.rgb[..., ::-1])):
            assert client.post(f"{route}?raw={name}&{SIZE}", content=pixels.tobytes()).json()[key] == wanted


def test_nv12_gives_boxes_and_overlays_at_the_frames_size(client):
    scene = scene_with(3, size_hw=(720, 960))
    url, body = f"{DETECT}?raw=nv12&width=960&height=720", nv12(scene.rgb)
    wanted = client.post(url.replace("nv12", "rgb"), content=scene.rgb.tobytes()).json()["detections"]
    found = client.post(url, content=body).json()["detections"]
    assert len(found) == 3
    np.testing.assert_allclose(*(sorted(each["box"] for each in one) for one in (found, wanted)), atol=3)
    drawn = client.post(f"{url}&format=overlay", content=body).content
    assert cv2.imdecode(np.frombuffer(drawn, np.uint8), cv2.IMREAD_COLOR).shape == (720, 960, 3)


def test_pixels_that_look_like_json_are_still_pixels(client):
    assert client.post(f"{DETECT}?raw=rgb&width=2&height=1", content=b'{"a":1').status_code == 200


@pytest.mark.parametrize(
    ("query", "status", "cause"),
    [
        (f"raw=rgb&{SIZE}", 400, "480x360 rgb frame has 518400 bytes, but this one has 259200"),
        ("raw=nv12&width=481&height=360", 400, "even width"),
        ("raw=nv12&width=60000&height=60000", 400, "over the limit"),
        ("raw=nv12&width=480", 422, "raw, width and height"),
        (SIZE, 422, "raw, width and height"),
        (f"raw=yuyv&{SIZE}", 422, "'nv12'"),
        (f"raw=rgb&{SIZE}&colorspace=bt709", 422, "only to raw=nv12"),
    ],
)
def test_a_wrong_frame_says_why(client, query, status, cause):
    reply = client.post(f"{DETECT}?{query}", content=nv12(SCENE.rgb))
    assert reply.status_code == status and cause in reply.json()["error"]


def test_a_stream_takes_raw_frames_and_outlives_a_short_one(client):
    url = f"ws://127.0.0.1:{client.base_url.port}/v1/models/detector/stream?raw=nv12&{SIZE}"
    with connect(url, proxy=None) as socket:
        socket.send(b"short")
        assert json.loads(socket.recv(60))["status"] == 400
        socket.send(nv12(SCENE.rgb))
        assert_finds_the_shapes(json.loads(socket.recv(60)))
