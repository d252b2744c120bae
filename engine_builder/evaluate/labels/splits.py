"""Find the validation split of a data set: in a YOLO `data.yaml`, or among the folders of its root."""

import re
from pathlib import Path

from quantrt.console import count
from quantrt.errors import InputError
from quantrt.files import read_text
from quantrt.spec.labels import yaml_fields

YAML_SUFFIXES = (".yaml", ".yml")
_SPLIT = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)[-_]?(?:\d{4})?")


def val_paths(path: Path) -> list[Path]:
    """Return the folders or list files that a `data.yaml` names under `val`."""
    try:
        fields = yaml_fields(read_text(path, "data set file"))
    except ValueError as error:
        raise InputError(f"'{path}' is not valid YAML ({error}). Correct it, or give a folder.") from error
    val, root = fields.get("val") or fields.get("validation"), fields.get("path") or ""
    entries = val if isinstance(val, list) else [val]
    if not all(isinstance(entry, str) and entry for entry in entries) or not isinstance(root, str):
        raise InputError(f"'{path}' names no validation images. Add a line such as: val: images/val")
    return [_locate(path, root, str(entry)) for entry in entries]


def _locate(path: Path, root: str, entry: str) -> Path:
    root, entry = root.replace("\\", "/"), entry.replace("\\", "/")
    # `path` often belongs to the machine that trained the model, and Roboflow writes ../valid/images for
    # valid/images. Ultralytics allows for both.
    places = [
        folder / spelling
        for folder in (path.parent / root, path.parent)
        for spelling in (entry, entry.removeprefix("../"))
    ]
    if found := next((place for place in places if place.exists()), None):
        return found
    raise InputError(
        f"'{path}' has its validation images at '{places[0]}', which does not exist. Correct it."
    )


def only_val(files: list[Path], root: Path, notes: list[str]) -> list[Path]:
    """Keep the validation images if `root` holds several splits. Appends to `notes`."""
    splits = {file: _split_of(file, root) for file in files}
    present = sorted(set(splits.values()) - {""})
    if len(present) < 2:
        if any(root.glob("ImageSets/*/train.txt")):
            notes.append(
                f"'{root}' includes the training images of ImageSets/. To leave them out, give a list file."
            )
        return files
    if "val" not in present:
        raise InputError(f"'{root}' holds the splits {' and '.join(present)}. Give --data the folder of one.")
    kept = [file for file in files if splits[file] == "val"]
    notes.append(
        f"'{root}' holds the splits {', '.join(present)}. Used the {count(len(kept), 'image')} of val only."
    )
    return kept


def _split_of(file: Path, root: Path) -> str:
    """Take the outermost name: val/train/ holds images of trains."""
    matches = (_SPLIT.fullmatch(part.lower()) for part in file.relative_to(root).parts[:-1])
    return next((found[found.lastindex or 0] for found in matches if found), "")
