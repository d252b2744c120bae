"""Detect NVIDIA hardware and software, without initializing CUDA in this process."""

import ctypes
import importlib.util
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from quantrt.errors import MachineError
from quantrt.runtime.children import run_module
from quantrt.runtime.tensorrt import probe
from quantrt.runtime.tensorrt.engines import MODULES, TITLES, Builder, Flavour, Gpu

ROOT = Path("/")
_PROBE_TIMEOUT_S = 120
_CGROUP_FILES = (
    ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory.current"),
    ("sys/fs/cgroup/memory/memory.limit_in_bytes", "sys/fs/cgroup/memory/memory.usage_in_bytes"),
)

_JETSON_FIX = """\
On a Jetson, TensorRT comes from JetPack. In quantrt's source folder:
  sudo apt install nvidia-jetpack python3-libnvinfer python3-venv
  python3 -m venv --system-site-packages .venv
  .venv/bin/pip install --upgrade pip
  .venv/bin/pip install '.[jetson]'
In a container, also pass --runtime nvidia."""
_DESKTOP_FIX = """\
Check that nvidia-smi lists the GPU (a container needs --gpus all), and CUDA 12 or later. Remove any other
TensorRT from this environment. Then, in quantrt's source folder:
  pip install '.[{extra}]'"""
# Ampere, Ada and the Blackwell RTX cards. On Turing it needs a target of its own, which has no INT8 Conv.
_RTX_GENERATIONS = ("8", "12")


@dataclass(frozen=True)
class Hardware:
    is_jetson: bool
    evidence: str

    def __str__(self) -> str:
        return f"This machine {'is a Jetson' if self.is_jetson else 'has an NVIDIA GPU'} ({self.evidence})"

    @property
    def fix(self) -> str:
        if self.is_jetson:
            return _JETSON_FIX
        found = ask()
        capability = found.gpu.compute_capability if found.gpu else ""
        return _DESKTOP_FIX.format(extra=probe.tensorrt_extra(capability, found.cuda))


class ProbeResult(BaseModel):
    version: str = ""
    library_fault: str | None = None
    gpu: Gpu | None = None
    cuda: str = ""
    gpu_fault: str | None = None
    no_device: bool = False


def find_hardware() -> Hardware | None:
    """Detect a Jetson or an NVIDIA GPU, usable or not. A container can hide any one of the signs."""
    for sign in probe.JETSON_SIGNS:
        if (ROOT / sign[1:]).exists():
            return Hardware(True, f"{sign} exists")
    if b"nvidia,tegra" in _device_tree():
        return Hardware(True, "the device tree names a Tegra chip")
    if node := min((ROOT / "dev").glob("nvidia[0-9]*"), default=None):
        return Hardware(False, f"/dev/{node.name} exists")
    try:
        ctypes.CDLL(probe.DRIVER_LIBRARY)
    except OSError:
        return None
    # WSL has a GPU and no device node; a cloud image often has the driver and no GPU.
    return None if ask().no_device else Hardware(False, f"its driver, {probe.DRIVER_LIBRARY}, is installed")


def _device_tree() -> bytes:
    try:
        return (ROOT / "proc/device-tree/compatible").read_bytes()
    except OSError:
        return b""


def free_host_bytes() -> int | None:
    """Return the memory available without swapping, within a container's limit, or None if unknown."""
    free = []
    with suppress(OSError, IndexError, ValueError):
        free.append(1024 * int((ROOT / "proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for limit, used in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # "max" is no limit.
            free.append(int((ROOT / limit).read_text()) - int((ROOT / used).read_text()) + _page_cache(used))
    return min(free, default=None)


def _page_cache(usage_file: str) -> int:
    """Return the reclaimable page cache that a container's memory usage includes."""
    with suppress(OSError, IndexError, ValueError):
        statistics = (ROOT / usage_file).with_name("memory.stat").read_text()
        return int(statistics.split("inactive_file ")[1].split()[0])
    return 0


def is_installed(flavour: Flavour) -> bool:
    found = importlib.util.find_spec(MODULES[flavour])
    # Any folder named `tensorrt` on the path is found too, with no origin.
    return found is not None and found.origin is not None


def find_builder(flavour: Flavour, *, must_run: bool = False) -> Builder:
    """Return the installed TensorRT. Raise MachineError with only the cause: the caller adds the fix.

    TensorRT-RTX builds without a GPU, so it needs one only if the engine `must_run` here.
    """
    if not is_installed(flavour):
        raise MachineError(f"{TITLES[flavour]} is not installed for this Python")
    answer = ask(MODULES[flavour])
    needs_gpu = must_run or flavour == "tensorrt"
    if fault := (answer.gpu_fault if needs_gpu else None) or answer.library_fault:
        raise MachineError(fault)
    if needs_gpu and (fault := unsupported_gpu(flavour, answer)):
        raise MachineError(fault)
    return Builder(flavour=flavour, version=answer.version, gpu=answer.gpu if flavour == "tensorrt" else None)


def unsupported_gpu(flavour: Flavour, answer: ProbeResult) -> str | None:
    """Return why this TensorRT has no kernels for the GPU, as a clause, where that is known."""
    if answer.gpu is None:
        return None
    capability = answer.gpu.compute_capability
    if flavour == "rtx" and capability.partition(".")[0] not in _RTX_GENERATIONS:
        return f"TensorRT-RTX's engines do not run on {answer.gpu}, which needs standard TensorRT"
    release = tuple(map(int, re.findall(r"\d+", answer.version)))
    if flavour == "tensorrt" and float(capability) < 7.5 and release >= (10, 5):
        return f"TensorRT {answer.version} does not support {answer.gpu}: 10.5 and later need 7.5"
    return None


def ask(*modules: str, builder: bool = False) -> ProbeResult:
    """Query the driver, and optionally a TensorRT module and its `builder`, in a child process."""
    done = run_module(probe.__name__, [*modules, *["--builder"] * builder], timeout_s=_PROBE_TIMEOUT_S)
    try:
        return ProbeResult.model_validate_json(done.stdout.strip().rpartition("\n")[2])
    except ValidationError:
        fault = f"a process that loaded {' and '.join([*modules, 'the NVIDIA driver'])} {done.ending}"
        return ProbeResult(library_fault=fault, gpu_fault=fault)
