"""Read ground-truth boxes from YOLO text labels: one file per image, one line per object."""

import unicodedata
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine_builder.evaluate.labels.classes import match_classes, used_classes
from engine_builder.evaluate.labels.data import GroundTruth, common_folder, find_label_files
from engine_builder.evaluate.labels.outlines import outline_masks
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.files import read_text
from quantrt.spec.labels import yaml_names
from quantrt.tensors import Array
from quantrt.vision.tasks.average_precision import Objects

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "data.yaml", "dataset.yaml", "data.yml")
_MAX_CLASSES = 100_000
_SLACK = 0.05  # Labelling tools let boxes extend slightly past the edge.

Row = tuple[int, Array]  # A class id and normalized coordinates.


class _Line(NamedTuple):
    class_id: int
    points: Array  # A centre and a size, or the corners of a polygon.
    keypoints: Array  # [keypoints, 3], with zeros if the line has none.


def read_yolo(
    given: Path | None,
    pictures: Sequence[Path],
    labels: Sequence[str],
    notes: list[str],
    names_file: Path | None = None,
    keypoints: int = 0,
) -> GroundTruth[Objects] | None:
    """Read the boxes of the given images. Returns None if no image has a label file.

    The class names are read from `names_file`, or else from a file near the labels. A box may be followed by
    the model's number of `keypoints`.
    """
    files = find_label_files(pictures, given, ["labels"], [".txt", ".TXT"])
    if not files:
        return None
    folder = common_folder(list(files.values()))
    known, classes = _classes(folder, names_file, labels, notes)
    if bare := len(pictures) - len(files):
        notes.append(f"Counted {count(bare, 'image')} with no label file as having no objects.")
    rows = {image_path: _read_lines(file, known, keypoints) for image_path, file in files.items()}
    readers = {
        each: partial(_objects, rows.get(each, []), classes, files.get(each, folder)) for each in pictures
    }
    return GroundTruth("YOLO text", folder, readers)


def read_rows(path: Path, class_count: int) -> list[Row]:
    """Parse a label file. Polygons become their bounding boxes."""
    return [(class_id, _box(points)) for class_id, points, _ in _read_lines(path, class_count)]


def _read_lines(path: Path, class_count: int, keypoints: int = 0) -> list[_Line]:
    rows = []
    for number, line in enumerate(read_text(path, "labels").split("\n"), 1):
        if words := unicodedata.normalize("NFKC", line).partition("#")[0].split():
            try:
                rows.append(_row(words, class_count, keypoints))
            except ValueError as error:
                raise InputError(
                    f"Line {number} of '{path}' {error}: '{line.strip()[:80]}'. A line is a class number, "
                    "centre x, centre y, width and height from 0 to 1, as in: 0 0.5 0.5 0.2 0.1"
                    + (f", then x, y and visibility of {count(keypoints, 'keypoint')}" if keypoints else "")
                ) from error
    return rows


def _row(words: Sequence[str], class_count: int, keypoints: int) -> _Line:
    try:
        class_id, *rest = (float(word.replace(",", ".")) for word in words)
    except ValueError:
        raise ValueError("is not space-separated numbers") from None
    values, pose = np.array(rest), np.zeros((keypoints, 3))
    if keypoints and len(values) - 4 in (2 * keypoints, 3 * keypoints):
        values, given = values[:4], values[4:].reshape(keypoints, -1)
        if not np.isfinite(given).all() or np.abs(given[:, :2]).max() > 2:
            raise ValueError("has a keypoint outside 0 to 1")
        # With no visibility, a negative coordinate marks a keypoint that is not labelled.
        pose = np.column_stack([given[:, :2], (given >= 0).all(axis=1) & given[:, 2:].all(axis=1)])
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"has {count(len(words), 'number')}")
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        raise ValueError(f"has class {class_id:g}, but classes go from 0 to {class_count - 1}")
    if not ((values >= -_SLACK) & (values <= 1 + _SLACK)).all() or (len(values) == 4 and min(values[2:]) < 0):
        raise ValueError("has a value outside 0 to 1")
    return _Line(int(class_id), values.reshape(-1, 2), pose)


def _box(points: Array) -> Array:
    if len(points) == 2:
        return np.concatenate([points[0] - points[1] / 2, points[0] + points[1] / 2])
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def _objects(
    rows: Sequence[_Line], classes: Mapping[int, int], origin: Path, shown_hw: tuple[int, int]
) -> Objects:
    rows = [row for row in rows if row[0] in classes]
    boxes = np.array([_box(points) for _, points, _ in rows]).reshape(-1, 4) * np.tile(shown_hw[::-1], 2)
    outlines = [[points * shown_hw[::-1]] if len(points) > 2 else None for _, points, _ in rows]
    return Objects(
        boxes,
        np.array([classes[own] for own, _, _ in rows], int),
        np.zeros(len(rows), bool),
        masks=partial(outline_masks, outlines, shown_hw, origin),
        keypoints=np.array([row.keypoints * (*shown_hw[::-1], 1) for row in rows]) if rows else None,
        corners=np.array([row.points * shown_hw[::-1] for row in rows])
        if all(len(row.points) == 4 for row in rows)
        else None,
    )


def _classes(
    folder: Path, given: Path | None, labels: Sequence[str], notes: list[str]
) -> tuple[int, dict[int, int]]:
    """Return the number of valid class ids, and their mapping to the bundle's classes."""
    # Up to the root of the data set, as in ROOT/labels/val and ROOT/val/labels.
    places = [folder, *folder.parents][: 3 if "labels" in folder.parts[-2:] else 2]
    for file in (given, *(place / name for place in places for name in _NAME_FILES)):
        if file and file.is_file() and (names := _names(file)):
            return max(names) + 1, match_classes(names, labels, file, notes)
    notes.append("No classes.txt or data.yaml names the classes: numbers follow the bundle's labels.")
    order = used_classes(labels) or range(_MAX_CLASSES)
    return len(order), dict(enumerate(order))


def _names(path: Path) -> dict[int, str]:
    text = read_text(path, "class names")
    if path.suffix not in (".yaml", ".yml"):
        return dict(enumerate(line.strip() for line in text.split("\n") if line.strip()))
    try:
        return dict(enumerate(yaml_names(text)))
    except ValueError as error:
        raise InputError(
            f"Cannot read the class names in '{path}' ({error}). Write them as: names: [cat, dog]"
        ) from error
