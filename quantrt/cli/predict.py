"""`quantrt predict`."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import quantrt
from quantrt.cli.flags import AllowFailedFlag, BackendFlag, EngineDirFlag, JsonFlag, ThreadsFlag
from quantrt.console import note, say, say_json, say_json_line, warn
from quantrt.errors import InputError
from quantrt.files import IMAGE_SUFFIXES, write_whole
from quantrt.options import BackendChoice
from quantrt.runtime.video.source import VideoSource, is_video

if TYPE_CHECKING:
    from quantrt.runtime.model import Model
    from quantrt.runtime.video.stream import VideoStream

Source = Path | VideoSource

_FROM_SPEC = "(default: from the spec)."


def predict(
    bundle: Annotated[Path, typer.Argument(help="Bundle folder written by 'quantrt build'.")],
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE", help="Images, folders of them, videos, an rtsp:// URL or /dev/videoN."
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(help="Folder for drawings (NAME.result.jpg or .mp4), or one video's .mp4 or .mkv file."),
    ] = None,
    as_json: JsonFlag = False,
    score_threshold: Annotated[float | None, typer.Option(help=f"Minimum score {_FROM_SPEC}")] = None,
    iou_threshold: Annotated[float | None, typer.Option(help=f"NMS IoU threshold {_FROM_SPEC}")] = None,
    max_detections: Annotated[int | None, typer.Option(help=f"Maximum number of boxes {_FROM_SPEC}")] = None,
    classes: Annotated[list[str] | None, typer.Option(help="Labels or ids to keep. Comma-separated.")] = None,
    backend: BackendFlag = BackendChoice.AUTO,
    threads: ThreadsFlag = None,
    engine_dir: EngineDirFlag = None,
    allow_failed: AllowFailedFlag = False,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print a line of JSON for each image or frame.")
    ] = False,
    track: Annotated[bool, typer.Option("--track", help="Give each object in a video a track_id.")] = False,
    hardware_decode: Annotated[bool, typer.Option(help="Use a Jetson's or a GPU's video decoder.")] = True,
    tile: Annotated[
        int | None, typer.Option(metavar="PIXELS", help=f"Also run on tiles of this size {_FROM_SPEC}")
    ] = None,
    tile_overlap: Annotated[
        float | None, typer.Option(help="Overlap of tiles, from 0 to 0.5 (default: 0.2).")
    ] = None,
    roi: Annotated[str | None, typer.Option(metavar="X1,Y1,X2,Y2", help="Look only at this region.")] = None,
) -> None:
    """Run a bundle on images, videos or a camera, without a server."""
    from quantrt.vision.buffers import tune_process

    if is_video(bundle):  # No later message may quote a URL with a password.
        raise InputError("Give the bundle first: quantrt predict BUNDLE SOURCE")
    if out is not None and bundle.is_dir() and out.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"'{out}' is inside the bundle, which is never changed. Choose another --out.")
    sources: list[Source] = []
    for given in images:
        sources += [VideoSource.of(given)] if is_video(given) else _images_in(Path(given))
    _check_sources(sources, as_json=as_json, jsonl=jsonl, track=track)
    targets = _targets(sources, out)
    settings: dict[str, Any] = {
        "score_threshold": score_threshold,
        "iou_threshold": iou_threshold,
        "max_detections": max_detections,
        "classes": classes,
        "tile": tile,
        "tile_overlap": tile_overlap,
        "roi": roi,
    }
    report = _Report(as_json=as_json, jsonl=jsonl)
    with quantrt.load(
        bundle, backend=backend, threads=threads, engine_dir=engine_dir, allow_failed=allow_failed
    ) as model:
        note(f"{model.name}: {model.backend.description}")
        for source, target in zip(sources, targets, strict=True):
            if isinstance(source, Path):
                _predict_image(model, source, settings, target, report)
            else:
                tune_process()
                stream = model.stream(
                    source.location, track=track, hardware_decode=hardware_decode, **settings
                )
                _predict_video(stream, target, report)
    if not report.replies and all(isinstance(source, Path) for source in sources):
        raise InputError("No image could be read. Give JPEG, PNG, WebP, BMP, TIFF, GIF or PPM files.")
    if as_json:
        say_json({"results": report.results, "skipped": report.skipped})


@dataclass
class _Report:
    """Prints each reply in the chosen form, or keeps it for --json."""

    as_json: bool
    jsonl: bool
    replies: int = 0
    results: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    def add(self, reply: dict[str, Any], describe: Callable[[dict[str, Any]], str] | None) -> None:
        self.replies += 1
        if self.as_json:
            self.results.append(reply)
        elif self.jsonl:
            say_json_line(reply)
        elif describe:
            say(describe(reply))


def _check_sources(sources: Sequence[Source], *, as_json: bool, jsonl: bool, track: bool) -> None:
    videos = [source for source in sources if not isinstance(source, Path)]
    if as_json and jsonl:
        raise InputError("Choose one of --json and --jsonl.")
    if track and not videos:
        raise InputError("--track follows objects through a video. Give a video file, rtsp:// URL or camera.")
    if any(video.live for video in videos):
        if len(sources) > 1:
            raise InputError(
                "A live source never ends, so it must be the only one. Run one command for each."
            )
        if as_json:
            raise InputError("A live source never ends, so --json would print nothing. Use --jsonl.")


def _images_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [file for file in path.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."]
    if not found:
        warn(f"The folder '{path}' holds no images.")
    return sorted(found)


def _predict_image(
    model: "Model", path: Path, settings: dict[str, Any], target: Path | None, report: _Report
) -> None:
    from quantrt.vision.draw import to_jpeg
    from quantrt.vision.images import ImageError
    from quantrt.vision.tasks import describe_reply

    try:
        prediction = model.predict(path, **settings)
    except ImageError as error:
        warn(f"Skipped an image. {error}")
        report.skipped.append({"file": str(path), "error": str(error)})
        return
    if target:
        write_whole(target, to_jpeg(prediction.draw()))
    saved = f"\n  saved {target}" if target else ""
    reply = {"file": str(path), **prediction.to_dict(), "drawing": str(target) if target else None}
    report.add(reply, lambda reply: f"{path}: {describe_reply(reply)}{saved}")


def _predict_video(stream: "VideoStream", target: Path | None, report: _Report) -> None:
    from quantrt.cli.video import describe_frame, video_replies

    # Lines that scroll by on the terminal would tear a progress bar, and show progress themselves.
    describe = None if target and not stream.live else describe_frame
    prints = report.jsonl or (describe is not None and not report.as_json)
    progress = not stream.live and not (prints and sys.stdout.isatty())
    # Ctrl-C is the normal end of a live source.
    with (
        suppress(*[KeyboardInterrupt] * stream.live),
        closing(video_replies(stream, target, progress)) as replies,
    ):
        for reply in replies:
            report.add(reply, describe)


def _targets(sources: Sequence[Source], out: Path | None) -> Sequence[Path | None]:
    """Return where each source is drawn. For a single video, `out` may name the file."""
    if out is None:
        return [None] * len(sources)
    if is_video(out) and not all(isinstance(each, Path) for each in sources):
        if len(sources) > 1 or _identity(out) == _identity(_path_of(sources[0])):
            raise InputError(
                "--out names a video file. It needs a single source, and must not be that source."
            )
        return [out]
    return list(_drawing_paths(sources, out))


def _drawing_paths(sources: Sequence[Source], out: Path) -> Iterator[Path]:
    """Yield a unique output path for each source, never that of an input."""
    taken = {_identity(_path_of(source)) for source in sources}
    for source in sources:
        path, suffix = _path_of(source), ".result.jpg" if isinstance(source, Path) else ".result.mp4"
        # File names end at 255 bytes.
        stem = os.fsencode(path.stem)[:200].decode(errors="ignore")
        names = (f"{stem}{f'-{copy}' if copy > 1 else ''}{suffix}" for copy in itertools.count(1))
        target = next(out / name for name in names if _identity(out / name) not in taken)
        taken.add(_identity(target))
        yield target


def _path_of(source: Source) -> Path:
    if isinstance(source, Path):
        return source
    return Path("stream" if source.kind == "rtsp" else source.name)


def _identity(path: Path) -> str:
    # Memory cards and macOS take A.jpg and a.jpg for one file.
    return os.path.realpath(path).casefold()
