"""The job's checks of accuracy, the engine, its outputs and its latency."""

from pathlib import Path

from engine_builder.ci.options import JobOptions
from engine_builder.ci.result import Check, judged, skipped
from engine_builder.engine import EngineRecord, describe_engine
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Accuracy, Manifest
from quantrt.console import working
from quantrt.errors import MachineError
from quantrt.options import Precision

_RUNS, _WARM_UP = 100, 10


def judge_gate(accuracy: Accuracy, allow_unverified: bool) -> Check:
    """Turn the accuracy verdict into a check. Unverified fails unless `allow_unverified`."""
    if accuracy.verdict == "unverified":
        advice = "Build it with --calib and either a spec or --min-sqnr"
        return _unverified("gate", f"Unverified. {accuracy.reason}", advice, allow_unverified)
    return judged("gate", accuracy.verdict == "pass", "\n".join([accuracy.reason, *accuracy.advice]))


def judge_engine(record: EngineRecord, manifest: Manifest) -> Check:
    """Fail an INT8 bundle whose engine has no INT8 kernels: TensorRT falls back to float silently."""
    wants_int8 = record.precision == Precision.INT8 and manifest.coverage.int8_layers > 0
    if wants_int8 and record.kernels and not record.int8_kernels:
        problem = "The bundle has INT8 layers, and the engine has none. Build it with --precision fp16."
        return judged("engine", False, f"{problem}\n{describe_engine(record)}")
    return judged("engine", True, describe_engine(record))


def judge_outputs(record: EngineRecord, allow_unverified: bool) -> Check:
    """Report the engine's comparison with ONNX Runtime. A mismatch has already failed the build."""
    if (found := record.comparison) is None:
        problem = "Unverified. ONNX Runtime cannot run this graph, so the engine was not compared with it."
        return _unverified("outputs", problem, "Check the engine yourself", allow_unverified)
    detail = f"On {found.measured_on}, '{found.output}' is {found.sqnr_db:.0f} dB from ONNX Runtime's."
    return judged("outputs", True, detail)


def judge_tuning(bundle: Bundle, engine_dir: Path, options: JobOptions) -> tuple[Check, Path | None]:
    """Tune the bundle, and return the chosen plan too. The check fails if no candidate is right."""
    from engine_builder.tuning.result import summarize
    from engine_builder.tuning.run import TuneOptions, tune

    tuning, error = tune(
        TuneOptions(bundle=bundle.path, data=options.tune_data or options.data, engine_dir=engine_dir)
    )
    if isinstance(error, MachineError):
        raise MachineError(f"{error}\n{summarize(tuning)}")
    plan = next((one.plan for one in tuning.candidates if one.name == tuning.winner), None)
    detail = f"{error or f'Chose {tuning.winner!r}.'}\n{summarize(tuning)}"
    return judged("tune", error is None, detail), Path(plan) if plan else None


def judge_latency(bundle: Bundle, engine_dir: Path, options: JobOptions) -> Check:
    """Measure p95 latency against the budget. Never cached, since it depends on the current machine."""
    from quantrt.cli.bench.measure import measure, synthetic_jpeg
    from quantrt.runtime.image_backend import open_on_gpu
    from quantrt.runtime.model import Model

    budget_ms = options.max_latency_ms
    if budget_ms is None:
        return skipped("latency", "No budget was set: give --max-latency-ms.")
    with Model(bundle, open_on_gpu(bundle, engine_dir)) as model, working("Timing"):
        timed = measure(model, model.precision, synthetic_jpeg(), runs=_RUNS, warm_up=_WARM_UP)
    p95_ms = timed.stages[options.latency_stage].p95_ms
    stages = ", ".join(f"{name} {stage.p95_ms:.2f}" for name, stage in timed.stages.items())
    return judged(
        "latency",
        p95_ms <= budget_ms,
        f"The stage '{options.latency_stage}' takes {p95_ms:g} ms at p95. The budget is {budget_ms:g} ms.\n"
        f"p95 in ms over {_RUNS} requests on {timed.backend}: {stages}.",
    )


def _unverified(name: str, problem: str, advice: str, allowed: bool) -> Check:
    if allowed:
        return skipped(name, f"{problem}\nThat is allowed by --allow-unverified.")
    return judged(name, False, f"{problem}\n{advice}, or pass --allow-unverified.")
