"""The example task of docs/architecture.md, added to a copy of the package as that page says."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import onnx
import pytest

from engine_builder.evaluate.gate import Gate, gate_limits
from quantrt.spec import Spec
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from quantrt.vision.decoders import Decoder
from tests.commands import quantrt

ROOT = Path(__file__).parents[3]
MODEL = """<ir_version: 8, opset_import: ["" : 13]>
depth (float[1,3,32,32] image) => (float[1,1,32,32] metres) <float[1,3,1,1] w = {0.01, 0.02, 0.03}>
{ metres = Conv(image, w) }"""


@pytest.fixture
def checkout(tmp_path):
    for package in ("quantrt", "engine_builder", "service"):
        shutil.copytree(ROOT / package, tmp_path / package)
    page = (ROOT / "docs" / "architecture.md").read_text().partition("## Adding a task")[2]
    tasks = tmp_path / "quantrt" / "vision" / "tasks"
    (tasks / "depth.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    listed = "from .depth import DepthTask\nTASKS = (DepthTask(),"
    registry, edits = re.subn(
        r"^TASKS.* = \(", listed, (tasks / "__init__.py").read_text(), flags=re.MULTILINE
    )
    assert edits == 1
    (tasks / "__init__.py").write_text(registry)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "depth.onnx")
    (tmp_path / "depth.toml").write_text('[decoder]\ntype = "depth"')
    return tmp_path


def test_the_example_is_gated_drawn_and_served(checkout, scene_folder):
    build = ["build", "depth.onnx", "--config", "depth.toml", "--calib", scene_folder, "--engine", "none"]
    accuracy = json.loads(quantrt(*build, "--out", "b", "--json", cwd=checkout).stdout)["accuracy"]
    assert (accuracy["verdict"], accuracy["measures"][0]["name"]) == ("pass", "relative_error")
    quantrt(*build, "--out", "strict", "--threshold", "relative_error=0", cwd=checkout, status=1)

    image, cpu = scene_folder / "00.jpg", ["--backend", "onnxruntime"]
    predicted = quantrt("predict", "b", image, "--out", "drawn", "--json", *cpu, cwd=checkout).stdout
    assert (checkout / "drawn" / "00.result.jpg").is_file()
    command = [sys.executable, "-m", "quantrt", "serve", "b", "--port", "0", *cpu]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=checkout) as server:
        try:
            url = next(line.split()[2] for line in server.stdout if line.startswith("Listening on "))
            reply = httpx.post(f"{url}/v1/models/b/depth", content=image.read_bytes(), trust_env=False).json()
        finally:
            server.terminate()
    assert reply["nearest_m"] == pytest.approx(json.loads(predicted)["results"][0]["nearest_m"], rel=0.2)


def test_a_decoder_of_an_unknown_task_is_not_taken_for_a_segmenter():
    class Unknown(Decoder):
        task = "unknown"
        type: str = "unknown"

        def decode(self, outputs, framing):
            pytest.fail("The gate cannot know what this decodes to.")

        def count_classes(self, outputs, input_hw):
            return None

    tensor = TensorSpec(name="x", dtype="float32", shape=(1, 3, 8, 8))
    gate = Gate(Pipeline(Spec(decoder=Unknown()), tensor, [tensor]), gate_limits("unknown"))
    for _ in range(10):
        gate.add(None, {"x": [1.0, 2.0]}, {"x": [1.0, 2.0]})
    assert gate.verdict().verdict == "unverified" and "known task" in gate.verdict().reason
