"""The README's commands as they are written, on small stand-ins. `.ci/run` runs its `make` lines."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import onnx
import pytest

import quantrt
from quantrt.cli.demo.processes import request_json, running_server
from tests.engine_builder.export.pytorch import needs
from tests.graphs import model_of, normal

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
YOLOX = """yolox (float[1,3,32,32] images) => (float[1,21,85] output) {
    a = Conv<strides=[8,8]>(images, w)   b = Conv<strides=[16,16]>(images, w)
    c = Conv<strides=[32,32]>(images, w)
    ra = Reshape(a, rows)   rb = Reshape(b, rows)   rc = Reshape(c, rows)
    joined = Concat<axis=2>(ra, rb, rc)
    scores = Sigmoid(joined)
    output = Transpose<perm=[0,2,1]>(scores)
}"""


@pytest.fixture
def folder(scene_folder, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    for image in sorted(scene_folder.iterdir())[:8]:
        shutil.copy(image, tmp_path / "images")
    shutil.copy(image, tmp_path / "street.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("QUANTRT_PORT", "0")
    return tmp_path


def follow(start, servers):
    """Run the block that begins with `start`. Returns the server's URL, and what the last line printed."""
    block = next(text for text in re.findall(r"```sh\n(.*?)```", README, re.DOTALL) if text.startswith(start))
    url = printed = ""
    for line in block.splitlines():
        if line.startswith("quantrt serve"):
            url = servers.enter_context(running_server(*shlex.split(line, comments=True)[2:])).url
        else:
            words = shlex.split(line.replace("localhost:8000", url), comments=True)
            printed = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout
    return url, printed


def test_your_own_model_in_three_lines_and_from_python(folder):
    onnx.save(model_of(YOLOX, w=normal(85, 3, 3, 3, spread=0.002), rows=[1, 85, -1]), "yolox.onnx")

    with ExitStack() as servers:
        served = json.loads(follow("quantrt build yolox.onnx", servers)[1])
    called = eval(re.search(r"`(quantrt\.load.*?)`", README)[1], {"quantrt": quantrt})

    assert served["detections"]
    assert served["detections"] == called["detections"]


def test_a_hub_model_in_three_lines(folder, monkeypatch):
    needs("transformers")
    from tests.engine_builder.export.test_hub import detr

    cached = folder / "hub" / "models--facebook--detr-resnet-50"
    network, processor = detr()
    # Untrained queries all give the same box, which the spec check rightly refuses. These find no object.
    network.class_labels_classifier.bias.data[-1] = 20
    for part in (network, processor):
        part.save_pretrained(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(cached.parent))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    with ExitStack() as servers:
        (model,) = request_json(follow("quantrt export", servers)[0], "/v1/models")["models"]

    assert (model["name"], model["task"], model["precision"]) == ("detr", "detection", "int8")
