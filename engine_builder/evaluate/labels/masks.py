"""Read ground-truth segmentation masks from PNG files."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from engine_builder.evaluate.labels.data import MASK_FOLDERS, GroundTruth, common_folder, find_label_files
from engine_builder.evaluate.labels.orientation import label_orientation, orient_mask
from quantrt.errors import InputError
from quantrt.tensors import Array
from quantrt.vision.tasks.segmentation import IGNORED


def read_masks(
    given: Path | None, pictures: Sequence[Path], labels: Sequence[str], notes: list[str]
) -> GroundTruth[Array] | None:
    """Find the masks of the given images. Returns None if there are none."""
    files = find_label_files(pictures, given, MASK_FOLDERS, [".png", ".PNG", "_mask.png"])
    if not files:
        return None

    # With a class for 1 but no pixel of it anywhere, 255 can only mean that class.
    white_is_one = len(labels) <= 2 and all(
        np.isin(read_mask(file, len(labels)), (0, IGNORED)).all() for file in files.values()
    )
    if white_is_one:
        notes.append(f"The masks hold only 0 and {IGNORED}, so {IGNORED} is read as class 1.")

    def mask(image_path: Path, shown_hw: tuple[int, int]) -> Array:
        values = read_mask(files[image_path], len(labels))
        if white_is_one:
            values = np.minimum(values, 1)
        labelled_hw = (values.shape[0], values.shape[1])
        return orient_mask(
            values, label_orientation(image_path, shown_hw, labelled_hw, files[image_path], notes)
        )

    readers = {image_path: partial(mask, image_path) for image_path in files}
    return GroundTruth("mask PNGs", common_folder(list(files.values())), readers)


def read_mask(path: Path, class_count: int) -> Array:
    """Read a PNG of class ids. A `class_count` of 0 allows any id."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            values = np.asarray(image).astype(np.uint16)
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise InputError(f"Cannot read the mask '{path}' ({error}). Save it again as a PNG.") from error
    if values.ndim == 3:
        if values.shape[2] > 2 and np.ptp(values[..., :3], axis=2).any():
            raise InputError(
                f"The mask '{path}' is in colour, which cannot be mapped to classes. "
                "Save it as a palette or grey PNG whose values are class numbers."
            )
        values = values[..., 0]
    largest = int(values.max(where=values != IGNORED, initial=0))
    if class_count and largest >= class_count:
        raise InputError(
            f"The mask '{path}' holds the value {largest}, but the bundle's classes go from 0 to "
            f"{class_count - 1}. Renumber the masks; {IGNORED} marks pixels to ignore."
        )
    return values
