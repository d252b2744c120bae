"""The flags of `quantrt ci`."""

import math
from dataclasses import dataclass
from pathlib import Path

from engine_builder.checks.targets import Target
from engine_builder.pipeline.options import BuildOptions
from quantrt.errors import InputError
from quantrt.options import EngineChoice


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    build: BuildOptions  # Its `model` may be a bundle, and its `out` is not used.
    out: Path
    cache_dir: Path
    target: Target
    engine: EngineChoice
    allow_unverified: bool
    max_latency_ms: float | None
    latency_stage: str

    @property
    def source(self) -> Path:
        return self.build.model

    def check(self) -> None:
        """Reject incompatible flags before the build starts."""
        if self.source.is_dir() and self.build != BuildOptions(model=self.source, out=self.build.out):
            raise InputError(
                f"'{self.source}' is a folder, so it is taken as a finished bundle, and flags that control "
                "a build would do nothing. Leave them out, or pass the ONNX file."
            )
        if self.max_latency_ms is None:
            return
        if not 0 < self.max_latency_ms < math.inf:
            raise InputError("--max-latency-ms needs a number of milliseconds over 0, such as 15.")
        if self.engine in (EngineChoice.NONE, EngineChoice.RTX):
            raise InputError(f"--engine {self.engine} gives no engine to time. Drop it or --max-latency-ms.")
