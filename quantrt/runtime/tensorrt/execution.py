"""Run an engine on one stream, using the API of TensorRT 8.5 and later. Not thread-safe."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from quantrt.errors import InputError, MachineError
from quantrt.runtime.tensorrt.cuda import Buffer, DeviceMemory, Graph, Stream
from quantrt.runtime.tensorrt.plans import REMOVE_IT, LoadedPlan, PlanFile, can_share_memory, take_first_error
from quantrt.tensors import Array, Shape, Tensors

# TensorRT must run a shape once before it can be captured, and a capture pays only if the shape stays.
_RUNS_BEFORE_CAPTURE = 2
# A shape recurs if it is among the last few that had no context of their own.
_RECENT_SHAPES, _MAX_DEDICATED = 32, 16

Shapes = dict[str, Shape]


@contextmanager
def open_execution(
    trt: Any, open_stream: Callable[[], Stream], plan: PlanFile | LoadedPlan
) -> Iterator["Execution"]:
    """Open an execution context. An already loaded plan is shared, and its owner must close last."""
    with ExitStack() as cleanup:
        stream = open_stream()
        cleanup.callback(stream.close)
        if isinstance(plan, PlanFile):
            plan = LoadedPlan(trt, plan)
            cleanup.callback(plan.close)
        execution = Execution(stream, plan)
        cleanup.callback(execution.close)
        execution.start()
        yield execution


class _Context:
    """A TensorRT execution context, the shapes that it is bound to, and its CUDA graph for them."""

    def __init__(self, handle: Any, runs_before_capture: int) -> None:
        self.handle, self.runs_before_capture = handle, runs_before_capture
        self.input_shapes: Shapes | None = None
        self.output_shapes: Shapes = {}
        self.graph: Graph | None = None
        self.runs = 0

    def unbind(self) -> None:
        graph, self.graph, self.input_shapes, self.runs = self.graph, None, None, 0
        if graph is not None:
            graph.free()


class Execution:
    """Runs one request at a time.

    A CUDA graph is valid only while its context keeps its shapes. So from TensorRT 10.1, each shape that
    recurs gets a context of its own, and all contexts share one block of activation memory.
    """

    def __init__(self, stream: Stream, plan: LoadedPlan) -> None:
        self.stream, self.plan = stream, plan
        # Only the GPU is documented to reach mapped memory.
        self.mapped = stream.integrated and plan.file.dla_core is None
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in (*plan.inputs, *plan.outputs)}
        self._buffers: dict[str, Buffer] = {}
        self._activations: DeviceMemory | None = None
        self._general = _Context(None, _RUNS_BEFORE_CAPTURE)  # It takes any shape.
        self._dedicated: dict[tuple[Shape, ...], _Context] = {}
        self._recent: deque[tuple[Shape, ...]] = deque(maxlen=_RECENT_SHAPES)
        self._config: Any = None
        # TensorRT-RTX runs a new shape on slow kernels while it compiles better ones. A capture from
        # outside would keep the slow ones, so it is left to capture by itself.
        self._captures_itself = hasattr(plan.trt, "CudaGraphStrategy")
        self._may_capture, self._may_dedicate = not self._captures_itself, False

    def start(self) -> None:
        """Allocate for the largest shapes, so that running out of memory happens at startup."""
        varies = any(shapes.min != shapes.max for shapes in self.plan.profile.values())
        if varies and can_share_memory(self.plan.trt) and self.plan.file.dla_core is None:
            self._activations = self.stream.allocate_device(max(self.plan.activation_bytes, 1))
            self._may_dedicate = True
        self._general.handle = self._new_context(own_graphs=self._captures_itself)
        self._bind(self._general, {name: shapes.max for name, shapes in self.plan.profile.items()})

    @property
    def memory_bytes(self) -> int:
        """The memory of its activations and of its input and output buffers."""
        return self.plan.activation_bytes + sum(buffer.host.size for buffer in self._buffers.values())

    def _new_context(self, *, own_graphs: bool = False, profile: int = 0) -> Any:
        trt, engine = self.plan.trt, self.plan.engine
        if own_graphs:
            self._config = engine.create_runtime_config()  # The binding does not keep it alive.
            _check(self._config is not None, "make a runtime configuration")
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            context = engine.create_execution_context(self._config)
        elif self._activations is not None:
            context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        else:
            context = engine.create_execution_context()
        _check(context is not None, "make an execution context")
        if profile:
            _check(context.set_optimization_profile_async(profile, self.stream.handle), "select a profile")
        if self._activations is not None:
            context.set_device_memory(self._activations.address, self.plan.activation_bytes)
        # The detail kept for the inspector would slow every launch.
        context.nvtx_verbosity = trt.ProfilingVerbosity.NONE
        return context

    def _context_for(self, shapes: Shapes) -> _Context:
        key = tuple(shapes[spec.name] for spec in self.plan.inputs)
        if key in self._dedicated or not self._may_dedicate:
            return self._dedicated.get(key, self._general)
        if key not in self._recent or len(self._dedicated) == _MAX_DEDICATED:
            self._recent.append(key)
            return self._general
        try:
            handle = self._new_context(profile=self.plan.best_profile(shapes))
        except MachineError:  # Out of memory. The general context gives the same results.
            self._may_dedicate = False
            return self._general
        return self._dedicated.setdefault(key, _Context(handle, runs_before_capture=1))

    def _bind(self, context: _Context, input_shapes: Shapes) -> None:
        if input_shapes == context.input_shapes:
            return
        context.unbind()  # Until every call below has succeeded.
        handle = context.handle
        for name, shape in input_shapes.items():
            _check(handle.set_input_shape(name, shape), f"set the shape of '{name}'")
        for spec in self.plan.outputs:
            shape = context.output_shapes[spec.name] = tuple(handle.get_tensor_shape(spec.name))
            if any(size < 0 for size in shape):
                raise MachineError(
                    f"The size of the output '{spec.name}' depends on the data, as after NonMaxSuppression, "
                    f"and the TensorRT backend needs it before the run. {REMOVE_IT}"
                )
        for name, shape in (input_shapes | context.output_shapes).items():
            self._reserve(name, math.prod(shape) * self._dtypes[name].itemsize)
            _check(handle.set_tensor_address(name, self._buffers[name].address), f"bind '{name}'")
        context.input_shapes = input_shapes

    def _reserve(self, name: str, nbytes: int) -> None:
        # A smaller input can give a larger output.
        if name in self._buffers and self._buffers[name].host.size < nbytes:
            self._unbind_all()  # Each holds the old address.
            self._buffers.pop(name).free()
        if name not in self._buffers:  # CUDA refuses 0 bytes.
            self._buffers[name] = self.stream.allocate(max(nbytes, 1), mapped=self.mapped)

    def _unbind_all(self) -> None:
        for context in (self._general, *self._dedicated.values()):
            context.unbind()

    def _staged(self, name: str, shape: Shape) -> Array:
        dtype = self._dtypes[name]
        return self._buffers[name].host[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def run(self, feeds: Mapping[str, Array]) -> tuple[Tensors, float]:
        """Return copies of the outputs, and the GPU compute time in milliseconds."""
        for name, array in feeds.items():
            _check_fits(name, array, self._dtypes[name])
        take_first_error()  # An older error must not be blamed for a new failure.
        shapes = {name: array.shape for name, array in feeds.items()}
        context = self._context_for(shapes)
        self._bind(context, shapes)
        if self._may_capture and context.graph is None and context.runs >= context.runs_before_capture:
            self._capture(context)
        results = {name: self._staged(name, shape) for name, shape in context.output_shapes.items()}
        try:
            for name, array in feeds.items():
                staged = self._staged(name, array.shape)
                staged[...] = array
                self._buffers[name].upload(staged.nbytes)
            self.stream.timed(context.graph.launch if context.graph else partial(self._enqueue, context))
            for name, staged in results.items():
                self._buffers[name].download(staged.nbytes)
        finally:
            # After a failure too: queued copies must not meet the next request's data.
            self.stream.synchronize()
        context.runs += 1
        return {name: staged.copy() for name, staged in results.items()}, self.stream.elapsed_ms()

    def _enqueue(self, context: _Context) -> None:
        _check(context.handle.execute_async_v3(self.stream.handle), "run the engine")

    def _capture(self, context: _Context) -> None:
        context.graph = self.stream.capture(lambda: context.handle.execute_async_v3(self.stream.handle))
        self._may_capture = context.graph is not None  # Loops and conditions cannot be captured.
        take_first_error()

    def layer_times_ms(self, feeds: Mapping[str, Array], runs: int) -> dict[str, float]:
        """Return each layer's mean time. The profiler stays attached and slows all later runs."""
        times: dict[str, float] = {}

        class Profiler(self.plan.trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name] = times.get(layer_name, 0) + ms / runs

        # A graph, whoever captured it, hides the layers.
        self._drop_dedicated()
        self._may_capture = False
        if self._config is not None:
            self._general.handle = self._config = None
            self._general.handle = self._new_context()
        self._general.handle.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feeds)
        return dict(times)

    def _drop_dedicated(self) -> None:
        self._unbind_all()
        self._may_dedicate = False
        while self._dedicated:
            self._dedicated.popitem()[1].handle = None

    def close(self) -> None:
        self._drop_dedicated()
        self._general.handle = self._config = None
        while self._buffers:
            self._buffers.popitem()[1].free()
        if self._activations is not None:
            self._activations.free()
            self._activations = None


def _check(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise MachineError(
            f"TensorRT cannot {action}: {take_first_error()}\n"
            "Check that the GPU has free memory, and load the model again."
        )


def _check_fits(name: str, array: Array, dtype: np.dtype[Any]) -> None:
    """Reject values that would overflow when TensorRT 8 reads an int64 input as int32."""
    if array.dtype != dtype and dtype.kind == "i" and not np.array_equal(array.astype(dtype), array):
        raise InputError(
            f"This TensorRT takes '{name}' as {dtype}, and a value does not fit. Use TensorRT 10."
        )
