"""TensorRT and CUDA handles for the builder process. Features are detected, never inferred from versions."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from polygraphy.backend.trt import util as polygraphy_trt

from engine_builder.engine.job import NEW_ATTEMPT, PROGRESS, BuilderRequest
from quantrt.errors import MachineError
from quantrt.runtime.tensorrt import plans as trt_log
from quantrt.runtime.tensorrt.cuda import Stream, find_binding
from quantrt.runtime.tensorrt.machine import free_host_bytes
from quantrt.runtime.tensorrt.plans import load_plugins


class Toolkit:
    """The TensorRT module, logger, CUDA stream and capabilities that one build uses."""

    def __init__(self, trt: Any, job: BuilderRequest, scratch: Path, cleanup: ExitStack) -> None:
        self.trt, self.job, self.scratch = trt, job, scratch
        self.errors: list[str] = []
        self.layer_lines: list[str] = []
        trt_log.listen(self._log)
        # Polygraphy's own logger would filter and reformat the lines that name each kernel.
        self.logger = polygraphy_trt.TRT_LOGGER = trt_log.logger_for(trt)
        load_plugins(list(job.options.settings.plugins))
        self.open_stream: Callable[[], Stream] | None = None
        self.stream: Stream | None = None
        if job.has_gpu:
            with suppress(MachineError):  # A GPU with no CUDA binding can still build.
                self.open_stream = find_binding()
        if self.open_stream is not None:
            self.stream = self.open_stream()
            cleanup.callback(self.stream.close)
        builder = trt.Builder(self.logger)
        self.has_int8: bool = getattr(builder, "platform_has_fast_int8", True)
        self.dla_cores: int = builder.num_DLA_cores if job.options.settings.dla_core is not None else 0
        self.has_flags = hasattr(trt.BuilderFlag, "FP16")
        self.has_calibrators = hasattr(trt, "IInt8EntropyCalibrator2")

    def _log(self, severity: str, message: str) -> None:
        print(f"[{severity}] {message}", file=sys.stderr, flush=True)
        if severity.endswith("ERROR"):
            self.errors.append(message)
        elif "LayerType: " in message or "[GpuLayer]" in message:
            self.layer_lines.append(message)

    def start_over(self) -> None:
        """Mark a new attempt in the log, so that earlier errors are not reported for a later failure."""
        print(NEW_ATTEMPT, file=sys.stderr, flush=True)

    def report(self, text: str) -> None:
        """Send a progress line to the parent process."""
        with (self.scratch / PROGRESS).open("a", encoding="utf-8", errors="replace") as file:
            file.write(text + "\n")

    def workspace_mib(self) -> int | None:
        """Return the workspace limit: at most half the free memory. TensorRT's default is the whole GPU."""
        asked, free = self.job.options.settings.workspace_mib, []
        if self.stream is not None and not self.stream.integrated:
            free = [self.stream.free_bytes()]
        elif self.job.has_gpu:  # On a Jetson, CUDA leaves the page cache out of its free memory.
            free = [size for size in [free_host_bytes()] if size is not None]
        limits = [max(size >> 21, 16) for size in free] + ([asked] if asked else [])
        return min(limits, default=None)

    def progress_monitor(self) -> Any:
        """Return a monitor that reports top-level phases in steps of 10%, or None before TensorRT 10."""
        if not hasattr(self.trt, "IProgressMonitor"):
            return None
        report, phases = self.report, dict[str, tuple[int, int]]()

        class Monitor(self.trt.IProgressMonitor):  # type: ignore[misc,name-defined]
            def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
                if not parent_phase:
                    phases[phase_name] = (max(num_steps, 1), 0)

            def step_complete(self, phase_name: str, step: int) -> bool:
                steps, shown = phases.get(phase_name, (1, 10))
                if (tenths := min(10 * (step + 1) // steps, 10)) > shown:
                    phases[phase_name] = (steps, tenths)
                    report(f"{phase_name}: {10 * tenths}%")
                return True

            def phase_finish(self, phase_name: str) -> None:
                phases.pop(phase_name, None)

        return Monitor()
