"""`quantrt ci`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from engine_builder.checks.targets import Target, parse_target
from quantrt.console import note, say, say_json
from quantrt.options import Choice, Effort, EngineChoice, Method, Precision, Switch


class LatencyStage(Choice):
    GPU = "gpu"
    INFERENCE = "inference"
    TOTAL = "total"


def _flag(name: str, text: str, **checks: Any) -> Any:
    """Define a flag with an environment variable, so that CI templates keep user text out of commands."""
    return Option(f"--{name}", help=text, envvar=f"QUANTRT_CI_{name.upper().replace('-', '_')}", **checks)


def ci(
    model: Annotated[Path, Argument(help="An ONNX file, or a finished bundle.", envvar="QUANTRT_CI_MODEL")],
    out: Annotated[Path, _flag("out", "The folder for the bundle and the reports.")] = Path("quantrt-ci"),
    calib: Annotated[Path | None, _flag("calib", "Calibration data, as in quantrt build.")] = None,
    preset: Annotated[str | None, _flag("preset", "Model family, e.g. yolov8.")] = None,
    config: Annotated[Path | None, _flag("config", "TOML spec file.")] = None,
    cache: Annotated[Path | None, _flag("cache", "Calibration cache to import ranges from.")] = None,
    precision: Annotated[Precision, _flag("precision", "Engine precision.")] = Precision.INT8,
    method: Annotated[Method, _flag("method", "Calibration method.")] = Method.AUTO,
    effort: Annotated[Effort, _flag("effort", "Trade build time for accuracy.")] = Effort.DEFAULT,
    keep_float: Annotated[
        list[str] | None,
        _flag("keep-float", "Layers to keep in float; * and ? are wildcards.", metavar="PATTERN"),
    ] = None,
    threshold: Annotated[
        list[str] | None,
        _flag("threshold", "Override a threshold of the accuracy gate.", metavar="NAME=VALUE"),
    ] = None,
    min_sqnr: Annotated[
        float | None, _flag("min-sqnr", "Fail if the output SQNR is below this.", metavar="DB")
    ] = None,
    no_probe: Annotated[bool, _flag("no-probe", "Keep your data out of the bundle.")] = False,
    target: Annotated[
        str, _flag("target", "TensorRT or JetPack release to check the bundle for.")
    ] = Target.PORTABLE.value,
    engine: Annotated[
        EngineChoice, _flag("engine", "auto: TensorRT on a GPU, else TensorRT-RTX if it is installed.")
    ] = EngineChoice.AUTO,
    allow_unverified: Annotated[
        bool, _flag("allow-unverified", "Pass a model whose accuracy could not be measured.")
    ] = False,
    max_latency_ms: Annotated[
        float | None, _flag("max-latency-ms", "Maximum p95 latency. Needs a GPU.")
    ] = None,
    latency_stage: Annotated[
        LatencyStage, _flag("latency-stage", "Stage of quantrt bench that --max-latency-ms applies to.")
    ] = LatencyStage.INFERENCE,
    cache_dir: Annotated[
        Path | None, _flag("cache-dir", "Folder for cached builds (default: the user's cache folder).")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    tune: Annotated[bool, _flag("tune", "Run quantrt tune, and keep its choice. Needs a GPU.")] = False,
    tune_data: Annotated[
        Path | None, _flag("tune-data", "Data to check tuning on (default: --data).")
    ] = None,
    data: Annotated[Path | None, _flag("data", "Labelled images to score on (default: --calib).")] = None,
    labels: Annotated[Path | None, _flag("labels", "Their labels, as in quantrt eval.")] = None,
    min_score: Annotated[
        float | None, _flag("min-score", "Fail if mAP, mIoU or top-1 is below this.", metavar="PERCENT")
    ] = None,
    max_drop: Annotated[
        float | None, _flag("max-drop", "Fail if it is more than this below the source's.", metavar="POINTS")
    ] = None,
    spec_check: Annotated[
        Switch, _flag("spec-check", "Refuse a spec whose results cannot be right.")
    ] = Switch.ON,
) -> None:
    """Build and check a model as a CI job, with a summary, a JUnit file and a cache."""
    release = parse_target(target)

    from engine_builder.ci.options import JobOptions
    from engine_builder.ci.output import as_text
    from engine_builder.ci.run import run_job
    from engine_builder.pipeline.options import BuildOptions
    from quantrt.files import cache_folder

    options = JobOptions(
        build=BuildOptions(
            model=model,
            out=out,
            calib=calib,
            preset=preset,
            config=config,
            cache=cache,
            precision=precision,
            method=method,
            effort=effort,
            keep_float=keep_float or (),
            thresholds=threshold or (),
            min_sqnr_db=min_sqnr,
            probe=not no_probe,
            spec_check=spec_check is Switch.ON,
        ),
        out=out,
        cache_dir=cache_dir or cache_folder() / "ci",
        target=release,
        engine=engine,
        allow_unverified=allow_unverified,
        max_latency_ms=max_latency_ms,
        latency_stage=latency_stage.value,
        tune=tune,
        tune_data=tune_data,
        data=data,
        labels=labels,
        min_score=min_score,
        max_drop=max_drop,
    )
    result = run_job(options)
    if as_json:
        say_json(result.model_dump(mode="json"))
    else:
        say(f"{as_text(result)}\n\nResult: {result.result}. The reports are in {out}.")
    if result.exit_status:
        worst = next(check for check in result.checks if check.status == result.result)
        note(f"error: The check '{worst.name}' did not pass. {worst.detail}")
        raise Exit(result.exit_status)
