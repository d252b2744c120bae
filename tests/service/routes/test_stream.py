import json

import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from tests.service.doubles import Gate, until
from tests.service.images import JPEG, assert_finds_the_shapes


def stream(client, path, **options):
    return connect(f"ws://127.0.0.1:{client.base_url.port}/v1/models/{path}", proxy=None, **options)


def test_frames_that_went_stale_are_dropped_and_the_newest_is_answered(serve, detector_bundle):
    client, repository = serve({"m": detector_bundle})
    with stream(client, "m/stream") as socket:
        with Gate(repository.find("m")) as gate:
            socket.send(JPEG)
            gate.await_call()
            for frame in (b"stale", b"stale", b"stale", JPEG):
                socket.send(frame)
            until(lambda: 'quantrt_dropped_frames_total{model="m"} 3.0' in client.get("/metrics").text)
        replies = [json.loads(socket.recv(60)) for _ in range(2)]
    assert [(reply["frame"], reply["dropped"]) for reply in replies] == [(0, 0), (4, 3)]
    assert_finds_the_shapes(replies[1])


def test_a_stream_takes_parameters_and_outlives_a_bad_frame(client):
    with stream(client, "detector/stream?max_detections=1") as socket:
        socket.send(JPEG[:900])
        assert "cut off" in json.loads(socket.recv(60))["error"]
        socket.send(JPEG)
        assert len(json.loads(socket.recv(60))["detections"]) == 1


def test_a_wrong_stream_is_told_why_and_closed(client, monkeypatch):
    def assert_refused(path, cause):
        with stream(client, path) as socket:
            assert cause in json.loads(socket.recv(60))["error"]
            with pytest.raises(ConnectionClosedError):
                socket.recv(60)

    assert_refused("cat/stream", "no model 'cat'")
    assert_refused("detector/stream?score_threshold=2", "'score_threshold' is wrong")
    assert_refused("segmenter/stream?format=png", "answers in JSON")
    monkeypatch.setattr("service.routes.stream.MAX_STREAMS", 0)
    assert_refused("detector/stream", "streams open already")
