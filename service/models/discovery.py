"""Finding the bundles under the paths that `quantrt serve` is given."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantrt.bundle import MANIFEST, MODEL, is_bundle
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.runtime.foreign import engine_files

_VERSION_NUMBER = re.compile(r"v?\d+(\.\d+)*")
_HOW_TO_BUILD = "Make one with: quantrt build MODEL.onnx --out BUNDLE"


@dataclass(frozen=True)
class BundleLocation:
    name: str
    version: str | None
    path: Path

    @property
    def number(self) -> str:
        """The version in a URL. Triton's clients expect one, so a model that has none is version 1."""
        return self.version or "1"


def find_bundles(paths: Sequence[Path]) -> dict[str, list[BundleLocation]]:
    """Return each model's versions, oldest first. A path with no bundle is an error."""
    for path in paths:
        if not path.is_dir() and not engine_files(path):
            why = "it is a file" if path.exists() else "it does not exist"
            raise InputError(f"'{path}' is not a bundle or a folder of bundles: {why}. {_HOW_TO_BUILD}")
        if not list(_find_under(path, warn)):
            raise InputError(f"There is no bundle in '{path}', as NAME/ or NAME/VERSION/. {_HOW_TO_BUILD}")
    models = scan(paths)
    for locations in models.values():
        check_distinct(locations)
    return models


def scan(paths: Sequence[Path]) -> dict[str, list[BundleLocation]]:
    """Like `find_bundles`, for reloads: a faulty model or a missing path is not an error."""
    models: dict[str, list[BundleLocation]] = {}
    for path in paths:
        for location in _find_under(path, lambda _: None):
            known = models.setdefault(location.name, [])
            if all(
                each.path.resolve() != location.path.resolve() or each.version != location.version
                for each in known
            ):
                known.append(location)
    return {name: sorted(found, key=version_order) for name, found in models.items()}


def check_distinct(locations: Sequence[BundleLocation]) -> None:
    """Raise InputError unless these are versions of one model, with printable names."""
    first = locations[0]
    for location in locations:
        _check_name(location)
        siblings = (
            location.version
            and first.version
            and location.path.parent.resolve() == first.path.parent.resolve()
        )
        if location is not first and not siblings:
            raise InputError(
                f"'{first.path}' and '{location.path}' would both be served as '{location.name}'. "
                "Rename one of the folders, or leave one out."
            )


def version_order(location: BundleLocation) -> tuple[list[int | str], str]:
    return _natural_order(Path(location.version or ""))


def _find_under(path: Path, skipped: Callable[[str], None]) -> Iterator[BundleLocation]:
    whole = Path(os.path.normpath(path.absolute()))
    if path.is_file():
        yield from (BundleLocation(file.stem, None, file) for file in engine_files(path))
        return
    if _holds_bundle(path):
        numbered = _VERSION_NUMBER.fullmatch(whole.name) and whole.parent.name
        yield (
            BundleLocation(whole.parent.name, whole.name, path)
            if numbered
            else BundleLocation(whole.name, None, path)
        )
        return
    folders = _subfolders(path, skipped)
    bundles = [each for each in folders if _holds_bundle(each)]
    if bundles and all(_VERSION_NUMBER.fullmatch(each.name) for each in folders):
        yield from (BundleLocation(whole.name, each.name, each) for each in bundles)
        return
    for folder in folders:
        if folder in bundles:
            yield BundleLocation(folder.name, None, folder)
        elif versions := [version for version in _subfolders(folder, skipped) if _holds_bundle(version)]:
            yield from (BundleLocation(folder.name, version.name, version) for version in versions)
        else:
            skipped(f"Skipping '{folder}': it holds no bundle.")


def _holds_bundle(folder: Path) -> bool:
    """A damaged bundle counts, so that it is reported and an older version is not served in its place."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    if engine_files(folder):  # A stray engine beside bundles does not make their folder one model.
        return not any(is_bundle(each) for each in folder.iterdir() if os.access(each, os.R_OK | os.X_OK))
    return is_bundle(folder) or ((folder / MANIFEST).is_file() and (folder / MODEL).is_file())


def _subfolders(folder: Path, skipped: Callable[[str], None]) -> list[Path]:
    """List subfolders in natural order. Hidden ones, such as unfinished builds, are skipped."""
    if not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        skipped(f"Cannot read '{folder}': permission denied.")
        return []
    visible = (entry for entry in folder.iterdir() if entry.is_dir() and not entry.name.startswith("."))
    return sorted(visible, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[int | str], str]:
    pieces = re.split(r"(\d+)", path.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _check_name(location: BundleLocation) -> None:
    if not location.name or not (location.name + (location.version or "")).isprintable():
        raise InputError(
            f"'{location.path}' cannot be served, because its name is not printable text. Rename the folder."
        )
