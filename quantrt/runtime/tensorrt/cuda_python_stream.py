"""The `Stream` and `Buffer` of `cuda.py`, through cuda-python's driver API."""

import ctypes
import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from quantrt.tensors import Array

try:
    driver: Any = importlib.import_module("cuda.bindings.driver")
except ModuleNotFoundError:  # Its name before 12.6.1.
    driver = importlib.import_module("cuda.cuda")


def _call(function: Any, *arguments: object) -> Any:
    """Call a driver function, which returns a status and then its results, and raise on failure."""
    status, *results = function(*arguments)
    if int(status):
        text = driver.cuGetErrorString(status)[1] or b"unknown error"
        raise RuntimeError(f"{function.__name__} failed: {text.decode()}")
    return results[0] if results else None


# A newer major version looks up functions that the driver lacks, and would fail only in a request.
if (_own := driver.CUDA_VERSION // 1000) > (_installed := _call(driver.cuDriverGetVersion) // 1000):
    raise ImportError(
        f"it is for CUDA {_own}, and the driver for {_installed}: install 'cuda-bindings<{_installed + 1}'"
    )

# For CUDA 11, `cuGraphInstantiate` takes a log buffer in place of flags. From 12 the longer name is gone.
_instantiate = getattr(driver, "cuGraphInstantiateWithFlags", driver.cuGraphInstantiate)


@functools.cache
def _device_and_context() -> tuple[Any, Any]:
    """Return the device and its primary context, which TensorRT uses too. It is never released."""
    _call(driver.cuInit, 0)
    device = _call(driver.cuDeviceGet, 0)
    return device, _call(driver.cuDevicePrimaryCtxRetain, device)


class CudaBuffer:
    def __init__(self, nbytes: int, stream: Any, mapped: bool) -> None:
        self._stream, self._mapped = stream, mapped
        with ExitStack() as cleanup:
            flags = driver.CU_MEMHOSTALLOC_DEVICEMAP if mapped else 0
            self._pinned = _call(driver.cuMemHostAlloc, nbytes, flags)
            cleanup.callback(driver.cuMemFreeHost, self._pinned)
            if mapped:
                self.address = int(_call(driver.cuMemHostGetDevicePointer, self._pinned, 0))
            else:
                self.address = int(_call(driver.cuMemAlloc, nbytes))
                cleanup.callback(driver.cuMemFree, self.address)
            self.host: Array = np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(self._pinned))
            self._cleanup = cleanup.pop_all()

    def upload(self, nbytes: int) -> None:
        if not self._mapped:
            _call(driver.cuMemcpyHtoDAsync, self.address, self._pinned, nbytes, self._stream)

    def download(self, nbytes: int) -> None:
        if not self._mapped:
            _call(driver.cuMemcpyDtoHAsync, self._pinned, self.address, nbytes, self._stream)

    def free(self) -> None:
        self._cleanup.close()


class CudaMemory:
    def __init__(self, nbytes: int) -> None:
        self.address = int(_call(driver.cuMemAlloc, nbytes))

    def free(self) -> None:
        driver.cuMemFree(self.address)


class CudaGraph:
    def __init__(self, executable: Any, stream: Any) -> None:
        self._executable, self._stream = executable, stream

    def launch(self) -> None:
        _call(driver.cuGraphLaunch, self._executable, self._stream)

    def free(self) -> None:
        driver.cuGraphExecDestroy(self._executable)


class CudaStream:
    binding = "cuda-python"

    def __init__(self) -> None:
        device, context = _device_and_context()
        # Clean-up ignores each status: after a sticky error every call fails, and the pop must still come.
        with ExitStack() as cleanup:
            _call(driver.cuCtxPushCurrent, context)
            cleanup.callback(driver.cuCtxPopCurrent)
            self._raw = _call(driver.cuStreamCreate, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            cleanup.callback(driver.cuStreamDestroy, self._raw)
            self._events = []
            for _ in range(2):
                self._events.append(_call(driver.cuEventCreate, 0))
                cleanup.callback(driver.cuEventDestroy, self._events[-1])
            attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED
            self.integrated = bool(_call(driver.cuDeviceGetAttribute, attribute, device))
            self.handle = int(self._raw)
            self._cleanup = cleanup.pop_all()

    def free_bytes(self) -> int:
        return int(_call(driver.cuMemGetInfo))

    def allocate(self, nbytes: int, *, mapped: bool) -> CudaBuffer:
        return CudaBuffer(nbytes, self._raw, mapped)

    def allocate_device(self, nbytes: int) -> CudaMemory:
        return CudaMemory(nbytes)

    def timed(self, enqueue: Callable[[], None]) -> None:
        _call(driver.cuEventRecord, self._events[0], self._raw)
        enqueue()
        _call(driver.cuEventRecord, self._events[1], self._raw)

    def elapsed_ms(self) -> float:
        return float(_call(driver.cuEventElapsedTime, *self._events))

    def capture(self, enqueue: Callable[[], bool]) -> CudaGraph | None:
        # In the global mode, another thread's allocation would fail while this one captures.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _call(driver.cuStreamBeginCapture, self._raw, mode)
        try:
            queued = enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(self._raw)
        if int(status):
            return None
        try:
            status, executable = _instantiate(graph, 0) if queued else (1, None)
        finally:
            driver.cuGraphDestroy(graph)
        return None if int(status) else CudaGraph(executable, self._raw)

    def synchronize(self) -> None:
        _call(driver.cuStreamSynchronize, self._raw)

    def close(self) -> None:
        self._cleanup.close()
