"""The flags of `quantrt build`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import PositiveInt

from engine_builder.checks.targets import Target, parse_target
from engine_builder.data.samples import MAX_SAMPLES
from quantrt.options import Effort, EngineChoice, Method, Precision


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    model: Path
    out: Path
    calib: Path | None = None
    cache: Path | None = None
    full_cache: bool = False
    targets: Sequence[str] = ()
    preset: str | None = None
    config: Path | None = None
    precision: Precision = Precision.INT8
    engine: EngineChoice = EngineChoice.AUTO
    method: Method = Method.AUTO
    effort: Effort = Effort.DEFAULT
    recovery: bool = True
    max_samples: PositiveInt = MAX_SAMPLES
    keep_placement: bool = False
    keep_float: Sequence[str] = ()
    gate: bool = True
    thresholds: Sequence[str] = ()
    min_sqnr_db: float | None = None
    probe: bool = True
    spec_check: bool = True

    @property
    def cost_target(self) -> Target:
        """The TensorRT whose fusion rules decide the placement and the predicted cost: the first target."""
        return parse_target(self.targets[0]) if self.targets else Target.PORTABLE

    @property
    def folder_targets(self) -> list[str]:
        """The targets that get a folder for trtexec. The others build from `model.onnx` as it is."""
        without = (Target.PORTABLE, Target.TRT_11, Target.RTX)
        return [name for name in self.targets if parse_target(name) not in without]
