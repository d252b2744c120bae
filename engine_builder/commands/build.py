"""`quantrt build`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import JsonFlag, MarkdownFlag, MinSqnrFlag, ThresholdFlag
from quantrt.console import say, say_json
from quantrt.errors import VerdictError
from quantrt.options import Effort, EngineChoice, Method, Precision, Switch


def build(
    model: Annotated[Path, Argument(help="An ONNX file, float or quantized in any dialect.")],
    out: Annotated[Path, Option(help="The bundle folder to write.")],
    calib: Annotated[
        Path | None, Option(help="Typical inputs: a folder of images, a list file, a video, .npz or .npy.")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="Take the ranges from TensorRT's or ONNX Runtime's calibration cache.")
    ] = None,
    full_cache: Annotated[
        bool, Option("--full-cache", help="Measure every activation, for DLA and implicit quantization.")
    ] = False,
    target: Annotated[
        list[str] | None, Option(help="Add files that a board's own trtexec builds from, as in jetpack4.4.")
    ] = None,
    preset: Annotated[
        str | None, Option(help="The model's family, such as yolov8: see docs/specs.md.")
    ] = None,
    config: Annotated[Path | None, Option(help="A spec in TOML: pre-processing, decoder and labels.")] = None,
    precision: Annotated[Precision, Option(help="The precision of the engine.")] = Precision.INT8,
    engine: Annotated[EngineChoice, Option(help="The TensorRT that builds the engine.")] = EngineChoice.AUTO,
    method: Annotated[Method, Option(help="How ranges are chosen from the data.")] = Method.AUTO,
    effort: Annotated[Effort, Option(help="How hard to search for an accurate result.")] = Effort.DEFAULT,
    recovery: Annotated[
        Switch, Option(help="Equalize, correct biases and return layers to float.")
    ] = Switch.ON,
    keep_float: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Layers to leave in float; * and ? are wildcards.")
    ] = None,
    gate: Annotated[
        Switch, Option(help="Compare the result with the source on held-out samples.")
    ] = Switch.ON,
    threshold: ThresholdFlag = None,
    min_sqnr: MinSqnrFlag = None,
    max_samples: Annotated[int, Option(min=1, help="More samples than this are thinned evenly.")] = 1024,
    keep_placement: Annotated[
        bool, Option("--keep-placement", help="Keep the source's Q/DQ pairs where they are, and add none.")
    ] = False,
    probe: Annotated[bool, Option(help="Store two samples in the bundle, to check engines with.")] = True,
    as_json: JsonFlag = False,
    markdown: MarkdownFlag = None,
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
