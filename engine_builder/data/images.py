"""Read samples from images and videos, and filter out the masks stored among them."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
from PIL import Image

from quantrt.console import count
from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.images import read_image

# Not "mask": that is also a usual name for a class of images.
_NON_IMAGE_FOLDERS = {"masks", "segmentationclass", "segmentationobject", "annotations", "labels", "gt"}
_NON_IMAGE_FOLDERS |= {"results", "predictions"}
_MASK_MODES = ("P", "L", "1", "I", "I;16")


class ImageFile:
    """An image file, as a single sample."""

    def __init__(self, path: Path) -> None:
        self.path = path
        read_image(path)  # Fail early: the samples must be known before the held-out split.

    def __len__(self) -> int:
        return 1

    def read(self, indexes: Sequence[int]) -> Iterator[Array]:
        yield read_image(self.path)


class VideoFile:
    """A video file, with one sample per frame."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Counted by decoding: the count in a header is often wrong.
        self._frames = sum(1 for _ in self._grab())
        if not self._frames:
            raise InputError(
                f"Cannot read a frame of the video '{path}'. Convert it to H.264 MP4, or to images."
            )

    def __len__(self) -> int:
        return self._frames

    def read(self, indexes: Sequence[int]) -> Iterator[Array]:
        wanted = set(indexes)
        for index, capture in zip(range(max(wanted) + 1), self._grab(), strict=False):
            if index in wanted:
                yield cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)

    def _grab(self) -> Iterator[cv2.VideoCapture]:
        os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        # An absolute path cannot be taken for a URL or a device.
        capture = cv2.VideoCapture(str(self.path.absolute()))
        try:
            while capture.grab():
                yield capture
        finally:
            capture.release()


def folders_of(file: Path, root: Path) -> set[str]:
    """Return the lower-case names of the folders between `root` and `file`."""
    return {part.lower() for part in file.relative_to(root).parts[:-1]}


def without_masks(files: list[Path], root: Path) -> list[Path]:
    """Filter out segmentation masks and drawn results, by folder name, file name and PNG mode."""
    kept = [file for file in files if not file.name.endswith(".result.jpg")] or files
    kept = [file for file in kept if not folders_of(file, root) & _NON_IMAGE_FOLDERS] or kept
    flat = {file for file in kept if _is_single_channel_png(file)}
    names, colour_names = {file.stem for file in kept}, {file.stem for file in kept if file not in flat}
    masks = {
        file
        for file in flat
        if file.stem in colour_names or (file.stem.endswith("_mask") and file.stem[:-5] in names)
    }
    return [file for file in kept if file not in masks]


def describe_left_out(left_out: set[Path]) -> str:
    """Format a warning about the files that were filtered out."""
    places = sorted({str(file.parent) for file in left_out})
    return (
        f"Ignored {count(len(left_out), 'file')} as masks or drawn results, "
        f"in: {', '.join(places[:5])}{', ...' if len(places) > 5 else ''}."
    )


def _is_single_channel_png(path: Path) -> bool:
    if path.suffix.lower() != ".png":
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.mode in _MASK_MODES
    except Exception:  # The error is reported later, when the file is read as an image.
        return False
