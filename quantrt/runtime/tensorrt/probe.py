"""Child process that prints the driver's and a TensorRT module's versions and faults as JSON.

Querying them initializes CUDA, which a forked process cannot use, and a mismatched library can crash on
import. It needs only the standard library: before quantrt is installed, `python3 probe.py --extra` prints
the pip extra that suits this machine's GPU and driver.
"""

import ctypes
import importlib
import json
import math
import os
import sys
from typing import Any

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

JETSON_SIGNS = ("/etc/nv_tegra_release", "/dev/nvhost-gpu", "/dev/nvgpu")

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def tensorrt_extra(compute_capability: str, cuda: str) -> str:
    """Return the pip extra whose TensorRT runs on this card and driver."""
    if compute_capability == "7.0":  # TensorRT 10.5 dropped Volta.
        return "tensorrt-volta"
    return "tensorrt-cu13" if cuda and float(cuda) >= 13 else "tensorrt"


def _extra() -> str:
    if any(map(os.path.exists, JETSON_SIGNS)):
        return "jetson"
    found = _ask_driver()
    return tensorrt_extra(found["gpu"]["compute_capability"], found["cuda"]) if "gpu" in found else ""


def _ask_driver() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError as error:
        return {"gpu_fault": f"the NVIDIA driver cannot be loaded ({error})", "no_device": True}
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    multiprocessors, memory = ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(multiprocessors), _MULTIPROCESSORS, device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    )
    if status:
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        return {
            "gpu_fault": f"the NVIDIA driver gives error {status} ({(text.value or b'unknown').decode()})",
            "no_device": status in (_STUB_LIBRARY, _NO_DEVICE),
        }
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return {
        "gpu": {
            "name": name.value.decode(),
            "compute_capability": f"{major.value}.{minor.value}",
            "multiprocessors": multiprocessors.value,
            "memory_gib": math.ceil(memory.value / 2**30),
        },
        "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }


def _ask_library(module: str) -> dict[str, object]:
    try:
        trt = importlib.import_module(module)
        if not hasattr(trt.IExecutionContext, "execute_async_v3"):
            return {"library_fault": f"TensorRT {trt.__version__} is too old: quantrt needs 8.5 or later"}
        return {"version": trt.__version__}
    except Exception as error:  # A broken install raises OSError or AttributeError as well as ImportError.
        return {"library_fault": f"'import {module}' fails ({error})"}


def _try_builder(module: str) -> dict[str, object]:
    """Create a builder. A TensorRT for a newer CUDA than the driver's imports, and fails only here."""
    trt, errors = importlib.import_module(module), []

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if severity.name.endswith("ERROR"):
                errors.append(message)

    try:
        logger = Logger()  # It must outlive the builder.
        trt.Builder(logger)
    except Exception as error:  # The binding raises TypeError for a null pointer.
        return {"library_fault": f"it cannot create a builder ({errors[0] if errors else error})"}
    return {}


def _main(arguments: list[str]) -> str:
    if arguments == ["--extra"]:
        return _extra()
    found = {**(_ask_library(arguments[0]) if arguments else {}), **_ask_driver()}
    if "--builder" in arguments and "gpu" in found and "version" in found:
        found |= _try_builder(arguments[0])
    return "\n" + json.dumps(found)


if __name__ == "__main__":
    print(_main(sys.argv[1:]))
