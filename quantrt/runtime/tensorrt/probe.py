"""Child process that prints the driver's and a TensorRT module's versions and faults as JSON.

Querying them initializes CUDA, which a forked process cannot use, and a mismatched library can crash on
import.
"""

import ctypes
import importlib
import json
import math
import sys

DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_STUB_LIBRARY, _NO_DEVICE = 34, 100
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76


def _ask_driver() -> dict[str, object]:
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


if __name__ == "__main__":
    library = _ask_library(sys.argv[1]) if sys.argv[1:] else {}
    print("\n" + json.dumps({**library, **_ask_driver()}))
