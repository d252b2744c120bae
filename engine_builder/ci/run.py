"""Run a job: detect what the runner supports, build or reuse the bundle, and check it."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

from engine_builder.ci.checks import judge_engine, judge_gate, judge_latency, judge_outputs, judge_tuning
from engine_builder.ci.key import bundle_key
from engine_builder.ci.options import JobOptions
from engine_builder.ci.output import check_places, refuse_to_replace, write_output
from engine_builder.ci.result import Check, JobResult, judged, skipped
from engine_builder.ci.store import Entry, find_entry, make_entry
from engine_builder.engine import Builder, choose_builder
from engine_builder.engine.build import DEFAULT_TIMEOUT_S
from engine_builder.engine.store import ensure_engine
from engine_builder.evaluate.report.facts import describe_precision
from quantrt.bundle import Bundle, staged_folder
from quantrt.bundle.manifest import Accuracy
from quantrt.errors import MachineError, QuantrtError
from quantrt.options import EngineChoice
from quantrt.runtime.select import find_runtime
from quantrt.runtime.tensorrt.engines import Engine, EngineRecord, digest_of
from quantrt.runtime.tensorrt.machine import find_hardware, is_installed
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.runtime.tuned import choice_path, forget_choice

_NO_RTX = "This runner has no GPU and no TensorRT-RTX. On x86-64 Linux, install quantrt's 'rtx' extra."


@dataclass(frozen=True)
class CiRunner:
    """What this machine can do: build engines, run them, or neither."""

    builder: Builder | None
    runs_engines: bool

    @property
    def key(self) -> str:
        return digest_of(self.builder and self.builder.model_dump(), self.runs_engines)


@dataclass
class _Progress:
    """The results so far, so that an error still produces a report."""

    step: str = "build"
    checks: list[Check] = field(default_factory=list)
    bundle: Bundle | None = None
    engine: Engine | None = None
    choice: Path | None = None  # The file that makes `engine` the one that serves.
    cache_hit: bool = False


def run_job(options: JobOptions) -> JobResult:
    """Run every check and write the output folder, even if a step fails."""
    check_places(options)
    progress, error_status = _Progress(), None
    # graphsurgeon prints its warnings, which would spoil the JSON.
    with staged_folder(options.out, refuse_to_replace) as folder, redirect_stdout(sys.stderr):
        try:
            _run(options, progress)
        except (QuantrtError, OSError) as error:
            progress.checks.append(Check(name=progress.step, status="error", detail=str(error)))
            error_status = (error if isinstance(error, QuantrtError) else MachineError).exit_status
            progress.cache_hit = False
        name = options.source.absolute().name
        result = JobResult.of(name, progress.checks, progress.cache_hit, error_status)
        write_output(folder, result, progress.bundle, progress.engine, progress.choice)
    return result


def _run(options: JobOptions, progress: _Progress) -> None:
    options.check()
    folder = options.cache_dir / bundle_key(options)
    progress.step = "engine"
    runner = find_runner(options)  # Report a broken TensorRT before the slow calibration.
    progress.step = "build"
    found = find_entry(folder)
    entry = found or make_entry(folder, options)
    progress.bundle, progress.cache_hit = entry.bundle, found is not None
    manifest = entry.bundle.manifest
    origin = "From the cache" if found else "Taken as it is" if options.source.is_dir() else "Built"
    progress.checks += [
        judged("build", True, f"{origin}. {describe_precision(manifest)}"),
        entry.inspection,
        judge_gate(_accuracy(entry.bundle, options), options.allow_unverified),
    ]
    if not any(check.status == "fail" for check in progress.checks):
        _check_engine(entry, runner, options, progress)
    if options.wants_score:
        from engine_builder.ci.score import judge_score  # Imported here to keep a cache hit fast.

        progress.step = "score"
        engine_dir = (
            entry.folder / f"engines-{runner.key}" if runner.runs_engines and progress.engine else None
        )
        progress.checks.append(judge_score(entry.bundle, engine_dir, options))


def _accuracy(bundle: Bundle, options: JobOptions) -> Accuracy:
    """Return the stored verdict. For a finished bundle, say how far this job checked its spec."""
    manifest, accuracy = bundle.manifest, bundle.manifest.accuracy.model_copy()
    spec = manifest.spec
    if not options.source.is_dir() or accuracy.verdict != "pass" or spec is None or spec.decoder is None:
        return accuracy
    if not options.build.spec_check:
        from engine_builder.specs.check import CHECK_OFF, withhold_pass  # A cache hit need not load it.

        withhold_pass(accuracy, CHECK_OFF)
    elif not options.wants_score:  # Scoring checks the spec on its images.
        accuracy.reason += " This job did not check the spec on images: give --data for that."
    return accuracy


def _check_engine(entry: Entry, runner: CiRunner, options: JobOptions, progress: _Progress) -> None:
    bundle, checks, engine_dir = entry.bundle, progress.checks, entry.folder / f"engines-{runner.key}"
    if runner.builder is None:
        checks.append(
            skipped("engine", "--engine is none." if options.engine == EngineChoice.NONE else _NO_RTX)
        )
    else:
        progress.step = "engine"
        wanted = EngineOptions.of(bundle.manifest)
        progress.engine, reused = ensure_engine(
            bundle, runner.builder, wanted, engine_dir, timeout_s=DEFAULT_TIMEOUT_S, verify=True
        )
        progress.cache_hit &= reused
        checks.append(judge_engine(progress.engine.record, bundle.manifest))
    if progress.engine is None or not runner.runs_engines:
        checks += [
            skipped(name, "Needs an engine on a Jetson or GPU runner.") for name in ("outputs", "latency")
        ]
        return
    checks.append(judge_outputs(progress.engine.record, options.allow_unverified))
    assert runner.builder is not None
    forget_choice(bundle, runner.builder, engine_dir)  # A timing from an earlier job is never reused.
    if options.tune:
        progress.step, stored = "tune", set(engine_dir.glob("*.plan"))
        check, plan = judge_tuning(bundle, engine_dir, options)
        checks.append(check)
        progress.cache_hit &= stored == set(engine_dir.glob("*.plan"))
        if plan is None:
            return
        progress.engine = Engine(
            plan, EngineRecord.model_validate_json(plan.with_suffix(".json").read_bytes())
        )
        progress.choice = choice_path(bundle, runner.builder, engine_dir)
    progress.step = "latency"
    checks.append(judge_latency(bundle, engine_dir, options))


def find_runner(options: JobOptions) -> CiRunner:
    """Detect the engine builder and GPU.

    Unlike `quantrt build`, this has no fallback for a broken TensorRT, which would let the job pass
    unnoticed.
    """
    choice = options.engine
    if choice in (EngineChoice.NONE, EngineChoice.RTX):
        return CiRunner(choose_builder(choice), runs_engines=False)
    if choice == EngineChoice.TENSORRT:
        choose_builder(choice)  # Raises where there is no GPU, or only TensorRT-RTX.
    if find_hardware() is not None:
        return CiRunner(find_runtime()[0], runs_engines=True)
    if options.tune:
        raise MachineError("--tune needs a GPU, and no NVIDIA GPU was found. Run this job on a GPU runner.")
    if options.max_latency_ms is not None:
        raise MachineError(
            "A latency budget needs a GPU, and no NVIDIA GPU was found. "
            "Run this job on the Jetson or GPU runner, or leave out --max-latency-ms."
        )
    return CiRunner(choose_builder(EngineChoice.RTX) if is_installed("rtx") else None, runs_engines=False)
