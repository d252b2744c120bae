"""The subset of CUDA that running an engine needs, provided by cuda-python or pycuda."""

import importlib
import os
from collections.abc import Callable
from typing import Protocol

from quantrt.errors import InputError, MachineError
from quantrt.tensors import Array

# cuda-python first: it can capture graphs.
_BINDINGS = {"cuda-python": ("cuda", "cuda_python_stream"), "pycuda": ("pycuda", "pycuda_stream")}
CHOICE_VARIABLE = "QUANTRT_CUDA"


class Buffer(Protocol):
    """Pinned host memory, either paired with device memory or mapped into the device's address space."""

    @property
    def host(self) -> Array:
        """The pinned bytes. No view of them may be used after `free`."""

    @property
    def address(self) -> int: ...

    def upload(self, nbytes: int) -> None:
        """Queue a copy of the first `nbytes` to the device, unless the buffer is mapped."""

    def download(self, nbytes: int) -> None:
        """Queue a copy of the first `nbytes` to the host, unless the buffer is mapped."""

    def free(self) -> None: ...


class DeviceMemory(Protocol):
    @property
    def address(self) -> int: ...

    def free(self) -> None: ...


class Graph(Protocol):
    def launch(self) -> None: ...

    def free(self) -> None: ...


class Stream(Protocol):
    """A stream in the GPU's primary context. Only the thread that opened it may use it or its buffers."""

    @property
    def binding(self) -> str: ...

    @property
    def handle(self) -> int: ...

    @property
    def integrated(self) -> bool:
        """Whether the GPU shares the CPU's memory, as on a Jetson."""

    def free_bytes(self) -> int: ...

    def allocate(self, nbytes: int, *, mapped: bool) -> Buffer: ...

    def allocate_device(self, nbytes: int) -> DeviceMemory: ...

    def timed(self, enqueue: Callable[[], None]) -> None:
        """Call `enqueue` between two events."""

    def elapsed_ms(self) -> float:
        """Return the GPU time between the events of `timed`. Synchronize first."""

    def capture(self, enqueue: Callable[[], bool]) -> Graph | None:
        """Capture `enqueue` as a CUDA graph without running it. Return None if capture is not possible."""

    def synchronize(self) -> None:
        """Wait for all queued work."""

    def close(self) -> None:
        """Release the stream. Call it after freeing the buffers, and before the thread ends."""


def find_binding() -> Callable[[], Stream]:
    """Return a function that opens a stream. Raise MachineError with only the cause, as a clause."""
    wanted = os.environ.get(CHOICE_VARIABLE)
    if wanted and wanted not in _BINDINGS:
        raise InputError(f"{CHOICE_VARIABLE} is '{wanted}'. Unset it, or choose {' or '.join(_BINDINGS)}.")
    faults = []
    for name in [wanted] if wanted else _BINDINGS:
        package, module = _BINDINGS[name]
        try:
            importlib.import_module(package)
            opener: Callable[[], Stream] = importlib.import_module(f"{__package__}.{module}").CudaStream
            return opener
        except Exception as error:  # A binding built for another NumPy raises more than ImportError.
            faults.append(f"{name} cannot be imported ({error})")
    raise MachineError(" and ".join(faults))
