"""What `make` would install on each machine. benchmarks/jetpack_install.py runs a JetPack 6 install."""

import os
import subprocess
import sys

import pytest
import tomli

from tests.deploy.files import ROOT
from tests.doubles.machines import pretend_gpu

EXTRAS = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def planned(tmp_path, env):
    command = ["make", "--dry-run", "install", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.skipif(os.path.exists("/etc/nv_tegra_release"), reason="this is a Jetson")  # noqa: PTH110
@pytest.mark.parametrize(
    ("sm", "driver", "extra", "package"),
    [
        (90, 12040, "tensorrt", "tensorrt-cu12>=10.3"),
        (75, 13000, "tensorrt-cu13", "tensorrt-cu13>=10.13"),
        (70, 13000, "tensorrt-volta", "tensorrt-cu12>=10.3,<10.5"),
    ],
)
def test_a_card_gets_the_tensorrt_that_runs_on_it_and_its_driver(tmp_path, sm, driver, extra, package):
    card = {"CUDA_DOUBLE_SM": str(sm), "CUDA_DOUBLE_DRIVER": str(driver)}
    commands = planned(tmp_path, pretend_gpu(tmp_path, None) | card)

    assert f",{extra}]'" in commands and "--system-site-packages" not in commands
    assert package in EXTRAS[extra]


def test_a_jetson_gets_a_new_pip_first_and_compiles_nothing(tmp_path):
    commands = planned(tmp_path, {"GPU_EXTRA": "jetson"})

    assert commands.index("--system-site") < commands.index("--upgrade pip") < commands.index(",jetson]'")
    assert "pycuda" not in commands + " ".join(EXTRAS["jetson"])
