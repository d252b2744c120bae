"""Where the label file of each image lies."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from engine_builder.evaluate.labels.data import PICTURE_FOLDERS, absolute
from quantrt.errors import InputError


def find_label_files(
    pictures: Sequence[Path], given: Path | None, folders: Sequence[str], endings: Sequence[str]
) -> dict[Path, Path]:
    """Image -> its label file, in the folder `given`, or else in one of the usual `folders`."""
    found: dict[Path, Path] = {}
    owners: dict[Path, Path] = {}
    taken = set(map(absolute, pictures))
    for picture in pictures:
        own = absolute(picture)
        places = _below(absolute(given), own) if given else _around(own, folders)
        files = (
            place / f"{name}{end}" for place in places for name in (own.stem, own.name) for end in endings
        )
        file = next((file for file in files if file not in taken and os.path.isfile(file)), None)  # noqa: PTH113
        if file is None:
            continue
        if owners.setdefault(file, picture) != picture:
            raise InputError(
                f"Both '{owners[file]}' and '{picture}' would take their labels from '{file}'. "
                "Rename one, or give the labels the same subfolders as the images."
            )
        found[picture] = file
    return found


def common_folder(files: Sequence[Path]) -> Path:
    return Path(os.path.commonpath([absolute(file).parent for file in files]))


def _below(folder: Path, picture: Path) -> Iterator[Path]:
    """The labels may repeat any number of the image's innermost folders."""
    parts = picture.parent.parts[1:]
    for start in range(len(parts) + 1):
        yield folder.joinpath(*parts[start:])


def _around(picture: Path, folders: Sequence[str]) -> Iterator[Path]:
    parts = picture.parent.parts
    marks = [index for index, part in enumerate(parts) if part.lower() in PICTURE_FOLDERS]
    for name in folders:
        if marks:
            yield Path(*parts[: marks[-1]], name, *parts[marks[-1] + 1 :])
        yield picture.parent / name
    yield picture.parent
    # Images in a folder of any name, beside the labels' folder. With images/ there, those are its labels.
    above = picture.parent.parent
    if not any((above / name).is_dir() for name in (*PICTURE_FOLDERS, "JPEGImages")):
        yield from (above / name for name in folders)
