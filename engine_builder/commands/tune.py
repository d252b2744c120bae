"""`quantrt tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import AllowFailedFlag, EngineDirFlag, JsonFlag, MinSqnrFlag, ThresholdFlag
from quantrt.console import say, say_json


def tune(
    bundle: Annotated[Path, Argument(help="Bundle folder written by 'quantrt build'.")],
    data: Annotated[
        Path | None, Option(help="Images, a video or arrays to check results on (default: the probe).")
    ] = None,
    max_samples: Annotated[int, Option(min=1, help="Maximum number of samples from --data.")] = 128,
    threshold: ThresholdFlag = None,
    min_sqnr: MinSqnrFlag = None,
    batch: Annotated[
        int | None, Option(min=1, max=4096, help="Batch size to time (default: the largest that is served).")
    ] = None,
    runs: Annotated[int, Option(min=1, max=10_000, help="Timed runs of each candidate.")] = 100,
    timeout: Annotated[
        int, Option(min=1, max=100_000, metavar="MINUTES", help="Time limit for each build.")
    ] = 120,
    engine_dir: EngineDirFlag = None,
    allow_failed: AllowFailedFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Build, check and time INT8 and FP16 engines on this GPU, and serve the fastest right one."""
    from engine_builder.tuning import run
    from engine_builder.tuning.result import summarize

    tuning, error = run.tune(
        run.TuneOptions(
            bundle=bundle,
            data=data,
            max_samples=max_samples,
            thresholds=threshold or (),
            min_sqnr_db=min_sqnr,
            batch=batch,
            runs=runs,
            engine_dir=engine_dir,
            timeout_s=60 * timeout,
            allow_failed=allow_failed,
        )
    )
    if as_json:
        say_json(tuning.model_dump(mode="json"))
    else:
        say(summarize(tuning))
    if error is not None:
        raise error
