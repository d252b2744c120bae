"""The job's cache: one folder per key, with the bundle, its inspection and its engines.

It stores findings, never the job's verdict, which is recomputed on every run.
"""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel

from engine_builder.ci.key import bundle_digests
from engine_builder.ci.options import JobOptions
from engine_builder.ci.result import Check
from quantrt.bundle import ENGINES, Bundle, staged_folder
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.options import EngineChoice

BUNDLE = "bundle"
MAX_ENTRIES = 4
_RECORD = "record.json"
_ENTRY_NAME = re.compile("[0-9a-f]{32}")


class _Record(BaseModel):
    files: dict[str, str]
    inspection: Check


@dataclass(frozen=True)
class Entry:
    folder: Path
    bundle: Bundle
    inspection: Check


def find_entry(folder: Path) -> Entry | None:
    """Open a cache entry. Returns None if it is missing or damaged."""
    if not folder.exists():
        return None
    with suppress(OSError, ValueError, InputError):
        record = _Record.model_validate_json((folder / _RECORD).read_bytes())
        if record.files == bundle_digests(folder / BUNDLE):
            with suppress(OSError):
                os.utime(folder)  # For least-recently-used eviction.
            return Entry(folder, Bundle.open(folder / BUNDLE), record.inspection)
    warn(f"The cache entry '{folder}' is damaged, so the bundle is built again.")
    return None


def make_entry(folder: Path, options: JobOptions) -> Entry:
    """Build or copy the bundle into a new cache entry, and evict the oldest entries."""
    # Imported here to keep a cache hit fast.
    from engine_builder.ci.inspection import inspect_bundle
    from engine_builder.pipeline.build import build_bundle

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make '{folder.parent}': {error.strerror}. Choose another --cache-dir."
        ) from error
    with staged_folder(folder, lambda _: None) as staging:
        if options.source.is_dir():
            _check_spec(options)
            copy_bundle(options.source, staging / BUNDLE)
        else:
            build_bundle(replace(options.build, out=staging / BUNDLE, engine=EngineChoice.NONE))
        inspection = inspect_bundle(staging / BUNDLE, options)
        record = _Record(files=bundle_digests(staging / BUNDLE), inspection=inspection)
        (staging / _RECORD).write_text(record.model_dump_json(indent=1), encoding="utf-8")
    _prune(folder)
    return Entry(folder, Bundle.open(folder / BUNDLE), inspection)


def _check_spec(options: JobOptions) -> None:
    """Check a finished bundle's spec, since a release that made no such check may have built it."""
    from engine_builder.pipeline.evaluate import check_bundle_spec
    from quantrt.spec.pipeline import Pipeline

    manifest = Bundle.open(options.source).manifest
    if manifest.spec and manifest.accuracy.verdict == "pass" and options.build.spec_check:
        check_bundle_spec(options.source, Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs), None)


def copy_bundle(bundle: Path, to: Path) -> None:
    """Make a writable copy of a bundle without its engines, which the job builds itself."""
    for file in bundle.rglob("*"):
        if file.is_file() and not file.is_relative_to(bundle / ENGINES):
            copy = to / file.relative_to(bundle)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            copy.chmod(copy.stat().st_mode | file.stat().st_mode & 0o111)


def _prune(newest: Path) -> None:
    with suppress(OSError):
        others = [
            path
            for path in newest.parent.iterdir()
            if _ENTRY_NAME.fullmatch(path.name) and (path / _RECORD).is_file() and path != newest
        ]
        for stale in sorted(others, key=lambda path: -path.stat().st_mtime)[MAX_ENTRIES - 1 :]:
            shutil.rmtree(stale)
