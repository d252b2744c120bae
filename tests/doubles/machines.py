"""Machines for the tests to run programs on: the environment of a child process.

The doubles never enter pytest's own process, where they would make every later test see a GPU.
"""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CLASSIC_VERSIONS = ["8.5", "8.6", "10.3", "10.16", "11.4"]
RTX_VERSION = "rtx-1.7"
API_VERSIONS = {path.stem: json.loads(path.read_text())["version"] for path in (HERE / "api").glob("*.json")}
BINDINGS = ["pycuda", "cuda-python"]

_FAKE_MODULE = """
import sys, types
from tests.doubles import trt_builder, trt_runtime, trt_surface
behaviours = types.SimpleNamespace(**vars(trt_builder) | vars(trt_runtime))
trt_surface.install(sys.modules[__name__], {version!r}, behaviours)
"""


def require(present, reason):
    """CI must have everything, or a broken install would pass as a skip."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_pycuda():
    require(importlib.util.find_spec("pycuda"), "needs pycuda: run tests/doubles/install-pycuda.sh PYTHON")


def require_binding(binding):
    if binding == "pycuda":
        require_pycuda()
    else:
        found = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
        require(found, "needs cuda-python: pip install cuda-bindings")


def require_rtx():
    if importlib.util.find_spec("tensorrt_rtx") is None:
        reason = "needs TensorRT-RTX (the 'rtx' extra), which has wheels only for x86-64"
        installable = sys.platform == "linux" and os.uname().machine == "x86_64"
        require(False, reason) if installable else pytest.skip(reason)


@functools.cache
def _cuda_double():
    """The folder is removed when the cached object is, at exit."""
    folder = tempfile.TemporaryDirectory(prefix="cuda-double-")
    rest = Path(folder.name) / "rest.c"
    # pycuda links some 135 driver functions. Those that the double lacks answer "not supported".
    rest.write_text(
        "".join(f"__attribute__((weak)) int {f}(void) {{ return 801; }}\n" for f in _pycuda_calls())
    )
    options = [
        "-shared",
        "-fPIC",
        "-pthread",
        "-Wl,-soname,libcuda.so.1",
        "-o",
        rest.with_name("libcuda.so.1"),
    ]
    subprocess.run(["cc", *options, HERE / "libcuda.c", rest, "-ldl"], check=True)
    return folder


def _pycuda_calls():
    package = importlib.util.find_spec("pycuda")
    if package is None:
        return []
    (library,) = Path(package.origin).parent.glob("_driver*.so")
    symbols = subprocess.run(
        ["nm", "-Du", library], check=True, capture_output=True, text=True
    ).stdout.split()
    return [symbol for symbol in symbols if symbol.startswith("cu") and symbol[2].isupper()]


def pretend_gpu(folder, version, *, missing=()):
    """The CUDA double, and a fake TensorRT of `version` (None: no TensorRT) in place of any real one."""
    require(
        sys.platform == "linux" and shutil.which("cc"), "needs Linux and a C compiler for the CUDA double"
    )
    folder = Path(tempfile.mkdtemp(dir=folder))
    fake = {None: None, RTX_VERSION: "tensorrt_rtx"}.get(version, "tensorrt")
    if fake:
        (folder / f"{fake}.py").write_text(_FAKE_MODULE.format(version=version))
    hidden = {"tensorrt", "tensorrt_rtx", *missing} - {fake}
    return {**without(folder, hidden), "LD_LIBRARY_PATH": _cuda_double().name}


def without(folder, modules):
    """A Python in which `modules` are not installed."""
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({dict.fromkeys(modules)!r})\n")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{HERE.parents[1]}", "XDG_CACHE_HOME": str(folder / "cache")}


_OFFLINE_CORES = """
import builtins, os, pathlib
from quantrt.runtime.tensorrt import machine
machine.ROOT = pathlib.Path({root!r})

def guarded(name, globals=None, *rest, real=builtins.__import__, **named):
    importer = (globals or {{}}).get("__name__", "")
    if name.startswith("onnxruntime") and importer.startswith(("quantrt", "engine_", "service", "__main__")):
        os.abort()
    return real(name, globals, *rest, **named)

builtins.__import__ = guarded
"""


def with_cores_offline(env):
    """An AGX Orin in its 30 W mode, where `import onnxruntime` aborts. Only the doubles can import it."""
    folder = Path(env["PYTHONPATH"].partition(os.pathsep)[0])
    files = {
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3,",
        "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=MAXN >\n< POWER_MODEL ID=2 NAME=MODE_30W >",
        "var/lib/nvpmodel/status": "pmode:0002",
        "sys/devices/system/cpu/online": "0-7\n",
        "sys/devices/system/cpu/present": "0-11\n",
    }
    for name, text in files.items():
        (folder / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "root" / name).write_text(text)
    with (folder / "sitecustomize.py").open("a") as file:
        file.write(_OFFLINE_CORES.format(root=str(folder / "root")))
    return env


def run_program(function, *arguments, env):
    """Call a module-level function on that machine. It must end cleanly, with no warning from pycuda."""
    code = f"import sys, {function.__module__} as module; module.{function.__name__}(*sys.argv[1:])"
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **env},
        cwd=HERE.parents[1],
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert not any(word in done.stderr.lower() for word in ("traceback", "pycuda", "leaked")), done.stderr
    return done
