"""The `Stream` and `Buffer` of `cuda.py`, through pycuda. Importing this needs the NVIDIA driver."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from pycuda import driver

from quantrt.tensors import Array

# pycuda has no name for this flag. Without it, any use of the default stream spoils TensorRT-RTX's capture.
_NON_BLOCKING = 1
# Two threads could both miss the cache, and pycuda would detach the context that the cache did not keep.
_context_lock = threading.Lock()


@functools.cache
def _primary_context() -> Any:
    """Return the primary context, which TensorRT uses too.

    It is kept for the life of the process, because pycuda's `detach` leaves it pushed in the driver.
    """
    driver.init()
    return driver.Device(0).retain_primary_context()


class CudaBuffer:
    def __init__(self, nbytes: int, stream: "CudaStream", mapped: bool) -> None:
        self._stream = stream
        flags = driver.host_alloc_flags.DEVICEMAP if mapped else 0
        self.host: Array = driver.pagelocked_empty(nbytes, np.uint8, mem_flags=flags)
        self._pinned: Any = self.host.base
        try:
            self._device = None if mapped else driver.mem_alloc(nbytes)
            self.address = int(self._pinned.get_device_pointer() if self._device is None else self._device)
        except BaseException:
            self._pinned.free()
            raise

    def upload(self, nbytes: int) -> None:
        if self._device is not None:
            driver.memcpy_htod_async(self._device, self.host[:nbytes], self._stream.raw)

    def download(self, nbytes: int) -> None:
        if self._device is not None:
            driver.memcpy_dtoh_async(self.host[:nbytes], self._device, self._stream.raw)

    def free(self) -> None:
        if self._device is not None:
            self._device.free()
        self._pinned.free()


class CudaMemory:
    def __init__(self, nbytes: int) -> None:
        self._device = driver.mem_alloc(nbytes)
        self.address = int(self._device)

    def free(self) -> None:
        self._device.free()


class CudaStream:
    binding = "pycuda"

    def __init__(self) -> None:
        with _context_lock:
            _primary_context().push()
        try:
            self.raw = driver.Stream(_NON_BLOCKING)
            self._events = [driver.Event(), driver.Event()]
            self.integrated = bool(driver.Device(0).get_attribute(driver.device_attribute.INTEGRATED))
        except BaseException:
            self.close()
            raise
        self.handle = int(self.raw.handle)

    def free_bytes(self) -> int:
        return int(driver.mem_get_info()[0])

    def allocate(self, nbytes: int, *, mapped: bool) -> CudaBuffer:
        return CudaBuffer(nbytes, self, mapped)

    def allocate_device(self, nbytes: int) -> CudaMemory:
        return CudaMemory(nbytes)

    def timed(self, enqueue: Callable[[], None]) -> None:
        self._events[0].record(self.raw)
        enqueue()
        self._events[1].record(self.raw)

    def elapsed_ms(self) -> float:
        return float(self._events[1].time_since(self._events[0]))

    def capture(self, enqueue: Callable[[], bool]) -> None:
        """Return None: pycuda has no stream capture."""

    def synchronize(self) -> None:
        self.raw.synchronize()

    def close(self) -> None:
        # pycuda destroys these with their last reference, and aborts if a thread ends before this pop.
        self.raw, self._events = None, []
        driver.Context.pop()
