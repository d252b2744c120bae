"""Run the JetPack 6 install of docs/jetson.md on a stand-in for the board's Python, then run a bundle.

    python benchmarks/jetpack_install.py PYTHON_3_10_PREFIX [--keep-old-pip]

The prefix is that of any relocatable Python 3.10, such as pyenv's. A copy of it gets Ubuntu 22.04's pip,
packaging and NumPy as system packages. `--keep-old-pip` leaves out the upgrade, to show the failure.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.doubles.machines import pretend_gpu  # noqa: E402

PIP = "22.0.2"
SYSTEM_PACKAGES = [f"pip=={PIP}", "packaging==21.3", "numpy==1.21.5"]


def board_python(prefix: Path, copy: Path) -> None:
    unused = shutil.ignore_patterns("test", "__pycache__", "*.a")
    shutil.copytree(prefix, copy, symlinks=True, ignore=unused)
    pip, ensurepip = [copy / "bin/python3", "-I", "-m", "pip", "--quiet"], copy / "lib/python3.10/ensurepip"
    subprocess.run([*pip, "download", f"pip=={PIP}", "--dest", ensurepip / "_bundled"], check=True)
    subprocess.run(
        [*pip, "install", "--no-compile", "--no-warn-script-location", *SYSTEM_PACKAGES], check=True
    )
    source = ensurepip / "__init__.py"
    source.write_text(re.sub(r"(?m)^_PIP_VERSION = .*", f'_PIP_VERSION = "{PIP}"', source.read_text()))


def documented_commands() -> list[str]:
    block = (ROOT / "docs/jetson.md").read_text(encoding="utf-8").split("```sh\n")[1].split("```")[0]
    return [line for line in block.splitlines() if not line.startswith("sudo ")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("--keep-old-pip", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        board_python(arguments.prefix, work / "usr")
        source = shutil.copytree(ROOT, work / "source", ignore=shutil.ignore_patterns(".*", "__pycache__"))
        # The doubles are found in the copy, and the installed quantrt must not be hidden by its source.
        (work / "doubles").mkdir()
        (source / "tests").rename(work / "doubles/tests")
        gpu = pretend_gpu(work, "10.3") | {"CUDA_DOUBLE_DRIVER": "12020"}
        gpu["PYTHONPATH"] = f"{gpu['PYTHONPATH'].partition(os.pathsep)[0]}{os.pathsep}{work / 'doubles'}"
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        env |= {"PATH": f"{work / 'usr/bin'}:{env['PATH']}", "PIP_QUIET": "1", "CC": "false", "CXX": "false"}
        bundle = ROOT / "tests/fixtures/format1/bundle"
        predict = f".venv/bin/quantrt predict {bundle} {bundle.with_name('picture.png')} --backend tensorrt"
        bench = f".venv/bin/quantrt bench {bundle} --runs 5 --no-compare"
        for command in [*documented_commands(), predict, bench]:
            if arguments.keep_old_pip and "--upgrade pip" in command:
                continue
            print(f"$ {command}", flush=True)
            extra = gpu if "bin/quantrt" in command else {}
            if status := subprocess.run(command, shell=True, cwd=source, env=env | extra).returncode:
                return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
