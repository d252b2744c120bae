"""The key, other sites, slow clients and request ids."""

import base64
import json
import socket

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from websockets.exceptions import InvalidStatus

from tests.service.doubles import until
from tests.service.images import JPEG
from tests.service.routes.test_stream import stream

DETECT = "/v1/models/m/detect"
HEAD = f"POST {DETECT} HTTP/1.1\r\nHost: a\r\n".encode()


def raw(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), 60)


def read_to_end(connection):
    chunks = []
    try:
        while chunk := connection.recv(4096):
            chunks.append(chunk)
    except ConnectionResetError:
        pass
    return b"".join(chunks)


def test_the_key_guards_everything_but_the_probes_and_the_pages(serve, detector_bundle):
    client, _ = serve({"m": detector_bundle}, api_key="s3cret")
    for path in ("/", "/docs", "/openapi.json", "/static/page.js", "/v2/health/live", "/v2/health/ready"):
        assert client.get(path).status_code == 200, path
    for path in ("/v1/models", "/v1/stats", "/metrics", "/v2", "/v2/models/m/config", "/absent"):
        assert client.get(path).status_code == 401, path
    tries = [{}, {"x-api-key": "s3cre"}, {"x-api-key": b"\xe9"}, {"authorization": "Basic s3cret"}]
    tries += [{"x-api-key": "s3cret"}, {"authorization": "bearer s3cret"}]
    assert [client.post(DETECT, content=JPEG, headers=each).status_code for each in tries] == [401] * 4 + [
        200
    ] * 2

    with (
        pytest.raises(InvalidStatus, match="403"),
        stream(client, "m/stream", subprotocols=["quantrt", "key.x"]),
    ):
        pass
    with stream(
        client, "m/stream", subprotocols=["quantrt", f"key.{base64.b64encode(b's3cret').decode()}"]
    ) as one:
        one.send(JPEG)
        assert json.loads(one.recv(60))["detections"]


def test_only_pages_of_named_sites_may_call(serve, detector_bundle):
    friend, stranger = "https://friend.invalid", "https://stranger.invalid"
    client, _ = serve({"m": detector_bundle}, cors_origins=[friend], api_key="k")

    def post(origin):
        return client.post(DETECT, content=JPEG, headers={"origin": origin, "x-api-key": "k"})

    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    assert client.options(DETECT, headers={"origin": friend, **asking}).status_code == 200
    assert post(friend).headers["access-control-allow-origin"] == friend
    assert [post(each).status_code for each in (friend, str(client.base_url), stranger, "null")] == [
        200,
        200,
        403,
        403,
    ]
    with (
        pytest.raises(InvalidStatus),
        stream(client, "m/stream", origin=stranger, additional_headers={"x-api-key": "k"}),
    ):
        pass


@pytest.mark.parametrize(
    ("sent", "reply"),
    [(b"", b""), (HEAD, b""), (HEAD + b"Content-Length: 99\r\n\r\nabc", b"HTTP/1.1 408")],
    ids=["nothing", "half the headers", "half the body"],
)
def test_a_client_that_goes_quiet_is_dropped(serve, detector_bundle, sent, reply):
    client, _ = serve({"m": detector_bundle}, upload_timeout=0.5)
    with raw(client) as connection:
        connection.sendall(sent)
        assert read_to_end(connection)[:12] == reply


def test_endless_headers_are_cut_off(serve, detector_bundle):
    client, _ = serve({"m": detector_bundle}, upload_timeout=600)
    with raw(client) as connection, pytest.raises(ConnectionError):
        connection.sendall(HEAD + b"X-Long: " + b"a" * (64 << 20))


def test_uploads_under_way_share_one_budget_and_give_it_back(serve, detector_bundle):
    client, _ = serve({"m": detector_bundle}, max_body_mib=1)
    connections = [raw(client) for _ in range(8)]
    for connection in connections:
        connection.sendall(HEAD + b"Content-Length: %d\r\n\r\n" % (1 << 20) + bytes((1 << 20) - 1))
    budget = client.server_context.bodies
    until(lambda: budget.held_bytes == (8 << 20) - 8)
    assert client.post(DETECT, content=JPEG).status_code == 429
    for connection in connections:
        connection.close()
    until(lambda: budget.held_bytes == 0)
    assert client.post(DETECT, content=JPEG).status_code == 200


def test_a_body_in_many_pieces_arrives_in_order_and_apart_from_the_next_request(serve, detector_bundle):
    client, _ = serve({"m": detector_bundle})
    budget, head = client.server_context.bodies, HEAD + b"Content-Length: %d\r\n" % len(JPEG)
    expected = client.post(DETECT, content=JPEG).json()["detections"]
    with raw(client) as connection:
        connection.sendall(head + b"\r\n")
        for end in (100, 200, 300):
            connection.sendall(JPEG[end - 100 : end])
            until(lambda end=end: budget.held_bytes == end)
        connection.sendall(JPEG[300:] + head + b"Connection: close\r\n\r\n" + JPEG)
        replies = read_to_end(connection).split(b"HTTP/1.1 ")[1:]
    assert expected
    assert [json.loads(each.partition(b"\r\n\r\n")[2])["detections"] for each in replies] == [expected] * 2


def test_a_route_is_not_woken_for_each_chunk(serve, detector_bundle, monkeypatch):
    client, _ = serve({"m": detector_bundle})
    budget, own, queued = client.server_context.bodies, HttpToolsProtocol.on_body, []
    monkeypatch.setattr(
        HttpToolsProtocol, "on_body", lambda self, body: queued.append(body) or own(self, body)
    )
    with raw(client) as connection:
        connection.sendall(HEAD + b"Content-Length: 9\r\n\r\na")
        until(lambda: budget.held_bytes == 1)
        connection.sendall(b"b")
        until(lambda: budget.held_bytes == 2)
    assert b"b" not in queued


def test_a_request_id_is_echoed_or_made_and_the_log_is_json(serve, detector_bundle, capfd):
    client, _ = serve({"m": detector_bundle}, access_log=True)
    assert client.post(DETECT, content=JPEG, headers={"x-request-id": "a-1"}).headers["x-request-id"] == "a-1"
    made = client.get("/%1B%0A", headers={"x-request-id": "<b> c"}).headers["x-request-id"]
    client.get("/v2/health/live")  # One connection: the two lines before this one's have been written.
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()[:2]]

    assert len(made) == 16
    assert [(each["request_id"], each["path"], each["status"], each["cause"]) for each in lines] == [
        ("a-1", DETECT, 200, None),
        (made, "/\x1b\n", 404, "not_found"),
    ]


def test_an_offer_of_http2_is_declined_and_the_body_is_read(serve, detector_bundle):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    client, _ = serve({"m": detector_bundle})
    assert [client.post(DETECT, content=JPEG, headers=offer).status_code for _ in range(2)] == [200, 200]
