"""`quantrt bench`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quantrt.cli.flags import BackendFlag, EngineDirFlag, ThreadsFlag
from quantrt.console import say, say_json, working
from quantrt.options import BackendChoice, Precision


def bench(
    bundle: Annotated[Path, Argument(help="Bundle, or a folder with a prebuilt engine.")],
    image: Annotated[Path | None, Option(help="Input image (default: a synthetic 1080p JPEG).")] = None,
    runs: Annotated[int, Option(min=1, max=1_000_000, help="Number of timed requests.")] = 100,
    warm_up: Annotated[int, Option(min=0, max=1_000_000, help="Number of warm-up requests.")] = 10,
    compare: Annotated[bool, Option(help="On a GPU, also build and time an FP16 engine.")] = True,
    backend: BackendFlag = BackendChoice.AUTO,
    threads: ThreadsFlag = None,
    engine_dir: EngineDirFlag = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure the latency of each stage of a request. On a GPU, compare INT8 with FP16."""
    from quantrt.cli.bench.measure import describe, measure, synthetic_jpeg, verdict
    from quantrt.files import read_bytes
    from quantrt.runtime.image_backend import open_on_gpu
    from quantrt.runtime.model import Model, open_model
    from quantrt.runtime.tensorrt.backend import BundleBackend

    encoded = read_bytes(image, "image", 1 << 28) if image else synthetic_jpeg()
    with open_model(
        bundle, backend=backend, threads=threads, engine_dir=engine_dir, allow_failed=True
    ) as model:
        engine = model.image_backend
        record = engine.record if isinstance(engine, BundleBackend) else None
        precision = record.precision if record else model.bundle.manifest.precision
        with working("Timing"):
            results = [measure(model, precision, encoded, runs=runs, warm_up=warm_up)]
    if compare and record and precision == Precision.INT8:
        with (
            Model(model.bundle, open_on_gpu(model.bundle, engine_dir, Precision.FP16)) as half,
            working("Timing FP16"),
        ):
            results.append(measure(half, Precision.FP16, encoded, runs=runs, warm_up=warm_up))
    if as_json:
        said = verdict(*results) if len(results) == 2 else None
        say_json({"runs": runs, "results": [one.model_dump() for one in results], "verdict": said})
    else:
        say(describe(results))
