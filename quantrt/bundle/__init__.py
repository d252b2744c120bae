"""Open bundles, and replace them atomically."""

import ctypes
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from quantrt.bundle.manifest import FORMAT_VERSION, Manifest
from quantrt.bundle.staging import staging_folder
from quantrt.errors import InputError, MachineError, describe_invalid
from quantrt.files import read_text, sha256_of

MANIFEST = "manifest.json"
MODEL = "model.onnx"
FLOAT_MODEL = "float.onnx"
CALIBRATION_CACHE = "calibration.cache"
PROBE = "probe.npz"
SERVING_FACTS = "serving.npz"
REPORT = "report.html"
SPEC = "spec.toml"
ENGINES = "engines"
TARGETS = "targets"
ALTERNATIVES = "alternatives"
_CONTENTS = {
    SPEC,
    MANIFEST,
    MODEL,
    FLOAT_MODEL,
    CALIBRATION_CACHE,
    PROBE,
    SERVING_FACTS,
    REPORT,
    ENGINES,
    TARGETS,
    ALTERNATIVES,
}
_LEFT_BY_FILE_BROWSERS = {".DS_Store", "Thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Bundle:
    """A bundle on disk. It can be passed wherever a path is taken.

    Args:
        path: The bundle's folder.
        manifest: The content of its `manifest.json`, such as `accuracy.verdict`.
    """

    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Bundle":
        """Read a bundle's manifest and verify its model's checksum.

        Args:
            path: The bundle's folder.
        """
        path = Path(path)
        manifest = _read_manifest(path)
        if not (path / MODEL).is_file() or sha256_of(path / MODEL) != manifest.model_sha256:
            raise InputError(
                f"'{path / MODEL}' is missing or is not the file that was built. "
                "Copy the whole bundle again, or rebuild it."
            )
        return cls(path, manifest)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    @property
    def name(self) -> str:
        """The bundle's name: its folder's, or NAME in the server's NAME/VERSION/ layout."""
        folder = Path(os.path.normpath(self.path.absolute()))
        return folder.parent.name if folder.name.isdecimal() else folder.name

    @property
    def model_path(self) -> Path:
        return self.path / MODEL

    def with_alternative(self, label: str) -> "Bundle":
        """Return this bundle as if an alternative plan were its own, to find or build that plan's engine.

        Args:
            label: The `label` of one of `manifest.alternatives`.
        """
        plan = next((one for one in self.manifest.alternatives if one.label == label), None)
        if plan is None:
            raise InputError(f"'{self.path}' has no plan '{label}'. 'quantrt tune' lists its plans.")
        own = {name: getattr(plan, name) for name in ("coverage", "accuracy", "predicted_cost")}
        return Bundle(self.path, self.manifest.model_copy(update={"model_sha256": plan.sha256, **own}))


def is_bundle(path: Path) -> bool:
    """Return whether `path` is a bundle of any format version. Other tools write `manifest.json` too."""
    try:
        return _manifest_fields(path).get("format") == "quantrt-bundle"
    except InputError:
        return False


def _manifest_fields(path: Path) -> dict[str, object]:
    if not (path / MANIFEST).is_file():
        if inner := sorted([*path.glob(f"[!.]*/{MANIFEST}"), *path.glob(f"[!.]*/[0-9]*/{MANIFEST}")]):
            raise InputError(
                f"'{path}' is not a bundle, but holds some. Name one, as in '{inner[-1].parent}'."
            )
        why = (
            f"it has no {MANIFEST}"
            if path.is_dir()
            else "it is a file"
            if path.exists()
            else "it does not exist"
        )
        raise InputError(
            f"'{path}' is not a bundle: {why}. Make one with: quantrt build MODEL.onnx --out BUNDLE"
        )
    try:
        fields = json.loads(read_text(path / MANIFEST, "manifest"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path / MANIFEST}' is damaged ({error}). Rebuild the bundle.") from error
    return fields if isinstance(fields, dict) else {}


def _read_manifest(path: Path) -> Manifest:
    fields = _manifest_fields(path)
    if fields.get("format") != "quantrt-bundle":
        raise InputError(f"'{path}' is not a bundle: its {MANIFEST} was not written by quantrt build.")
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"'{path}' has bundle format {version}, and this quantrt reads up to {FORMAT_VERSION}. "
            "Upgrade quantrt."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            f"'{path / MANIFEST}' is damaged ({describe_invalid(error)}). Rebuild the bundle."
        ) from error


def check_replaceable(path: Path) -> None:
    """Raise InputError unless `path` is absent, empty, or a bundle with none of the user's files."""
    if not path.exists():
        return
    if not path.is_dir() or (any(path.iterdir()) and not is_bundle(path)):
        raise InputError(f"'{path}' exists and is not a bundle, so it is left alone. Choose another --out.")
    foreign = sorted({entry.name for entry in path.iterdir()} - _CONTENTS - _LEFT_BY_FILE_BROWSERS)
    if foreign:
        raise InputError(
            f"The bundle '{path}' also holds '{foreign[0]}', which a rebuild would delete. "
            "Move it out, or choose another --out."
        )
    if path.resolve() == Path.cwd():
        raise InputError("--out is the current folder, which cannot be replaced. Name a folder inside it.")


def staged_bundle(path: Path) -> AbstractContextManager[Path]:
    return staged_folder(path, check_replaceable)


@contextmanager
def staged_folder(path: Path, refuse_to_replace: Callable[[Path], None]) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` if the block succeeds, and is deleted otherwise."""
    refuse_to_replace(path)
    target = path.resolve()
    with ExitStack() as cleanup:
        try:
            staging = cleanup.enter_context(staging_folder(target))
        except OSError as error:
            raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another --out.") from error
        try:
            yield staging
            refuse_to_replace(path)
            _swap_in(staging, target)
        except OSError as error:
            raise MachineError(
                f"Cannot write '{path}': {error.strerror}. Nothing there was changed."
            ) from error


def _swap_in(staging: Path, target: Path) -> None:
    if not target.exists():
        staging.rename(target)
    elif not _exchange(staging, target):
        retired = staging.with_suffix(".old")
        try:
            target.rename(retired)
            staging.rename(target)
        finally:
            if not target.exists():
                retired.rename(target)
        shutil.rmtree(retired, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Return False if the system does not support it."""
    if sys.platform != "linux":
        return False
    at_fdcwd, rename_exchange = -100, 2
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return bool(renameat2(at_fdcwd, os.fsencode(first), at_fdcwd, os.fsencode(second), rename_exchange) == 0)
