"""What the machine that runs the job can do with an engine."""

from dataclasses import dataclass

from engine_builder.ci.options import JobOptions
from engine_builder.engine import Builder, choose_builder
from quantrt.errors import MachineError
from quantrt.options import EngineChoice
from quantrt.runtime.select import find_runtime
from quantrt.runtime.tensorrt.engines import digest_of
from quantrt.runtime.tensorrt.machine import find_hardware, is_installed


@dataclass(frozen=True)
class CiRunner:
    builder: Builder | None
    runs_engines: bool

    @property
    def key(self) -> str:
        return digest_of(self.builder and self.builder.model_dump(), self.runs_engines)


def find_runner(options: JobOptions) -> CiRunner:
    """Unlike `quantrt build`, nothing takes a broken TensorRT's place: that job would pass unseen."""
    choice = options.engine
    if choice in (EngineChoice.NONE, EngineChoice.RTX):
        return CiRunner(choose_builder(choice), runs_engines=False)
    if choice == EngineChoice.TENSORRT:
        choose_builder(choice)  # Raises where there is no GPU, or only TensorRT-RTX.
    if find_hardware() is not None:
        return CiRunner(find_runtime()[0], runs_engines=True)
    if options.max_latency_ms is not None:
        raise MachineError(
            "A latency budget is held on the GPU, and no NVIDIA GPU was found. "
            "Run this job on the Jetson or GPU runner, or leave out --max-latency-ms."
        )
    return CiRunner(choose_builder(EngineChoice.RTX) if is_installed("rtx") else None, runs_engines=False)
