"""Backends that run a TensorRT engine on a GPU."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from quantrt.errors import InputError, MachineError, QuantrtError
from quantrt.runtime.backend import Backend
from quantrt.runtime.tensorrt.contexts import ContextPool
from quantrt.runtime.tensorrt.cuda import Stream
from quantrt.runtime.tensorrt.engines import MODULES, Builder, Engine, EngineRecord
from quantrt.runtime.tensorrt.plans import PlanFile
from quantrt.runtime.tensorrt.tail import Tail
from quantrt.tensors import Array, Tensors, check_feeds, show_shape

# One computes while the other copies. A third would only wait, and hold memory.
CONTEXTS = 2


class GpuBackend(Backend):
    """Runs any plan, with the inputs and outputs that TensorRT reports for it."""

    name = "tensorrt"
    concurrency = CONTEXTS

    def __init__(self, builder: Builder, file: PlanFile, open_stream: Callable[[], Stream]) -> None:
        self.description = f"{builder} on {builder.gpu.name if builder.gpu else 'the GPU'}"
        if file.dla_core is not None:
            self.description += f", DLA core {file.dla_core}"
        with self._translated("cannot load the engine"):
            trt = importlib.import_module(MODULES[builder.flavour])
            self._contexts = ContextPool(trt, open_stream, file, CONTEXTS)
        self.description += f", through {self._contexts.binding}"
        self.concurrency = self._contexts.size
        plan = self._contexts.plan
        self.inputs, self.outputs, self.profile = plan.inputs, plan.outputs, plan.profile

    @property
    def healthy(self) -> bool:  # type: ignore[override]
        return self._contexts.healthy

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        return self.run_timed(feeds)[0]

    def run_timed(self, feeds: Mapping[str, Array]) -> tuple[Tensors, float]:
        """Return the outputs, and the GPU compute time in milliseconds, measured with CUDA events."""
        check_feeds(self.inputs, feeds)
        for name, shapes in self.profile.items():
            if not shapes.holds(feeds[name].shape):
                raise InputError(
                    f"The engine takes '{name}' from {show_shape(shapes.min)} to {show_shape(shapes.max)}, "
                    f"but was given {show_shape(feeds[name].shape)}. "
                    "Build one for that size: see --max-batch and --shape of 'quantrt engine'."
                )
        with self._translated("failed"):
            outputs, gpu_ms = self._contexts.call(lambda one: one.run({n: feeds[n] for n in self.profile}))
        return self._completed(feeds, outputs), gpu_ms

    def _completed(self, feeds: Mapping[str, Array], outputs: Tensors) -> Tensors:
        return outputs

    def layer_times_ms(self, feeds: Mapping[str, Array], runs: int) -> dict[str, float]:
        """Profile each layer. Call it last: the profiler slows all later runs."""
        with self._translated("failed"):
            return self._contexts.call(
                lambda one: one.layer_times_ms({n: feeds[n] for n in self.profile}, runs)
            )

    def close(self) -> None:
        self._contexts.close()

    @contextmanager
    def _translated(self, what: str) -> Iterator[None]:
        try:
            yield
        except QuantrtError:
            raise
        except Exception as error:  # TensorRT raises built-in types, and each CUDA binding its own.
            raise MachineError(
                f"{self.description} {what}: {error}\nCheck that the GPU has free memory, and start again."
            ) from error


class BundleBackend(GpuBackend):
    """Runs an engine that quantrt built, then any tail nodes on the CPU."""

    def __init__(self, engine: Engine, open_stream: Callable[[], Stream]) -> None:
        self.record: EngineRecord = engine.record
        settings, self._tail = self.record.options.settings, None
        if self.record.tail_sha256:
            self._tail = Tail(engine.tail_path)
        file = PlanFile(engine.plan_path, plugins=list(settings.plugins), dla_core=settings.dla_core)
        super().__init__(self.record, file, open_stream)
        self.inputs, self.outputs = self.record.inputs, self.record.outputs

    @property
    def max_batch(self) -> int:  # type: ignore[override]
        return min(shapes.max[0] for shapes in self.profile.values()) if self.record.batches else 1

    def _completed(self, feeds: Mapping[str, Array], outputs: Tensors) -> Tensors:
        if self._tail is not None:
            outputs |= self._tail.run({**feeds, **outputs})
        # TensorRT 8 gives int32 for int64.
        return {spec.name: outputs[spec.name].astype(spec.dtype, copy=False) for spec in self.outputs}
