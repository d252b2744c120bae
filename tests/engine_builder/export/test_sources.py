"""Users' own modules and files."""

import argparse
import json

import numpy as np
import pytest

from engine_builder.export import export_model
from quantrt.errors import InputError, VerdictError
from quantrt.runtime.cpu import cpu_session
from quantrt.spec.file import read_spec
from tests.commands import quantrt
from tests.engine_builder.export.pytorch import needs

torch = needs("torch")
NETS = """
import torch

def make(num_classes=2):
    print("building")
    return torch.nn.Sequential(torch.nn.Conv2d(3, num_classes, 1), torch.nn.Dropout())
"""
PIXELS = torch.linspace(0, 1, 3 * 8 * 12).reshape(1, 3, 8, 12)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1))


def assert_computes(path, model):
    (found,) = cpu_session(path).run(None, {"input": PIXELS.numpy()})
    np.testing.assert_allclose(found, model(PIXELS).detach().numpy(), atol=1e-5)


def test_the_command_takes_a_callable_with_a_data_parallel_checkpoint(model, tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    torch.save({"state_dict": torch.nn.DataParallel(model).state_dict()}, tmp_path / "w.pth")
    flags = ["--weights", "w.pth", "--size", "8x12", "--num-classes", 3, "--preset", "unet", "--json"]
    reply = json.loads(quantrt("export", "nets:make", "--out", "out/m.onnx", *flags, cwd=tmp_path).stdout)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["m.onnx", "m.spec.toml"]
    assert_computes(tmp_path / reply["model"], model)
    assert read_spec(tmp_path / reply["spec"]).spec.task == "segmentation"


@pytest.mark.parametrize("kind", ["script", "trace", "pt2"])
def test_saved_programs(kind, model, tmp_path):
    path = tmp_path / f"saved.{kind}"
    if kind == "pt2":
        torch.export.save(torch.export.export(model, (PIXELS,)), path)
    else:
        (torch.jit.script(model) if kind == "script" else torch.jit.trace(model, PIXELS)).save(path)
    exported = export_model(path, tmp_path / "m.onnx", size_hw=None if kind == "pt2" else (8, 12))
    assert_computes(exported.model, model)


def test_several_inputs_and_nested_outputs_are_named(tmp_path):
    module = Calls(lambda a, b: {"sum": a + b, "parts": [2 * a, None, 3 * b]})
    exported = export_model(module, tmp_path / "m.onnx", shapes=[(1, 4), (1, 4)])
    assert [each.name for each in exported.inputs + exported.outputs] == [
        "input_0",
        "input_1",
        "sum",
        "parts_0",
        "parts_2",
    ]


def test_an_operator_that_only_the_newer_exporter_knows_goes_to_it(tmp_path):
    module = Calls(lambda x: torch.nn.functional.interpolate(x, size=(16, 24), mode="nearest-exact"))
    assert export_model(module, tmp_path / "m.onnx", size_hw=(8, 12)).exporter == "dynamo"


def test_a_value_that_tracing_froze_is_caught(tmp_path):
    with pytest.raises(VerdictError, match="differs from PyTorch"):
        export_model(Calls(lambda x: x / float(x.max())), tmp_path / "m.onnx", size_hw=(8, 12))
    assert not list(tmp_path.iterdir())


def test_a_pickled_object_is_not_loaded(model, tmp_path):
    torch.save({"model": model.state_dict(), "args": argparse.Namespace()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"could run any code.*state_dict"):
        export_model(model, tmp_path / "m.onnx", size_hw=(8, 12), weights=tmp_path / "w.pth")
    with pytest.raises(InputError, match="MODULE:CALLABLE --weights"):
        export_model(tmp_path / "w.pth", tmp_path / "m.onnx")


def test_missing_weights_are_not_left_random(model, tmp_path):
    torch.save({"0.weight": model[0].weight}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"lacks '0\.bias'"):
        export_model(model, tmp_path / "m.onnx", size_hw=(8, 12), weights=tmp_path / "w.pth")


def test_an_edited_spec_is_replaced_only_by_force(model, tmp_path):
    options = {"size_hw": (8, 12), "preset": "unet"}
    spec = export_model(model, tmp_path / "m.onnx", **options).spec
    export_model(model, tmp_path / "m.onnx", **options)
    spec.write_text('preset = "segformer"')
    with pytest.raises(InputError, match="--force"):
        export_model(model, tmp_path / "m.onnx", **options)
    assert "unet" in export_model(model, tmp_path / "m.onnx", force=True, **options).spec.read_text()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {}, "Give --size"),
        (None, {"shapes": [(1, 5)]}, r"Cannot run the model on \[1, 5\]"),
        (None, {"size_hw": (8, 12), "preset": "yolov8"}, r"expects .* gives \[1, 3, 8, 12\]"),
        (None, {"size_hw": (8, 12), "preset": "unet", "labels": "voc21"}, "21 labels, but the model has 3"),
        ("no_such_module:make", {}, "No module named"),
        ("builtins:dict", {}, "a dict, not a torch.nn.Module"),
        ("resnet18", {}, "torchvision:NAME"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(source, options, message, model, tmp_path):
    with pytest.raises(InputError, match=message):
        export_model(source or model, tmp_path / "m.onnx", **options)
    assert not list(tmp_path.iterdir())
