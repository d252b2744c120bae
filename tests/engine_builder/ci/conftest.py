import numpy as np
import onnx
import pytest
from PIL import Image

from quantrt.demo.scenes import make_scene
from tests.networks import Network


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's checkout, as the working folder: a tiny classifier, its spec and its images."""
    folder = tmp_path / "my project"
    (folder / "my pictures").mkdir(parents=True)
    net, rng = Network(), np.random.default_rng(0)
    onnx.save(net.model(net.classify(net.conv(net.conv("x", 16), 16))), folder / "my model.onnx")
    (folder / "my spec.toml").write_text('preset = "imagenet"\nlabels = "labels.txt"\n')
    (folder / "labels.txt").write_text("\n".join("abcdefghij"))
    for index in range(32):
        Image.fromarray(make_scene(rng, (16, 16)).rgb).save(folder / "my pictures" / f"{index:02}.png")
    monkeypatch.chdir(folder)
    return folder
