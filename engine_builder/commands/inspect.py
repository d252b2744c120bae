"""`quantrt inspect`."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from engine_builder.checks.targets import Target, parse_target
from quantrt.cli.flags import JsonFlag
from quantrt.console import say, say_json
from quantrt.errors import InputError, VerdictError


def inspect(
    model: Annotated[Path | None, Argument(metavar="MODEL", help="An ONNX file or a bundle.")] = None,
    target: Annotated[
        str, Option(help=f"Target TensorRT release: {', '.join(Target)}.")
    ] = Target.PORTABLE.value,
    calib: Annotated[
        Path | None, Option(help="Sample inputs: a folder of images, a video, .npz or .npy.")
    ] = None,
    preset: Annotated[str | None, Option(help="Preset that defines the image preprocessing.")] = None,
    config: Annotated[Path | None, Option(help="TOML spec that defines the image preprocessing.")] = None,
    explain: Annotated[
        Path | None, Option(metavar="LOG", help="Explain the errors in a TensorRT log, with fixes.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check whether TensorRT can build a model, and predict its cost in INT8 beside FP16's."""
    release = parse_target(target)
    if model is None and (explain is None or calib or preset or config):
        raise InputError("Name an ONNX file or a bundle to inspect, or pass only --explain LOG.")

    from engine_builder.checks.findings import Verdict
    from engine_builder.inspection.explain import explain_log
    from engine_builder.inspection.render import render_explanation, render_report
    from engine_builder.inspection.report import inspect_model
    from quantrt.spec.file import read_spec

    source = shlex.quote(str(model)) if model and model.is_file() else "MODEL"
    explanation = explain_log(explain, f"quantrt build {source} --out BUNDLE") if explain else None
    draft = read_spec(config, preset) if config or preset else None
    with redirect_stdout(sys.stderr):  # graphsurgeon prints its warnings, which would spoil the JSON.
        report = inspect_model(model, release, data=calib, draft=draft) if model else None
    if as_json:
        fields = report.model_dump(mode="json") if report else {}
        say_json({**fields, "explanation": explanation.model_dump(mode="json") if explanation else None})
    else:
        parts = [explanation and render_explanation(explanation), report and render_report(report)]
        say("\n\n".join(part for part in parts if part))
    if report and report.verdict != Verdict.OK:
        raise Exit(VerdictError.exit_status)
