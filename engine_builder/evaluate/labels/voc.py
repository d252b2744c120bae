"""Read ground-truth boxes from Pascal VOC XML: one file per image."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from engine_builder.evaluate.labels.classes import match_classes
from engine_builder.evaluate.labels.data import GroundTruth, common_folder, find_label_files
from engine_builder.evaluate.labels.orientation import label_orientation, orient_boxes
from quantrt.errors import InputError
from quantrt.files import MAX_TEXT_BYTES, read_bytes
from quantrt.vision.tasks.average_precision import Objects

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    box_xyxy: list[float]
    difficult: bool


class _Annotation(NamedTuple):
    size_hw: tuple[int, int] | None
    objects: list[_Object]


def read_voc(
    given: Path | None, images: Sequence[Path], labels: Sequence[str], notes: list[str]
) -> GroundTruth[Objects] | None:
    """Read the boxes of the given images. Returns None if no image has an XML file."""
    files = find_label_files(images, given, ["Annotations", "annotations", "labels"], [".xml", ".XML"])
    if not files:
        return None
    folder = common_folder(list(files.values()))
    annotations = {image: read_annotation(file) for image, file in files.items()}
    names = sorted({each.name for annotation in annotations.values() for each in annotation.objects})
    # These files have no class numbers, so there is no order to fall back on.
    matched = match_classes(dict(enumerate(names)), labels, folder, notes, by_order=False)
    classes = {names[own]: class_id for own, class_id in matched.items()}

    def objects(image: Path, shown_hw: tuple[int, int]) -> Objects:
        own = [each for each in annotations[image].objects if each.name in classes]
        turn = label_orientation(image, shown_hw, annotations[image].size_hw or shown_hw, files[image], notes)
        return Objects(
            orient_boxes(np.array([each.box_xyxy for each in own]).reshape(-1, 4), turn, shown_hw),
            np.array([classes[each.name] for each in own], int),
            np.array([each.difficult for each in own], bool),
        )

    return GroundTruth("VOC XML", folder, {image: partial(objects, image) for image in files})


def read_annotation(path: Path) -> _Annotation:
    """Parse one file. Expat limits the expansion of entities, and loads no external ones."""
    try:
        root = ElementTree.fromstring(read_bytes(path, "labels", MAX_TEXT_BYTES))
        if root.tag.rpartition("}")[2] != "annotation":
            raise ValueError(f"its root is <{root.tag}>, and not <annotation>")
        height, width = (int(_number(root, f"size/{side}", default="0")) for side in ("height", "width"))
        objects = [_object(each) for each in root.findall("{*}object")]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"'{path}' is not Pascal VOC XML: {error}. Export the labels again.") from error
    return _Annotation((height, width) if height and width else None, objects)


def _object(element: ElementTree.Element) -> _Object:
    name, box = _text(element, "name"), [_number(element, f"bndbox/{corner}") for corner in _CORNERS]
    if not name:
        raise ValueError("an <object> has no <name>")
    if box[2] < box[0] or box[3] < box[1]:
        raise ValueError(f"the box {box} of '{name}' ends before it starts")
    return _Object(name, box, _text(element, "difficult").lower() in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return " ".join(element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/")), "").split())


def _number(element: ElementTree.Element, path: str, default: str = "") -> float:
    text = _text(element, path) or default
    try:
        number = float(text)
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise ValueError(f"<{path}> is '{text[:40]}', which is not a number")
    return number
