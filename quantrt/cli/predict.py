"""`quantrt predict`."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import quantrt
from quantrt.cli.flags import AllowFailedFlag, BackendFlag, EngineDirFlag, JsonFlag, ThreadsFlag
from quantrt.console import note, say, say_json, warn
from quantrt.errors import InputError
from quantrt.files import IMAGE_SUFFIXES, write_whole
from quantrt.options import BackendChoice

if TYPE_CHECKING:
    from quantrt.runtime.model import Model

_FROM_SPEC = "(default: from the spec)."


def predict(
    bundle: Annotated[Path, typer.Argument(help="Bundle folder written by 'quantrt build'.")],
    images: Annotated[list[Path], typer.Argument(help="Images, or folders of them.")],
    out: Annotated[Path | None, typer.Option(help="Save annotated images here, as NAME.result.jpg.")] = None,
    as_json: JsonFlag = False,
    score_threshold: Annotated[float | None, typer.Option(help=f"Minimum score {_FROM_SPEC}")] = None,
    iou_threshold: Annotated[float | None, typer.Option(help=f"NMS IoU threshold {_FROM_SPEC}")] = None,
    max_detections: Annotated[int | None, typer.Option(help=f"Maximum number of boxes {_FROM_SPEC}")] = None,
    classes: Annotated[list[str] | None, typer.Option(help="Labels or ids to keep. Comma-separated.")] = None,
    backend: BackendFlag = BackendChoice.AUTO,
    threads: ThreadsFlag = None,
    engine_dir: EngineDirFlag = None,
    allow_failed: AllowFailedFlag = False,
) -> None:
    """Run a bundle on images without a server: detection, segmentation or classification."""
    if out is not None and bundle.is_dir() and out.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"'{out}' is inside the bundle, which is never changed. Choose another --out.")
    paths = [path for image in images for path in _images_in(image)]
    settings = {
        "score_threshold": score_threshold,
        "iou_threshold": iou_threshold,
        "max_detections": max_detections,
        "classes": classes,
    }
    with quantrt.load(
        bundle, backend=backend, threads=threads, engine_dir=engine_dir, allow_failed=allow_failed
    ) as model:
        note(f"{model.name}: {model.backend.description}")
        report = _predict_all(model, paths, settings, out, quiet=as_json)
    if not report["results"]:
        raise InputError("No image could be read. Give JPEG, PNG, WebP, BMP, TIFF, GIF or PPM files.")
    if as_json:
        say_json(report)


def _images_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."]
    if not found:
        warn(f"The folder '{path}' holds no images.")
    return sorted(found)


def _predict_all(
    model: "Model", paths: Sequence[Path], settings: dict[str, Any], out: Path | None, *, quiet: bool
) -> dict[str, list[dict[str, Any]]]:
    from quantrt.vision.draw import to_jpeg
    from quantrt.vision.images import ImageError
    from quantrt.vision.tasks import describe_reply

    results, skipped = [], []
    targets = _drawing_paths(paths, out) if out else itertools.repeat(None)
    for path, target in zip(paths, targets, strict=False):
        try:
            prediction = model.predict(path, **settings)
        except ImageError as error:
            warn(f"Skipped an image. {error}")
            skipped.append({"file": str(path), "error": str(error)})
            continue
        if target:
            write_whole(target, to_jpeg(prediction.draw()))
        reply = prediction.to_dict()
        results.append({"file": str(path), **reply, "drawing": str(target) if target else None})
        if not quiet:
            say(f"{path}: {describe_reply(reply)}" + (f"\n  saved {target}" if target else ""))
    return {"results": results, "skipped": skipped}


def _drawing_paths(paths: Sequence[Path], out: Path) -> Iterator[Path]:
    """Yield a unique output path for each image, never that of an input."""
    taken = {_identity(path) for path in paths}
    for path in paths:
        # File names end at 255 bytes.
        stem = os.fsencode(path.stem)[:200].decode(errors="ignore")
        names = (f"{stem}{f'-{copy}' if copy > 1 else ''}.result.jpg" for copy in itertools.count(1))
        target = next(out / name for name in names if _identity(out / name) not in taken)
        taken.add(_identity(target))
        yield target


def _identity(path: Path) -> str:
    # Memory cards and macOS take A.jpg and a.jpg for one file.
    return os.path.realpath(path).casefold()
