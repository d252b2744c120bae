"""Open the samples of `--data`, and find the label file of each image."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from engine_builder.data.images import ImageFile, describe_left_out, folders_of, without_masks
from engine_builder.data.samples import Samples, list_files, open_samples
from engine_builder.evaluate.labels.splits import YAML_SUFFIXES, only_val, val_paths
from quantrt.console import count, track, warn
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from quantrt.vision.images import ImageError

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "SegmentationClass", "annotations", "labels", "gt")

T = TypeVar("T")


@dataclass(frozen=True)
class GroundTruth(Generic[T]):
    """The labels of a data set, as returned by each format's reader."""

    format: str
    path: Path
    # Image -> a function from its displayed (height, width) to its labels. Other images are not scored.
    pictures: Mapping[Path, Callable[[tuple[int, int]], T]]


def open_data(
    path: Path,
    inputs: Sequence[TensorSpec],
    pipeline: Pipeline | None,
    labels: Path | None,
    limit: int | None,
    notes: list[str],
) -> Samples:
    """Open evaluation samples, ignoring masks and drawn results among them. Appends to `notes`."""
    files = []
    for place in val_paths(path) if path.suffix.lower() in YAML_SUFFIXES else [path]:
        found = list_files(place)
        files += (
            only_val(_only_images(found, place, labels, notes), place, notes) if place.is_dir() else found
        )
    if limit and len(files) > limit:
        files = [files[(2 * index + 1) * len(files) // (2 * limit)] for index in range(limit)]
    # Open files one by one to keep duplicate images: each has its own labels.
    parts, skipped = [], {}
    for file in track(list(dict.fromkeys(files)), f"Reading {path}"):
        try:
            parts.append(open_samples(file, inputs, pipeline, sys.maxsize))
        except ImageError as error:
            skipped[str(file)] = error
    if not parts:
        raise InputError(f"No file of '{path}' can be read. {next(iter(skipped.values()))}")
    for reason in skipped.values():
        warn(f"Skipped: {reason}")
    if skipped:
        notes.append(f"Skipped {count(len(skipped), 'unreadable file')}, such as '{next(iter(skipped))}'.")
    digests = {file: digest for part in parts for file, digest in part.digests.items()}
    samples = Samples([item for part in parts for item in part.items], pipeline, digests, list(skipped))
    return samples.spread(limit) if limit else samples


def image_paths(samples: Samples) -> list[Path]:
    """List the samples that are image files. Video frames and arrays cannot have labels."""
    return [file.path for file, _ in samples.items if isinstance(file, ImageFile)]


def absolute(path: Path) -> Path:
    """Make a path absolute without resolving symlinks: labels are next to the link, not its target."""
    return Path(os.path.normpath(path.absolute()))


def _only_images(files: list[Path], root: Path, labels: Path | None, notes: list[str]) -> list[Path]:
    def among_labels(file: Path) -> bool:
        return labels is not None and absolute(labels) in absolute(file).parents

    kept = without_masks([file for file in files if not among_labels(file)] or files, root)
    kept = [file for file in kept if folders_of(file, root).intersection(IMAGE_FOLDERS)] or kept
    if left_out := set(files) - set(kept):
        notes.append(describe_left_out(left_out))
    return kept


def find_label_files(
    pictures: Sequence[Path], given: Path | None, folders: Sequence[str], endings: Sequence[str]
) -> dict[Path, Path]:
    """Map each image to its label file, in the folder `given` or else in one of `folders`."""
    found: dict[Path, Path] = {}
    owners: dict[Path, Path] = {}
    taken = set(map(absolute, pictures))
    for image_path in pictures:
        own = absolute(image_path)
        places = _below(absolute(given), own) if given else _around(own, folders)
        files = (
            place / f"{name}{end}" for place in places for name in (own.stem, own.name) for end in endings
        )
        file = next((file for file in files if file not in taken and os.path.isfile(file)), None)  # noqa: PTH113
        if file is None:
            continue
        if owners.setdefault(file, image_path) != image_path:
            raise InputError(
                f"Both '{owners[file]}' and '{image_path}' would take their labels from '{file}'. "
                "Rename one, or give the labels the same subfolders as the images."
            )
        found[image_path] = file
    return found


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([absolute(file).parent for file in files]))


def _below(folder: Path, image_path: Path) -> Iterator[Path]:
    """Yield `folder` joined with each suffix of the image's folder path, longest first."""
    parts = image_path.parent.parts[1:]
    for start in range(len(parts) + 1):
        yield folder.joinpath(*parts[start:])


def _around(image_path: Path, folders: Sequence[str]) -> Iterator[Path]:
    """Yield the folders where common data set layouts keep an image's labels."""
    parts = image_path.parent.parts
    marks = [index for index, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS]
    for name in folders:
        if marks:
            yield Path(*parts[: marks[-1]], name, *parts[marks[-1] + 1 :])
        yield image_path.parent / name
    yield image_path.parent
    # Try sibling label folders, unless there is an images/ folder that they belong to.
    above = image_path.parent.parent
    if not any((above / name).is_dir() for name in (*IMAGE_FOLDERS, "JPEGImages")):
        yield from (above / name for name in folders)
