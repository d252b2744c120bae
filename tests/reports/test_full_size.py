"""The commands of the recipes at full size: pytest -m large."""

import json
import resource
from pathlib import Path

import pytest

from quantrt.cli.demo.processes import request_json, running_server
from tests.commands import quantrt
from tests.doubles.machines import require_rtx
from tests.engine_builder.export.pytorch import needs

pytestmark = pytest.mark.large
needs("torchvision")
ROOT = Path(__file__).parents[2]


def export_and_build(folder, export_flags, build_flags):
    require_rtx()
    quantrt("export", *export_flags, "--out", folder / "m.onnx", cwd=ROOT)
    flags = [*build_flags, "--engine", "rtx", "--json"]
    built = json.loads(quantrt("build", folder / "m.onnx", "--out", folder / "m", *flags).stdout)
    share, engine = built["coverage"]["int8_multiply_add_share"], built["engine"]
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{share:.1%} in INT8, {engine['int8_kernels']}/{engine['kernels']} kernels, peak {peak_gb:.1f} GB")
    assert share >= 0.85
    assert engine["int8_kernels"] == built["coverage"]["int8_layers"]
    assert peak_gb < 6


def test_2_eager_fbgemm_deeplabv3_resnet50(tmp_path):
    source = ["tests.reports.deeplab:resnet50", "--preset", "deeplab"]
    export_and_build(tmp_path, source, ["--gate", "off"])


def test_5_ssd300_vgg16(scene_folder, tmp_path):
    flags = ["--calib", scene_folder, "--max-samples", 8, "--effort", "fast", "--gate", "off"]
    export_and_build(tmp_path, ["torchvision:ssd300_vgg16"], flags)


def test_detr_from_the_hub_is_served(shared, tmp_path):
    flags = ["--calib", shared / "images" / "calib" / "images", "--effort", "fast"]
    export_and_build(tmp_path, ["hf:facebook/detr-resnet-50"], flags)
    truth = json.loads((shared / "images" / "val" / "instances.json").read_text())
    largest = max(truth["annotations"], key=lambda each: each["area"] * (each["category_id"] == 1))
    name = next(each["file_name"] for each in truth["images"] if each["id"] == largest["image_id"])
    with running_server(tmp_path / "m", "--port", 0) as server:
        picture = (shared / "images" / "val" / "images" / name).read_bytes()
        found = request_json(server.url, "/v1/models/m/detect", picture)["detections"]
    assert "person" in {each["label"] for each in found}
