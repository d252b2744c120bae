import os
import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from quantrt.demo.scenes import make_scene
from tests.commands import SAMPLES, quantrt

# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "corpus").is_dir():
        pytest.skip("the reference models in ../shared are not part of the repository")
    return folder


@pytest.fixture(scope="session")
def scene_folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for index in range(32):
        Image.fromarray(make_scene(rng).rgb).save(folder / f"{index:02}.jpg", quality=95)
    return folder


def sample_bundle(name, scene_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / name
    options = ["--config", SAMPLES / f"{name}.toml", "--calib", scene_folder, "--engine", "none"]
    quantrt("build", SAMPLES / f"{name}.onnx", "--out", out, *options)
    return out


@pytest.fixture(scope="session")
def detector_bundle(scene_folder, tmp_path_factory):
    """Shared by all tests: copy it before changing it."""
    return sample_bundle("detector", scene_folder, tmp_path_factory)


@pytest.fixture(scope="session")
def segmenter_bundle(scene_folder, tmp_path_factory):
    return sample_bundle("segmenter", scene_folder, tmp_path_factory)
