"""Load serialized engines, and capture TensorRT's log.

A TensorRT call that fails returns only None or False; the reason goes to the logger.
"""

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrt.console import warn
from quantrt.errors import InputError, MachineError
from quantrt.runtime.tensorrt.options import ShapeRange
from quantrt.tensors import FREE, Shape, TensorSpec

_state = threading.local()
_listeners: list[Callable[[str, str], None]] = []

# `trt.nptype` fails on 8.5 with NumPy 1.24 and later.
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BOOL": "bool"} | {
    name: name.lower() for name in ("INT8", "UINT8", "INT32", "INT64")
}
REMOVE_IT = "Export the model without it."


def listen(listener: Callable[[str, str], None]) -> None:
    """Send every severity and message to `listener`, which becomes responsible for showing warnings."""
    _listeners.append(listener)


@functools.cache
def logger_for(trt: Any) -> Any:
    """Return the process's one logger. TensorRT keeps the first logger it is given and ignores later ones."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            for listener in _listeners:
                listener(severity.name, message)
            if severity.name == "WARNING" and not _listeners:
                warn(f"TensorRT: {message}")
            elif severity.name.endswith("ERROR") and not getattr(_state, "error", None):
                _state.error = message

    return Logger()


def take_first_error() -> str:
    """Return and clear the first error that TensorRT logged on this thread since the last call."""
    error, _state.error = getattr(_state, "error", None), None
    return error or "it logged no reason"


@dataclass(frozen=True)
class PlanFile:
    path: Path
    offset: int = 0  # Past a prefix that another tool wrote.
    plugins: Sequence[str] = ()
    dla_core: int | None = None
    fix: str = "If the GPU has free memory, delete that file, and the engine will be built again."


def load_plugins(paths: Sequence[str]) -> None:
    """Load plugin libraries, which register their operators on loading."""
    for path in paths:
        try:
            ctypes.CDLL(path)
        except OSError as error:
            raise InputError(
                f"Cannot load the plugin library '{path}': {error}. Build it for this machine's TensorRT."
            ) from error


def can_share_memory(trt: Any) -> bool:
    """Whether contexts share profiles and take the caller's memory: TensorRT 10.1 and later, but not RTX."""
    return hasattr(trt.IExecutionContext, "set_device_memory") and not hasattr(trt, "CudaGraphStrategy")


def activation_bytes(engine: Any) -> int:
    """Return the device memory that one execution context needs, on any profile."""
    has_v2 = hasattr(engine, "device_memory_size_v2")
    return int(engine.device_memory_size_v2 if has_v2 else engine.device_memory_size)


class LoadedPlan:
    """A deserialized engine, shareable between threads. Create and close it with a CUDA context pushed."""

    def __init__(self, trt: Any, file: PlanFile) -> None:
        self.trt, self.file = trt, file
        logger = logger_for(trt)
        load_plugins(file.plugins)
        trt.init_libnvinfer_plugins(logger, "")
        self._runtime = trt.Runtime(logger)
        if file.dla_core is not None:
            self._runtime.DLA_core = file.dla_core
        take_first_error()
        self.engine = self._runtime.deserialize_cuda_engine(memoryview(file.path.read_bytes())[file.offset :])
        if self.engine is None:
            raise MachineError(f"TensorRT cannot load '{file.path}': {take_first_error()}\n{file.fix}")
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        is_input = {name: self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names}
        self.inputs = [self._spec(name) for name in names if is_input[name]]
        self.outputs = [self._spec(name) for name in names if not is_input[name]]
        self._profiles = [
            {spec.name: self._shape_range(spec, index) for spec in self.inputs}
            for index in range(self.engine.num_optimization_profiles if can_share_memory(trt) else 1)
        ]
        self.profile = self._profiles[0]
        self.activation_bytes = activation_bytes(self.engine)

    def best_profile(self, shapes: Mapping[str, Shape]) -> int:
        """Return the index of the profile whose kernels were tuned for the sizes nearest to `shapes`."""

        def distance(profile: Mapping[str, ShapeRange]) -> float:
            if not all(profile[name].holds(shape) for name, shape in shapes.items()):
                return math.inf
            sizes = [(math.prod(shape), math.prod(profile[name].opt)) for name, shape in shapes.items()]
            return sum(abs(math.log((own or 1) / (tuned or 1))) for own, tuned in sizes)

        return min(range(len(self._profiles)), key=lambda index: distance(self._profiles[index]))

    @property
    def shareable(self) -> bool:
        """Whether contexts can share it. Before TensorRT 10, two cannot use one optimization profile."""
        dynamic = any(FREE in spec.shape for spec in self.inputs)
        return not (dynamic and hasattr(self.trt.ICudaEngine, "num_bindings"))

    def _spec(self, name: str) -> TensorSpec:
        kind = self.engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise MachineError(f"The tensor '{name}' is {kind}, which NumPy lacks. {REMOVE_IT}")
        if self.engine.get_tensor_location(name) != self.trt.TensorLocation.DEVICE:
            raise MachineError(f"The tensor '{name}' holds a shape and not data. {REMOVE_IT}")
        if (layout := self.engine.get_tensor_format(name).name) != "LINEAR":
            raise MachineError(
                f"The tensor '{name}' has the vectorized format {layout}. "
                "Build the engine with linear inputs and outputs, which is the default."
            )
        return TensorSpec(name=name, dtype=_DTYPES[kind], shape=tuple(self.engine.get_tensor_shape(name)))

    def _shape_range(self, spec: TensorSpec, index: int) -> ShapeRange:
        if FREE not in spec.shape:
            return ShapeRange(min=spec.shape, opt=spec.shape, max=spec.shape)
        low, usual, high = map(tuple, self.engine.get_tensor_profile_shape(spec.name, index))
        return ShapeRange(min=low, opt=usual, max=high)

    def close(self) -> None:
        # TensorRT frees an object with its last reference, and the engine needs the runtime.
        self.engine = None
        self._runtime = None
