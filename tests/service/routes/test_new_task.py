"""The `depth` task of docs/architecture.md is served with no change to the server."""

import json
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from pydantic import BaseModel

from quantrt.vision import tasks
from quantrt.vision.tasks.base import ReplyFormat
from tests.doubles.bundles import make_bundle
from tests.service.doubles import edit_manifest
from tests.service.images import JPEG
from tests.service.routes.test_stream import stream

DEPTH = "/v1/models/m/depth"


@pytest.fixture
def example(monkeypatch):
    """The example's module, with its decoder registered but not its task."""
    page = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
    module = ModuleType("depth_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(re.search(r"## Adding a task.*?```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(tasks._DECODERS, "depth", module.DepthDecoder)
    return module


@pytest.fixture
def bundle(tmp_path):
    """Every pixel is 3 m away."""
    graph = """g (float[N,3,8,8] x) => (float[N,3,8,8] y) <float zero = {0}, float three = {3}>
        { flat = Mul(x, zero)  y = Add(flat, three) }"""
    path = make_bundle(tmp_path / "m", graph, "fp32").path
    preprocess = {"height": 8, "width": 8, "layout": "NCHW"}
    edit_manifest(path, spec={"preprocess": preprocess, "decoder": {"type": "depth"}})
    return path


def test_it_gets_a_route_a_stream_an_overlay_and_a_schema(serve, example, bundle, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", (*tasks.TASKS, example.DepthTask()))
    client, _ = serve({"m": bundle})

    assert client.get("/v1/models").json()["models"][0]["route"] == DEPTH
    assert client.post(DEPTH, content=JPEG).json()["nearest_m"] == pytest.approx(3)
    assert client.post(f"{DEPTH}?format=overlay", content=JPEG).content[:2] == b"\xff\xd8"
    assert DEPTH in client.post("/v1/models/m/detect", content=JPEG).json()["error"]
    with stream(client, "m/stream") as socket:
        socket.send(JPEG)
        assert json.loads(socket.recv(60))["nearest_m"] == pytest.approx(3)
    schema = client.get("/openapi.json").json()["components"]["schemas"]["DepthReply"]
    assert {"nearest_m", "image", "timing_ms"} <= set(schema["properties"])


def test_its_own_options_and_formats_are_served(serve, example, bundle, monkeypatch):
    class Options(BaseModel):
        offsets: list[float] | None = None

    class Shifted(example.DepthDecoder):
        offsets: tuple[float, ...] = ()

        def decode(self, outputs, framing):
            return example.Depth(super().decode(outputs, framing).metres + sum(self.offsets))

    task = example.DepthTask()
    task.options = Options
    task.formats = {"text": ReplyFormat("metres", "text/csv", lambda depth, _: b"%.0f" % depth.metres.min())}
    monkeypatch.setitem(tasks._DECODERS, "depth", Shifted)
    monkeypatch.setattr(tasks, "TASKS", (*tasks.TASKS, task))
    client, _ = serve({"m": bundle})

    reply = client.post(f"{DEPTH}?format=text&offsets=1&offsets=2", content=JPEG)
    assert (reply.text, reply.headers["content-type"].split(";")[0]) == ("6", "text/csv")
    assert client.post(f"{DEPTH}?format=text", files={"files": JPEG}).status_code == 400
    assert "?offsets=" in client.post(DEPTH, files={"file": JPEG, "offsets": b"1"}).json()["error"]
    with stream(client, "m/stream?format=text") as socket:
        assert "answers in JSON" in json.loads(socket.recv(60))["error"]


@pytest.mark.usefixtures("example")
def test_a_decoder_of_an_unknown_task_takes_only_tensors(serve, bundle):
    client, _ = serve({"m": bundle})
    (listed,) = client.get("/v1/models").json()["models"]
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": [1] * 192}

    assert (listed["task"], listed["route"]) == ("depth", None)
    assert "Send tensors" in client.post("/v1/models/m/segment", content=JPEG).json()["error"]
    assert (
        client.post("/v2/models/m/infer", json={"inputs": [tensor]}).json()["outputs"][0]["data"] == [3] * 192
    )
