"""What holds for every decoder, and decoders from other packages."""

import json
import random

import numpy as np
import pytest

from quantrt.errors import InputError
from quantrt.spec import Spec
from quantrt.spec.file import preset_names, read_spec
from quantrt.vision.preprocess import Preprocess, frame

PLUGIN = """
from quantrt.vision.decoders import BoxDecoder
from quantrt.vision.results import Detections

class Mine(BoxDecoder):
    type: str = "mine"
    gain: float = 1

    def count_classes(self, outputs, input_hw):
        return 1

    def candidates(self, outputs, input_hw):
        rows = outputs[0][0]
        return Detections(self.gain * rows[:, :4], rows[:, 4], rows[:, 5].astype(int))
"""
FRAMING = frame((50, 80), Preprocess(height=64, width=64))


def test_any_shapes_are_refused_with_both_shapes_or_decoded():
    rng, decoders = random.Random(0), [read_spec(preset=name).spec.decoder for name in preset_names()]
    decoded = set()
    for _ in range(600):
        sizes = rng.sample([1, 2, 3, 4, 6, 7, 8, 18, 84], 3)
        shapes = [
            (1, *rng.choices(sizes, k=rng.randint(0, 4)))[: rng.randint(1, 5)]
            for _ in range(rng.randint(1, 2))
        ]
        outputs = [np.full(shape, 0.7, np.float32) for shape in shapes if np.prod(shape) < 1e5] or [
            np.ones(1)
        ]
        for decoder in decoders:
            try:
                decoder.count_classes(outputs, FRAMING.input_hw)
            except InputError as error:
                assert "expects" in str(error) and str(list(outputs[0].shape)) in str(error)
                continue
            json.dumps(decoder.decode(outputs, FRAMING).to_dict([]), allow_nan=False)
            decoded.add(decoder.type)
    assert len(decoded) > 6


@pytest.fixture
def spec_naming(tmp_path, monkeypatch):
    (tmp_path / "my_decoders.py").write_text(PLUGIN)
    info = tmp_path / "my_decoders-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-decoders\nVersion: 1\n")
    entries = ["mine = my_decoders:Mine", "gone = my_decoders:Gone", "other = my_decoders:Detections"]
    (info / "entry_points.txt").write_text("\n".join(["[quantrt.decoders]", *entries]))
    monkeypatch.syspath_prepend(tmp_path)

    def read(name):
        (tmp_path / "spec.toml").write_text(f'[decoder]\ntype = "{name}"\ngain = 2')
        return read_spec(tmp_path / "spec.toml").spec

    return read


def test_an_installed_decoder_is_named_in_a_spec_and_survives_the_manifest(spec_naming):
    spec = Spec.model_validate_json(spec_naming("mine").model_dump_json())
    found = spec.decoder.decode([np.array([[[0, 0, 16, 16, 0.9, 0]]])], FRAMING)
    assert found.boxes_xyxy.tolist() == [[0, 0, 40, 25]]


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "does not load"), ("other", "must be a subclass"), ("absent", "unknown.*mine")],
)
def test_a_faulty_or_missing_one_is_named(spec_naming, name, message):
    with pytest.raises(InputError, match=message):
        spec_naming(name)
