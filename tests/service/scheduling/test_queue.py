"""Batching, the bounded queue, deadlines and clients that leave."""

import json
import socket

import numpy as np
import pytest
from PIL import Image

from quantrt.errors import InputError
from tests.doubles.bundles import make_bundle
from tests.service.doubles import Gate, ask, edit_manifest, tensor_request, times, until
from tests.service.images import JPEG, saved

INFER = "/v2/models/m/infer"


def channel_picker(folder, body="y = Identity(x)", output="float[N,3,8,8]"):
    """A segmenter whose class is the brightest channel."""
    bundle = make_bundle(folder, f"g (float[N,3,8,8] x) => ({output} y) {{ {body} }}", "fp32").path
    preprocess = {"height": 8, "width": 8, "layout": "NCHW"}
    edit_manifest(bundle, spec={"preprocess": preprocess, "decoder": {"type": "semantic"}})
    return bundle


def hold_one_then_queue(gate, served, pool, calls):
    replies = [pool.submit(calls[0])]
    gate.await_call()
    for count, call in enumerate(calls[1:], 1):
        replies.append(pool.submit(call))
        until(lambda count=count: len(served.scheduler._ready) + served.scheduler.depth == count)
    return replies


@pytest.mark.usefixtures("like_a_gpu")
def test_a_lone_image_runs_at_once_and_those_behind_it_share_batches(serve, pool, tmp_path):
    client, repository = serve({"m": channel_picker(tmp_path / "m")}, workers=4)
    colours = ["red", "lime", "blue", "blue", "red", "lime", "red"]
    images = [saved(Image.new("RGB", (9 + index, 9), colour), "PNG") for index, colour in enumerate(colours)]
    calls = [lambda each=each: client.post("/v1/models/m/segment", content=each).json() for each in images]
    with Gate(repository.find("m")) as gate:
        replies = hold_one_then_queue(gate, repository.find("m"), pool, calls)
    found = [reply.result()["segments"] for reply in replies]

    assert [len(feeds["x"]) for feeds in gate.feeds] == [1, 4, 2]
    assert [each["class_id"] for (each,) in found] == [0, 1, 2, 2, 0, 1, 0]
    assert [each["area"] for (each,) in found] == [9 * (9 + index) for index in range(7)]


@pytest.mark.usefixtures("like_a_gpu")
def test_tensors_are_joined_by_rows_and_one_that_fails_spares_its_neighbours(serve, pool, tmp_path):
    client, repository = serve({"m": times(tmp_path / "m", 2)}, workers=4)
    backend = repository.find("m").model.backend
    run = backend.run

    def picky(feeds):
        if (feeds["x"] == 13).any():
            raise InputError("Unlucky.")
        return run(feeds)

    backend.run = picky
    asked = [(1, 1), (2, 3, 4, 5), (6, 7, 8, 9), (13, 0), (0, 1)]
    with Gate(repository.find("m")) as gate:
        calls = [lambda each=each: ask(client, "m", *each) for each in asked]
        replies = hold_one_then_queue(gate, repository.find("m"), pool, calls)
    assert [reply.result() for reply in replies] == [[2, 2], [4, 6, 8, 10], [12, 14, 16, 18], 400, [0, 2]]
    assert [len(feeds["x"]) for feeds in gate.feeds] == [1, 4, 2, 1, 1]


@pytest.mark.parametrize(
    ("body", "output", "max_batch"),
    [
        ("y = Identity(x)", "float[N,3,8,8]", 8),
        ("y = ReduceMax<axes=[0]>(x)", "float[1,3,8,8]", 1),
        ("m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)", "float[N,3,8,8]", 1),
        ("t = Transpose<perm=[1,0,2,3]>(x)  s = Shape(x)  y = Reshape(t, s)", "float[N,3,8,8]", 1),
    ],
)
@pytest.mark.parametrize("images", [True, False])
def test_warm_up_finds_models_whose_rows_are_not_the_batch(serve, tmp_path, body, output, max_batch, images):
    bundle = channel_picker(tmp_path / "m", body, output)
    if not images:
        edit_manifest(bundle, spec=None)
    client, _ = serve({"m": bundle})
    assert client.get("/v1/models").json()["models"][0]["max_batch"] == max_batch


def test_a_full_queue_refuses_before_the_body_while_the_probes_answer(serve, pool, detector_bundle):
    client, repository = serve({"m": detector_bundle}, workers=1, max_queue=2)
    with Gate(repository.find("m")) as gate:
        calls = [lambda: client.post("/v1/models/m/detect", content=JPEG)] * 3
        replies = hold_one_then_queue(gate, repository.find("m"), pool, calls)
        with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as raw:
            raw.sendall(b"POST /v1/models/m/detect HTTP/1.1\r\nHost: a\r\nContent-Length: 999\r\n\r\n")
            refusal = raw.recv(4096)
        assert client.get("/v2/health/live").status_code == 200
        assert 'quantrt_queue_depth{model="m"} 2.0' in client.get("/metrics").text
    assert refusal.startswith(b"HTTP/1.1 429") and b"retry-after: 1\r\n" in refusal
    assert [reply.result().status_code for reply in replies] == [200] * 3


def test_no_work_is_done_for_a_request_that_is_late_or_whose_client_left(serve, pool, tmp_path):
    client, repository = serve({"m": times(tmp_path / "m", 2)}, workers=1)
    served, body = repository.find("m"), json.dumps(tensor_request(7, 7))
    with Gate(served) as gate:
        first = pool.submit(ask, client, "m", 1, 1)
        gate.await_call()
        late = client.post(INFER, json=tensor_request(5, 5, parameters={"timeout": 1000}))
        with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as raw:
            raw.sendall(
                f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            until(lambda: served.scheduler.depth == 1)
        until(lambda: served.scheduler.depth == 0)

    assert (late.status_code, "within 1 ms" in late.json()["error"]) == (504, True)
    assert (first.result(), ask(client, "m", 3, 3)) == ([2, 2], [6, 6])
    np.testing.assert_array_equal([feeds["x"][0, 0] for feeds in gate.feeds], [1, 3])
    assert 'cause="client_gone",model="m"} 1.0' in client.get("/metrics").text


@pytest.mark.parametrize(("flags", "query"), [({"request_timeout": 0.05}, 10**9), ({}, 50)])
def test_the_deadline_is_the_sooner_of_the_servers_and_the_clients(serve, detector_bundle, flags, query):
    client, repository = serve({"m": detector_bundle}, **flags)
    with Gate(repository.find("m")):
        reply = client.post(f"/v1/models/m/detect?timeout_ms={query}", content=JPEG)
    assert (reply.status_code, "within 50 ms" in reply.json()["error"]) == (504, True)


@pytest.mark.usefixtures("like_a_gpu")
def test_a_queued_job_keeps_its_decoded_image_only_for_an_overlay(serve, pool, tmp_path):
    client, repository = serve({"m": channel_picker(tmp_path / "m")}, workers=4)
    served, route = repository.find("m"), "/v1/models/m/segment?format="
    calls = [lambda each=each: client.post(route + each, content=JPEG) for each in ("json", "png", "overlay")]
    with Gate(served) as gate:
        replies = hold_one_then_queue(gate, served, pool, calls)
        until(lambda: len(served.scheduler._ready) == 2)
        kept = [hasattr(job._stages, "rgb") for job, _ in served.scheduler._ready]
    assert (kept, [reply.result().status_code for reply in replies]) == ([False, True], [200] * 3)
