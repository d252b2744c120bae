"""The job's check of the labelled score. It is never cached: it may run on this machine's engine."""

from pathlib import Path

from engine_builder.ci.options import JobOptions
from engine_builder.ci.result import Check, judged, skipped
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from quantrt.bundle import Bundle
from quantrt.options import BackendChoice


def judge_score(bundle: Bundle, engine_dir: Path | None, options: JobOptions) -> Check:
    """Run `quantrt eval`: on TensorRT if there is an `engine_dir`, otherwise on the CPU."""
    data = options.data or options.build.calib
    assert data is not None
    result = evaluate(
        EvalOptions(
            bundle=bundle.path,
            data=data,
            labels=options.labels,
            # A cached bundle may have been built from a copy of the file that lay elsewhere.
            source=None if options.source.is_dir() else options.source,
            thresholds=options.build.thresholds,
            min_sqnr_db=options.build.min_sqnr_db,
            min_score=options.min_score,
            max_drop=options.max_drop,
            needs_labels=True,
            spec_check=options.build.spec_check,
            backend=BackendChoice.TENSORRT if engine_dir else BackendChoice.ONNXRUNTIME,
            engine_dir=engine_dir,
        )
    )
    assert result.labels is not None
    lines = [result.accuracy.reason, f"{result.labels.caption()}, on {result.backend}:"]
    for name, source, own, difference in (score.cells() for score in result.labels.scores):
        lines.append(f"{name}: source {source}, bundle {own}, difference {difference}")
    lines += result.notes
    if options.data is None:
        lines.append("These are the calibration images. Give --data for images that the build has not seen.")
    if result.accuracy.verdict != "unverified":
        return judged("score", result.accuracy.verdict == "pass", "\n".join(lines))
    detail = "Unverified. " + "\n".join(lines)
    return skipped("score", detail) if options.allow_unverified else judged("score", False, detail)
