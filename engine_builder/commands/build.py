"""`quantrt build`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import JsonFlag, MarkdownFlag, MinSqnrFlag, SpecCheckFlag, ThresholdFlag
from quantrt.console import say, say_json
from quantrt.errors import VerdictError
from quantrt.options import Effort, EngineChoice, Method, Precision, Switch


def build(
    model: Annotated[Path, Argument(help="An ONNX file, float or quantized in any dialect.")],
    out: Annotated[Path, Option(help="The bundle folder to write.")],
    calib: Annotated[
        Path | None, Option(help="Calibration data: a folder of images, a list file, a video, .npz or .npy.")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="TensorRT or ONNX Runtime calibration cache to import ranges from.")
    ] = None,
    full_cache: Annotated[
        bool, Option("--full-cache", help="Calibrate every activation, for DLA and implicit quantization.")
    ] = False,
    target: Annotated[
        list[str] | None,
        Option(
            help="Also write files for building with a board's trtexec, e.g. jetpack4.4, and predict for it."
        ),
    ] = None,
    preset: Annotated[
        str | None, Option(help="Model family, e.g. yolov8 (default: found on --calib).")
    ] = None,
    config: Annotated[Path | None, Option(help="TOML spec file: pre-processing, decoder and labels.")] = None,
    precision: Annotated[Precision, Option(help="Engine precision.")] = Precision.INT8,
    engine: Annotated[EngineChoice, Option(help="Which TensorRT builds the engine.")] = EngineChoice.AUTO,
    method: Annotated[Method, Option(help="Calibration method.")] = Method.AUTO,
    effort: Annotated[Effort, Option(help="Trade build time for accuracy.")] = Effort.DEFAULT,
    recovery: Annotated[
        Switch, Option(help="Accuracy recovery: channel equalization, bias correction, float fallback.")
    ] = Switch.ON,
    keep_float: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Layers to keep in float; * and ? are wildcards.")
    ] = None,
    gate: Annotated[
        Switch, Option(help="Accuracy gate: compare with the source model on held-out samples.")
    ] = Switch.ON,
    threshold: ThresholdFlag = None,
    min_sqnr: MinSqnrFlag = None,
    max_samples: Annotated[int, Option(min=1, help="Subsample the data evenly to this many.")] = 1024,
    keep_placement: Annotated[
        bool, Option("--keep-placement", help="Keep the source's Q/DQ pairs where they are, and add none.")
    ] = False,
    probe: Annotated[bool, Option(help="Store two samples in the bundle, for verifying engines.")] = True,
    as_json: JsonFlag = False,
    markdown: MarkdownFlag = None,
    spec_check: SpecCheckFlag = Switch.ON,
) -> None:
    """Normalize and calibrate a model, and write its bundle and engine."""
    from engine_builder.evaluate.report.markdown import build_markdown, write_markdown
    from engine_builder.pipeline.build import BuildOptions, build_bundle
    from engine_builder.pipeline.summary import summarize

    result = build_bundle(
        BuildOptions(
            model=model,
            out=out,
            calib=calib,
            cache=cache,
            full_cache=full_cache,
            targets=target or (),
            preset=preset,
            config=config,
            precision=precision,
            engine=engine,
            method=method,
            effort=effort,
            recovery=recovery is Switch.ON,
            keep_float=keep_float or (),
            gate=gate is Switch.ON,
            thresholds=threshold or (),
            min_sqnr_db=min_sqnr,
            max_samples=max_samples,
            keep_placement=keep_placement,
            probe=probe,
            spec_check=spec_check is Switch.ON,
        )
    )
    if as_json:
        record = result.engine and result.engine.model_dump(mode="json")
        say_json(
            {
                "bundle": str(result.bundle.path),
                **result.bundle.manifest.model_dump(mode="json"),
                "engine": record,
            }
        )
    else:
        say(summarize(result))
    if markdown:
        write_markdown(markdown, build_markdown(result.bundle))
    accuracy = result.bundle.manifest.accuracy
    if accuracy.verdict == "fail":
        raise VerdictError(f"The accuracy gate failed. {accuracy.reason}")
