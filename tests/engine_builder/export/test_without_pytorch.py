"""The parts of `quantrt export` that need no PyTorch."""

import random
import sys

import pytest

from engine_builder.commands.export import parse_shape
from engine_builder.export import export_model
from engine_builder.export.spec_text import spec_text
from quantrt.errors import InputError, MachineError
from quantrt.spec.file import read_spec


def test_the_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(MachineError, match=r"pip install '\.\[export\]'"):
        export_model("torchvision:resnet18", tmp_path / "m.onnx")


@pytest.mark.parametrize("text", ["480x640", "480X640", "480, 640", "[480,640]", "480 640"])
def test_sizes_as_people_type_them(text):
    assert parse_shape(text, "--size", "480x640", most=2) == (480, 640)


@pytest.mark.parametrize("text", ["", "0x3", "-1", "1.5", "1x2x3", "480x", "9" * 5000])
def test_other_sizes_are_refused(text):
    with pytest.raises(InputError, match="as in --size 480x640"):
        parse_shape(text, "--size", "480x640", most=2)


def test_any_labels_survive_the_spec_file(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        labels = [
            "".join(rng.choices("a \"'\\#[],=œ\U0001f600", k=rng.randint(1, 30)))
            for _ in range(rng.randint(1, 9))
        ]
        (tmp_path / "s.toml").write_text(
            spec_text({"preprocess": {"std": 255.0}, "labels": labels}), encoding="utf-8"
        )
        assert read_spec(tmp_path / "s.toml").spec.labels == labels
