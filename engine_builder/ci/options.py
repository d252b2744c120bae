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
    tune: bool = False
    tune_data: Path | None = None
    data: Path | None = None
    labels: Path | None = None
    min_score: float | None = None
    max_drop: float | None = None

    @property
    def wants_score(self) -> bool:
        return any(each is not None for each in (self.data, self.labels, self.min_score, self.max_drop))

    @property
    def source(self) -> Path:
        return self.build.model

    def check(self) -> None:
        """Reject incompatible flags before the build starts."""
        plain = BuildOptions(model=self.source, out=self.build.out, spec_check=self.build.spec_check)
        if self.source.is_dir() and self.build != plain:
            raise InputError(
                f"'{self.source}' is a folder, so it is taken as a finished bundle, and flags that control "
                "a build would do nothing. Leave them out, or pass the ONNX file."
            )
        if self.wants_score:
            self._check_score()
        if self.tune_data and not self.tune:
            raise InputError("--tune-data is the data that --tune checks results on. Add --tune.")
        if self.tune and self.engine in (EngineChoice.NONE, EngineChoice.RTX):
            raise InputError(f"--engine {self.engine} gives no engine to time. Drop it or --tune.")
        if self.max_latency_ms is None:
            return
        if not 0 < self.max_latency_ms < math.inf:
            raise InputError("--max-latency-ms needs a number of milliseconds over 0, such as 15.")
        if self.engine in (EngineChoice.NONE, EngineChoice.RTX):
            raise InputError(f"--engine {self.engine} gives no engine to time. Drop it or --max-latency-ms.")

    def _check_score(self) -> None:
        from engine_builder.evaluate.labels.limits import ScoreLimits  # A cache hit need not load the gate.

        ScoreLimits(self.min_score, self.max_drop)
        if not (self.data or self.build.calib):
            raise InputError("--labels, --min-score and --max-drop need images to score on. Give --data.")
        if missing := next((path for path in (self.data, self.labels) if path and not path.exists()), None):
            raise InputError(f"'{missing}' does not exist. Check --data and --labels.")
