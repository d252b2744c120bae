"""The parts of `quantrt export` that need no PyTorch."""

import random
import sys

import pytest

from engine_builder.commands.export import parse_shape
from engine_builder.export import export_model
from quantrt.errors import InputError, MachineError
from quantrt.spec.file import holds_spec, read_spec, spec_text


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


def test_a_spec_file_is_compared_by_value(tmp_path):
    grids = [{"cells_hw": (2, 2)}, {"cells_hw": (1, 1)}]
    text = spec_text({"decoder": {"anchors": grids, "scale": 0.1 + 0.2, "std": 255.0}, "labels": ["a"]})
    path = tmp_path / "s.toml"
    saved = "labels = ['a']  # mine\n[decoder]\nscale = 0.3\nstd = 255\n"
    saved += "anchors = [{cells_hw = [2, 2]}, {cells_hw = [1, 1]}]"

    for content, same in [(saved, True), (saved.replace("255", "1"), False), ("not TOML", False)]:
        path.write_text(content, encoding="utf-8")
        assert holds_spec(path, text) is same
