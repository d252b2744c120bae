"""The samples of `--data`, without the masks and drawings that lie among them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from engine_builder.data.images import PictureFile, describe_left_out, folders_of, without_masks
from engine_builder.data.samples import Samples, list_files, open_samples
from quantrt.console import count, track, warn
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import TensorSpec
from quantrt.vision.images import ImageError

PICTURE_FOLDERS = ("images", "jpegimages", "imgs", "img")
MASK_FOLDERS = ("masks", "mask", "SegmentationClass", "annotations", "labels", "gt")


def open_data(
    path: Path,
    inputs: Sequence[TensorSpec],
    pipeline: Pipeline | None,
    labels: Path | None,
    limit: int | None,
    notes: list[str],
) -> Samples:
    files = list_files(path)
    if path.is_dir():
        files = _only_pictures(files, path, labels, notes)
    if limit and len(files) > limit:
        files = [files[(2 * index + 1) * len(files) // (2 * limit)] for index in range(limit)]
    # File by file, so that equal images all stay: each has labels of its own.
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


def picture_paths(samples: Samples) -> list[Path]:
    """Only image files can have labels: frames and arrays have no name to find them by."""
    return [file.path for file, _ in samples.items if isinstance(file, PictureFile)]


def absolute(path: Path) -> Path:
    """With links kept: labels lie beside the link to an image, not beside its target."""
    return Path(os.path.normpath(path.absolute()))


def _only_pictures(files: list[Path], root: Path, labels: Path | None, notes: list[str]) -> list[Path]:
    def among_labels(file: Path) -> bool:
        return labels is not None and absolute(labels) in absolute(file).parents

    kept = without_masks([file for file in files if not among_labels(file)] or files, root)
    kept = [file for file in kept if folders_of(file, root).intersection(PICTURE_FOLDERS)] or kept
    if left_out := set(files) - set(kept):
        notes.append(describe_left_out(left_out))
    return kept
