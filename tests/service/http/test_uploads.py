import base64
import json
import random
from contextlib import closing, suppress
from http.client import HTTPConnection

import pytest

from quantrt.errors import InputError
from service.http.uploads import extract_images
from service.settings import ServerSettings
from tests.service.images import JPEG, assert_finds_the_shapes

MAX_BODY_BYTES = ServerSettings().max_body_bytes
DETECT = "/v1/models/detector/detect"
FILE = b"\xff\xd8\xff\xfb\xef\r\n--\r\n" + bytes(range(256))
TEXT = base64.b64encode(FILE).decode()
FORM_TYPE = "multipart/form-data; boundary=edge"


def form(*fields):
    head = b'--edge\r\nContent-Disposition: form-data; name="%s"\r\nContent-Type: a/b\r\n\r\n'
    return b"".join(head % name + content + b"\r\n" for name, content in fields) + b"--edge--\r\n"


def as_json(image, encoding="utf-8", **more):
    return json.dumps({"image": image, **more}).encode(encoding)


CARRIERS = {
    "raw": FILE,
    "form": form((b"camera", b"7"), (b"file", FILE), (b"submit", b"")),
    "json": as_json(TEXT, camera=7),
    "json with a byte-order mark": as_json(TEXT, "utf-8-sig"),
    "json in UTF-16": as_json(TEXT, "utf-16"),
    "json after blank lines": b"\r\n  " + as_json(TEXT),
    "wrapped base64": as_json(base64.encodebytes(FILE).decode()),
    "URL-safe base64 with no padding": as_json(base64.urlsafe_b64encode(FILE).decode().rstrip("=")),
    "bare base64": TEXT.encode(),
    "data URL": as_json(f"data:image/jpeg;base64,{TEXT}"),
    "data URL as the body": f"data:image/jpeg;base64,{TEXT}\n".encode(),
}


@pytest.mark.parametrize("carrier", CARRIERS)
def test_the_file_is_found_whatever_the_content_type_says(carrier):
    types = ["", "image/png", "application/json", "application/x-www-form-urlencoded", FORM_TYPE]
    for content_type in [*types, "multipart/form-data", ';;="']:
        assert extract_images(CARRIERS[carrier], content_type) == FILE, content_type


def test_a_form_may_start_with_a_line_break():
    assert extract_images(b"\r\n" + form((b"file", FILE)), FORM_TYPE) == FILE


REFUSALS = {
    "has no field 'file' .found: 'image'": form((b"image", FILE)),
    "has 17 images": form(*[(b"file", FILE)] * 17),
    "has 0 images": b'{"images": []}',
    "list of strings": b'{"images": [1]}',
    "no closing boundary": form((b"file", FILE))[:-20],
    "more than 32 parts": form(*[(b"a", b"")] * 33),
    r"\?format=VALUE": form((b"file", FILE), (b"format", b"png")),
    r"\?score_threshold=VALUE": as_json(TEXT, score_threshold=0.1),
    "not valid JSON": as_json(TEXT)[:-5],
    "must be an object": b"[]",
    "has no field 'image' .found: 'img'": b'{"img": ""}',
    "must be one string": as_json([TEXT]),
    "not base64": as_json("café.jpg"),
    "'image' is a URL": as_json("https://images.invalid/cat.jpg"),
    "body is a URL": b"file:///cat.jpg",
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_body_with_no_image_names_the_cause(cause):
    with pytest.raises(InputError, match=cause):
        extract_images(REFUSALS[cause], FORM_TYPE)


def test_a_damaged_body_gives_bytes_or_an_input_error():
    rng, survived = random.Random(0), 0
    for _ in range(3000):
        body = bytearray(rng.choice(list(CARRIERS.values())))
        at = rng.randrange(min(len(body), 160))
        body[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        with suppress(InputError):
            survived += isinstance(extract_images(bytes(body), FORM_TYPE), bytes)
    assert 0 < survived < 3000


def test_every_way_of_sending_works_over_http(client):
    ways = [
        {"content": JPEG, "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": iter([JPEG[:100], JPEG[100:]])},
        {"files": {"file": ("été.jpg", JPEG)}},
        {"json": {"image": base64.b64encode(JPEG).decode()}},
    ]
    for way in ways:
        assert_finds_the_shapes(client.post(DETECT, **way).json())


def test_a_file_mangled_by_curls_d_option_gets_the_right_option(client):
    mangled = JPEG.replace(b"\n", b"").replace(b"\r", b"")[:200]
    reply = client.post(
        DETECT, content=mangled, headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert "--data-binary" in reply.json()["error"]
    assert "put @ before it" in client.post(DETECT, files={"file": b"photos/cat.jpg"}).json()["error"]


@pytest.mark.parametrize(("route", "status"), [(DETECT, 413), ("/v1/models/other/detect", 404), ("/x", 404)])
def test_a_client_that_sends_everything_before_it_reads_gets_the_error(client, route, status):
    with closing(HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)) as connection:
        connection.request("POST", route, bytes(MAX_BODY_BYTES + 1), {"Connection": "close"})
        assert connection.getresponse().status == status


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused_before_it_ends(client, chunked):
    size = MAX_BODY_BYTES + 1
    with closing(HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)) as connection:
        connection.putrequest("POST", DETECT)
        connection.putheader(*(("Transfer-Encoding", "chunked") if chunked else ("Content-Length", size)))
        connection.endheaders(b"%x\r\n%s\r\n" % (size, bytes(size)) if chunked else None)
        reply = connection.getresponse()
        assert (reply.status, "32 MiB" in json.load(reply)["error"]) == (413, True)


def test_a_body_at_the_limit_is_taken(client):
    assert_finds_the_shapes(client.post(DETECT, content=JPEG.ljust(MAX_BODY_BYTES, b"\0")).json())
