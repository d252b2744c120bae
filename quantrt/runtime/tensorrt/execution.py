"""One execution context on one stream, using the API of TensorRT 8.5 and later. Not thread-safe."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from quantrt.errors import InputError, MachineError
from quantrt.runtime.tensorrt.cuda import Buffer, Graph, Stream
from quantrt.runtime.tensorrt.plans import REMOVE_IT, LoadedPlan, PlanFile, take_first_error
from quantrt.tensors import Array, Shape, Tensors

# TensorRT must run a shape once before it can be captured, and a capture pays only if the shape stays.
_RUNS_BEFORE_CAPTURE = 2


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


class Execution:
    def __init__(self, stream: Stream, plan: LoadedPlan) -> None:
        self.stream, self.plan = stream, plan
        # Only the GPU is documented to reach mapped memory.
        self.mapped = stream.integrated and plan.file.dla_core is None
        self._dtypes = {spec.name: np.dtype(spec.dtype) for spec in (*plan.inputs, *plan.outputs)}
        self._buffers: dict[str, Buffer] = {}
        self._output_shapes: dict[str, Shape] = {}
        self._input_shapes: dict[str, Shape] | None = None
        self._context: Any = None
        self._config: Any = None
        self._graph: Graph | None = None
        self._may_capture, self._runs_of_shape = True, 0

    def start(self) -> None:
        """Allocate buffers for the largest shapes, so that running out of memory happens at startup."""
        self._make_context(graphs=True)
        self._bind({name: shapes.max for name, shapes in self.plan.profile.items()})

    def _make_context(self, *, graphs: bool) -> None:
        trt, engine = self.plan.trt, self.plan.engine
        self._drop_graph()
        self._context = self._config = self._input_shapes = None
        # TensorRT-RTX runs a new shape on slow kernels while it compiles better ones. A capture from
        # outside would keep the slow ones, so it is left to capture by itself.
        captures_itself = hasattr(trt, "CudaGraphStrategy")
        self._may_capture = graphs and not captures_itself
        if graphs and captures_itself:
            self._config = engine.create_runtime_config()  # The binding does not keep it alive.
            _check(self._config is not None, "make a runtime configuration")
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self._context = engine.create_execution_context(self._config)
        else:
            self._context = engine.create_execution_context()
        _check(self._context is not None, "make an execution context")
        # The detail kept for the inspector would slow every launch.
        self._context.nvtx_verbosity = trt.ProfilingVerbosity.NONE

    def _bind(self, input_shapes: dict[str, Shape]) -> None:
        if input_shapes == self._input_shapes:
            return
        self._input_shapes = None  # Until every call below has succeeded.
        self._drop_graph()  # It holds the context's state for the old shapes.
        for name, shape in input_shapes.items():
            _check(self._context.set_input_shape(name, shape), f"set the shape of '{name}'")
        for spec in self.plan.outputs:
            shape = self._output_shapes[spec.name] = tuple(self._context.get_tensor_shape(spec.name))
            if any(size < 0 for size in shape):
                raise MachineError(
                    f"The size of the output '{spec.name}' depends on the data, as after NonMaxSuppression, "
                    f"and the TensorRT backend needs it before the run. {REMOVE_IT}"
                )
        for name, shape in (input_shapes | self._output_shapes).items():
            self._reserve(name, math.prod(shape) * self._dtypes[name].itemsize)
            _check(self._context.set_tensor_address(name, self._buffers[name].address), f"bind '{name}'")
        self._input_shapes = input_shapes

    def _reserve(self, name: str, nbytes: int) -> None:
        # A smaller input can give a larger output.
        if name in self._buffers and self._buffers[name].host.size < nbytes:
            self._buffers.pop(name).free()
        if name not in self._buffers:  # CUDA refuses 0 bytes.
            self._buffers[name] = self.stream.allocate(max(nbytes, 1), mapped=self.mapped)

    def _staged(self, name: str, shape: Shape) -> Array:
        dtype = self._dtypes[name]
        return self._buffers[name].host[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def run(self, feeds: Mapping[str, Array]) -> tuple[Tensors, float]:
        """Return copies of the outputs, and the GPU compute time in milliseconds."""
        for name, array in feeds.items():
            _check_fits(name, array, self._dtypes[name])
        take_first_error()  # An older error must not be blamed for a new failure.
        self._bind({name: array.shape for name, array in feeds.items()})
        if self._may_capture and self._graph is None and self._runs_of_shape >= _RUNS_BEFORE_CAPTURE:
            self._capture()
        results = {name: self._staged(name, shape) for name, shape in self._output_shapes.items()}
        try:
            for name, array in feeds.items():
                staged = self._staged(name, array.shape)
                staged[...] = array
                self._buffers[name].upload(staged.nbytes)
            self.stream.timed(self._graph.launch if self._graph else self._enqueue)
            for name, staged in results.items():
                self._buffers[name].download(staged.nbytes)
        finally:
            # After a failure too: queued copies must not meet the next request's data.
            self.stream.synchronize()
        self._runs_of_shape += 1
        return {name: staged.copy() for name, staged in results.items()}, self.stream.elapsed_ms()

    def _enqueue(self) -> None:
        _check(self._context.execute_async_v3(self.stream.handle), "run the engine")

    def _capture(self) -> None:
        self._graph = self.stream.capture(lambda: self._context.execute_async_v3(self.stream.handle))
        self._may_capture = self._graph is not None  # Loops and conditions cannot be captured.
        take_first_error()

    def _drop_graph(self) -> None:
        graph, self._graph, self._runs_of_shape = self._graph, None, 0
        if graph is not None:
            graph.free()

    def layer_times_ms(self, feeds: Mapping[str, Array], runs: int) -> dict[str, float]:
        """Return each layer's mean time. The profiler stays attached and slows all later runs."""
        times: dict[str, float] = {}

        class Profiler(self.plan.trt.IProfiler):  # type: ignore[misc,name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                times[layer_name] = times.get(layer_name, 0) + ms / runs

        if self._config is not None:  # A graph, whoever captured it, hides the layers.
            self._make_context(graphs=False)
        self._drop_graph()
        self._may_capture = False
        self._context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feeds)
        return dict(times)

    def close(self) -> None:
        self._drop_graph()
        self._context = self._config = None
        while self._buffers:
            self._buffers.popitem()[1].free()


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
