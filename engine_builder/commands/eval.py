"""`quantrt eval`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import (
    BackendFlag,
    EngineDirFlag,
    JsonFlag,
    MarkdownFlag,
    MinSqnrFlag,
    SpecCheckFlag,
    ThreadsFlag,
    ThresholdFlag,
)
from quantrt.console import say, say_json
from quantrt.errors import VerdictError
from quantrt.options import BackendChoice, Switch


def evaluate(
    bundle: Annotated[Path, Argument(help="A folder made by quantrt build.")],
    data: Annotated[Path, Option(help="A folder of images, a list file, data.yaml, a video, .npz or .npy.")],
    labels: Annotated[
        Path | None,
        Option(
            help="COCO JSON, or a folder of YOLO text, VOC XML, masks or classes (default: near the data)."
        ),
    ] = None,
    source: Annotated[
        Path | None, Option(help="ONNX model to compare with (default: the bundle's source).")
    ] = None,
    threshold: ThresholdFlag = None,
    min_sqnr: MinSqnrFlag = None,
    max_samples: Annotated[
        int | None, Option(min=1, help="Subsample the data evenly to this many (default: all).")
    ] = None,
    backend: BackendFlag = BackendChoice.AUTO,
    threads: ThreadsFlag = None,
    engine_dir: EngineDirFlag = None,
    as_json: JsonFlag = False,
    markdown: MarkdownFlag = None,
    min_score: Annotated[
        float | None, Option(metavar="PERCENT", help="Fail if the bundle's mAP, mIoU or top-1 is below this.")
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="Fail if that score is more than this below the source's."),
    ] = None,
    against_simulation: Annotated[
        bool, Option("--against-simulation", help="Compare the engine with the bundle's own CPU simulation.")
    ] = False,
    spec_check: SpecCheckFlag = Switch.ON,
) -> None:
    """Compare a bundle with its source, and score both where there are labels."""
    from engine_builder.evaluate.report.markdown import evaluation_markdown, write_markdown
    from engine_builder.pipeline.evaluate import EvalOptions, evaluate, summarize

    result = evaluate(
        EvalOptions(
            bundle=bundle,
            data=data,
            labels=labels,
            source=source,
            thresholds=threshold or (),
            min_sqnr_db=min_sqnr,
            max_samples=max_samples,
            backend=backend,
            threads=threads,
            engine_dir=engine_dir,
            min_score=min_score,
            spec_check=spec_check is Switch.ON,
            max_drop=max_drop,
            against_simulation=against_simulation,
        )
    )
    if as_json:
        say_json(result.model_dump())
    else:
        say(summarize(result))
    if markdown:
        write_markdown(markdown, evaluation_markdown(result))
    if result.accuracy.verdict == "fail":
        raise VerdictError(f"The accuracy check failed. {result.accuracy.reason}")
