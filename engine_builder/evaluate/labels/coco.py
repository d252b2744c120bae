"""Read ground-truth boxes from COCO JSON."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from engine_builder.evaluate.labels.classes import match_classes
from engine_builder.evaluate.labels.data import IMAGE_FOLDERS, GroundTruth, absolute, common_folder
from engine_builder.evaluate.labels.orientation import (
    Orientation,
    label_orientation,
    orient_boxes,
    orient_points,
)
from engine_builder.evaluate.labels.outlines import outline_masks
from quantrt.console import count
from quantrt.errors import InputError, describe_invalid
from quantrt.files import read_text
from quantrt.tensors import Array
from quantrt.vision.tasks.average_precision import Objects

_MAX_BYTES = 1 << 30
_POSES = "person_keypoints_"
_OTHER_TASKS = ("captions_", _POSES, "panoptic_", "stuff_", "image_info_", ".")

_Side = Annotated[float, Field(ge=0)]

_Id = Annotated[int | str, Field(union_mode="left_to_right")]


class _Record(BaseModel):
    # Tools write ids as numbers or as text, even within one file.
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)


class _Image(_Record):
    id: _Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(_Record):
    image_id: _Id
    category_id: int
    bbox: tuple[float, float, _Side, _Side]
    iscrowd: bool | None = False
    segmentation: Any = None  # Checked only if the model gives masks.
    keypoints: Any = None  # Checked only if the model gives keypoints, like the next.
    area: Any = None


class _Category(_Record):
    id: int
    name: str


class _File(_Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def find_coco(folders: Sequence[Path], pictures: Sequence[Path], *, poses: bool = False) -> Path | None:
    """Find the one COCO file in `folders` or their annotations/ that lists any of the images.

    With `poses`, COCO's file of keypoints is preferred to its file of boxes.
    """
    names = {part.lower() for part in common_folder(pictures).parts[-2:]} - set(IMAGE_FOLDERS)
    files = [
        file
        for folder in dict.fromkeys(place for folder in folders for place in (folder, folder / "annotations"))
        for file in sorted(folder.glob("*.[jJ][sS][oO][nN]"))
        if file.is_file()
    ]
    preferred = [file for file in files if poses and file.name.startswith(_POSES)]
    files = preferred or [file for file in files if not file.name.startswith(_OTHER_TASKS)]
    # Try files named after the split first, to avoid parsing the other splits.
    for group in ([file for file in files if names & set(file.stem.lower().split("_"))], files):
        found = [file for file in group if _looks_like_coco(file) and _records(_parse(file), pictures, file)]
        if len(found) > 1:
            raise InputError(f"Both '{found[0]}' and '{found[1]}' label these images. Choose with --labels.")
        if found:
            return found[0]
    return None


def read_coco(
    path: Path,
    pictures: Sequence[Path],
    labels: Sequence[str],
    notes: list[str],
    *,
    subsampled: bool = False,
    keypoints: int = 0,
) -> GroundTruth[Objects]:
    """Read the boxes of the given images from a COCO file. Appends to `notes`."""
    file = _parse(path)
    records = _records(file, pictures, path)
    if not records:
        listed = f"It names files like '{file.images[0].file_name}'" if file.images else "It names no files"
        raise InputError(f"'{path}' lists none of the images. {listed}: check --data and --labels.")
    if not subsampled and (absent := len(file.images) - len(records)):
        notes.append(f"The data lacks {count(absent, 'image')} of the {len(file.images)} in '{path}'.")
    classes = match_classes({each.id: each.name for each in file.categories}, labels, path, notes)
    annotations = defaultdict(list)
    for annotation in file.annotations:
        if annotation.category_id in classes:
            annotations[annotation.image_id].append(annotation)

    def objects(image_path: Path, shown_hw: tuple[int, int]) -> Objects:
        image = records[image_path]
        own = annotations[image.id]
        corner, size = np.hsplit(np.array([each.bbox for each in own]).reshape(-1, 4), 2)
        labelled_hw = (image.height, image.width) if image.height and image.width else shown_hw
        turn = label_orientation(image_path, shown_hw, labelled_hw, path, notes)
        return Objects(
            orient_boxes(np.hstack([corner, corner + size]), turn, shown_hw),
            np.array([classes[each.category_id] for each in own], int),
            np.array([bool(each.iscrowd) for each in own], bool),
            masks=partial(outline_masks, [each.segmentation for each in own], labelled_hw, path, turn),
            **(_poses(own, keypoints, path, turn, shown_hw) if keypoints else {}),
            corners=_corners(own, turn, shown_hw),
        )

    return GroundTruth(
        "COCO JSON", path, {image_path: partial(objects, image_path) for image_path in records}
    )


def _poses(
    own: Sequence[_Annotation], keypoints: int, path: Path, turn: Orientation, shown_hw: tuple[int, int]
) -> dict[str, Any]:
    """Return the `keypoints` and `areas` of `Objects`."""
    try:
        poses = np.array([each.keypoints or [0] * 3 * keypoints for each in own], float).reshape(
            len(own), keypoints, 3
        )
        areas = np.array([each.area or 0 for each in own], float).reshape(len(own))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"In '{path}', an annotation does not have x, y and visibility for the model's "
            f"{count(keypoints, 'keypoint')} and a number as its area. Give labels that fit the model."
        ) from error
    poses[..., :2] = orient_points(poses[..., :2], turn, shown_hw)
    return {"keypoints": poses, "areas": areas}


def _corners(own: Sequence[_Annotation], turn: Orientation, shown_hw: tuple[int, int]) -> Array | None:
    """Return the corners if every segmentation is one polygon of four points, as a rotated box is written."""
    try:
        polygons = np.array([each.segmentation for each in own], float).reshape(len(own), 4, 2)
    except (TypeError, ValueError):
        return None
    return orient_points(polygons, turn, shown_hw)


def _looks_like_coco(path: Path) -> bool:
    try:
        text = read_text(path, "labels", _MAX_BYTES)
    except InputError:
        return False
    return '"images"' in text and '"file_name"' in text and '"annotations"' in text


def _parse(path: Path) -> _File:
    try:
        file = _File.model_validate(json.loads(read_text(path, "labels", _MAX_BYTES)))
    except ValidationError as error:
        raise InputError(
            f"'{path}' is not COCO JSON: {describe_invalid(error)}. "
            "It needs images, categories, and annotations with a bbox of x, y, width and height."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is not valid JSON ({error}). Export the labels again.") from error
    for fault in _faults(file):
        raise InputError(f"In '{path}', {fault}. Export the labels again.")
    return file


def _faults(file: _File) -> Iterator[str]:
    images, categories = {each.id for each in file.images}, {each.id for each in file.categories}
    if len(images) < len(file.images) or len(categories) < len(file.categories):
        yield f"two {'images' if len(images) < len(file.images) else 'categories'} have the same id"
    for index, each in enumerate(file.annotations):
        if each.category_id not in categories:
            yield f"annotations[{index}] has category_id {each.category_id}, which is not in categories"
    # Annotations of unlisted images are common, but at least one must match.
    if file.annotations and not any(each.image_id in images for each in file.annotations):
        yield "no annotation has the image_id of any of the images"


def _records(file: _File, image_paths: Sequence[Path], path: Path) -> dict[Path, _Image]:
    """Match each image file to the COCO record that shares the longest path suffix with it."""
    by_ending = defaultdict(list)
    for image in file.images:
        for ending in _endings(image.file_name):
            by_ending[ending].append(image)
    claims = defaultdict(list)
    for image_path in image_paths:
        ending = next((end for end in _endings(str(absolute(image_path))) if end in by_ending), ())
        for image in by_ending.get(ending, []):
            claims[image.id].append((len(ending), image_path))
    records: dict[Path, _Image] = {}
    for image in (image for image in file.images if image.id in claims):
        (length, image_path), *others = sorted(claims[image.id], reverse=True)
        if image_path in records or (others and others[0][0] == length):
            raise InputError(
                f"'{image_path.name}' matches more than one image in the data or in '{path}'. "
                "Rename them, or put their folders in file_name."
            )
        records[image_path] = image
    return records


def _endings(name: str) -> list[tuple[str, ...]]:
    # macOS stores accents decomposed, and editors insert non-breaking spaces.
    parts = tuple(unicodedata.normalize("NFKC", name).replace("\\", "/").split("/"))
    return [parts[start:] for start in range(len(parts))]
