"""Find calibration and evaluation data, and read it one sample at a time."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from engine_builder.data.arrays import ArrayFile
from engine_builder.data.images import ImageFile, VideoFile, describe_left_out, without_masks
from quantrt.console import count, track, warn
from quantrt.errors import InputError
from quantrt.files import IMAGE_SUFFIXES, read_text, sha256_of
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors, TensorSpec
from quantrt.vision.preprocess import Framing

MAX_SAMPLES = 1024

# Opened anyway, so that the user gets a warning for each one.
_UNSUPPORTED_IMAGE_SUFFIXES = {".heic", ".heif", ".avif", ".jxl"}
_VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg"}
_ARRAY_SUFFIXES = {".npz", ".npy"}
_LIST_SUFFIXES = {".txt", ".lst", ".list"}

DataFile = ArrayFile | ImageFile | VideoFile
# A sample that has not been read: its file, and its index there.
Item = tuple[DataFile, int]


@dataclass(frozen=True, eq=False)
class Sample:
    """One set of model inputs. `rgb` and `framing` are set if it came from an image."""

    name: str
    feeds: Tensors
    rgb: Array | None = None
    framing: Framing | None = None


@dataclass(frozen=True)
class Samples:
    """A lazy sequence of samples. It can be iterated many times and keeps none in memory."""

    items: Sequence[Item]
    pipeline: Pipeline | None
    digests: dict[Path, str]
    skipped: list[str] = field(default_factory=list)
    # Samples that `split` never takes away.
    pinned: frozenset[Item] = frozenset()

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Tensors]:
        return (sample.feeds for sample in self._read(with_image=False))

    def in_full(self) -> Iterator[Sample]:
        """Yield each sample with its name, image and framing. Plain iteration yields only the inputs."""
        return self._read(with_image=True)

    def _read(self, *, with_image: bool) -> Iterator[Sample]:
        for file, group in itertools.groupby(self.items, key=lambda item: item[0]):
            indexes = [index for _, index in group]
            # An image file is decoded by the pipeline, as `predict` and the server decode it.
            contents = [file.path] * len(indexes) if isinstance(file, ImageFile) else file.read(indexes)
            for index, content in zip(indexes, contents, strict=True):
                name = f"{file.path}[{index}]" if len(file) > 1 else str(file.path)
                if isinstance(content, dict):
                    yield Sample(name, content)
                elif self.pipeline is not None:
                    image = self.pipeline.load(content)
                    feeds, framing = self.pipeline.prepare(image.pixels)
                    yield Sample(
                        name, feeds, image.rgb if with_image else None, framing.for_size(image.size_hw)
                    )

    def spread(self, count: int) -> "Samples":
        """Select at most `count` evenly spaced samples."""
        return replace(self, items=[self.items[index] for index in _spread(len(self), count)])

    def split(self, count: int) -> tuple["Samples", "Samples"]:
        """Split into (the rest, `count` evenly spaced samples)."""
        taken = replace(self, items=[item for item in self.items if item not in self.pinned]).spread(count)
        gone = set(taken.items)
        return replace(self, items=[item for item in self.items if item not in gone]), taken

    @property
    def key(self) -> str:
        """A cache key that changes with the content of any sample and with the pre-processing."""
        settings = self.pipeline.spec.preprocess.model_dump_json() if self.pipeline else ""
        listing = "".join(f"{self.digests[file.path]}:{index};" for file, index in self.items)
        return hashlib.sha256((settings + listing).encode()).hexdigest()


def _spread(total: int, count: int) -> list[int]:
    count = min(count, total)
    return [int(index) for index in (np.arange(count) + 0.5) * total / max(count, 1)]


def open_samples(
    path: Path, inputs: Sequence[TensorSpec], pipeline: Pipeline | None, limit: int = MAX_SAMPLES
) -> Samples:
    """Open a folder, list file, image, video, `.npz` or `.npy`, subsampled evenly to `limit`."""
    found = list_files(path)
    paths = without_masks(found, path) if path.is_dir() else found
    if left_out := set(found) - set(paths):
        warn(describe_left_out(left_out))
    if pipeline is None and any(file.suffix.lower() not in _ARRAY_SUFFIXES for file in paths):
        raise InputError(
            f"'{path}' holds images, but nothing says how the model wants them prepared. "
            "Add --preset NAME or --config FILE.toml, or pass arrays in an .npz file."
        )
    paths = [paths[index] for index in _spread(len(paths), limit)]
    files: dict[str, DataFile] = {}
    skipped: dict[Path, InputError] = {}
    duplicates: list[tuple[Path, Path]] = []
    for file in track(paths, f"Reading {path}") if len(paths) > 1 else paths:
        try:
            opened = _open(file, inputs, pipeline)
            first = files.setdefault(sha256_of(file), opened)  # Copies would leak into the held-out set.
            if first is not opened:
                duplicates.append((file, first.path))
        except InputError as error:
            if file.suffix.lower() in _ARRAY_SUFFIXES or len(paths) == 1:
                raise
            skipped[file] = error
    if not files:
        raise InputError(f"None of the {len(paths)} files of '{path}' can be read. {skipped[paths[0]]}")
    for reason in skipped.values():
        warn(f"Skipped: {reason}")
    if duplicates:
        warn(
            f"Ignored {count(len(duplicates), 'duplicate file')}, which leaves {len(files)}. "
            f"For example, '{duplicates[0][0]}' is identical to '{duplicates[0][1]}'."
        )
    items = [(file, index) for file in files.values() for index in range(len(file))]
    digests = {file.path: digest for digest, file in files.items()}
    return Samples(items, pipeline, digests, [str(file) for file in skipped]).spread(limit)


def _open(path: Path, inputs: Sequence[TensorSpec], pipeline: Pipeline | None) -> DataFile:
    if path.suffix.lower() in _ARRAY_SUFFIXES:
        return ArrayFile(path, inputs, takes_pictures=pipeline is not None)
    return VideoFile(path) if path.suffix.lower() in _VIDEO_SUFFIXES else ImageFile(path)


def list_files(path: Path) -> list[Path]:
    """List the data files in a folder or list file. Any other file is returned as is."""
    if not path.exists():
        if re.match(r"\w{2,}:/", path.as_posix()):  # Not repeated, since it may hold a password.
            raise InputError("The data is a URL. Record it to a video file or a folder of images first.")
        raise InputError(f"The data '{path}' does not exist. Pass a folder of images, a video, .npz or .npy.")
    if path.is_dir():
        found = _walk(path)
    else:
        found = _listed(path) if path.suffix.lower() in _LIST_SUFFIXES else [path]
    if not found:
        raise InputError(
            f"'{path}' is empty: it has no images, videos, .npz or .npy files. "
            "Give 50 or more inputs like those that the model will see."
        )
    return found


def _walk(folder: Path) -> list[Path]:
    found, visited = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if Path(root).resolve() in visited:
            folders.clear()
            continue
        visited.add(Path(root).resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
    visual = IMAGE_SUFFIXES | _UNSUPPORTED_IMAGE_SUFFIXES | _VIDEO_SUFFIXES
    images = [file for file in found if file.suffix.lower() in visual]
    return images or [file for file in found if file.suffix.lower() in _ARRAY_SUFFIXES]


def _listed(path: Path) -> list[Path]:
    """Read a list file: one path per line, absolute or relative to the list or the working folder."""
    files = []
    for line in read_text(path, "list of files").split("\n"):
        entry = line.strip().strip("\"'")
        if entry and not entry.startswith("#") and "\0" not in entry:
            spellings = [Path(os.path.expanduser(text)) for text in (entry, entry.replace("\\", "/"))]  # noqa: PTH111
            places = [folder / spelling for spelling in spellings for folder in (path.parent, Path())]
            files.append(next((place for place in places if os.path.exists(place)), places[0]))  # noqa: PTH110
    return files
