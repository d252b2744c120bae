"""Messages between the parent and the builder process, passed as files in a scratch folder."""

from pathlib import Path

from pydantic import BaseModel

from quantrt.bundle.manifest import Manifest
from quantrt.runtime.tensorrt.engines import Builder
from quantrt.runtime.tensorrt.options import EngineOptions

JOB, PLAN, TAIL, TIMINGS, CALIBRATED = "job.json", "engine.plan", "tail.onnx", "timings", "calibrated"
PROGRESS = "progress.txt"
NEW_ATTEMPT = "[NEW ATTEMPT]"  # A line in the log.
# One of these is written last, so a build with neither has crashed.
OUTCOME, REFUSAL = "outcome.json", "refusal.json"


class BuilderRequest(BaseModel):
    """The input of the builder process."""

    bundle: Path
    manifest: Manifest
    builder: Builder
    options: EngineOptions
    has_gpu: bool  # A GPU that can run this builder's engines.
    verify: bool
    parent_pid: int


class BuilderFailure(BaseModel):
    """A user-facing error raised in the builder process."""

    message: str
    exit_status: int
