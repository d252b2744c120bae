"""Getting an engine: reuse one, or build it while other processes wait for it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine_builder.engine.build import build_engine
from quantrt.bundle import Bundle
from quantrt.console import note
from quantrt.errors import InputError
from quantrt.runtime.tensorrt.engines import (
    Builder,
    Engine,
    engine_folder,
    engine_key,
    find_engine,
    why_rebuilt,
)
from quantrt.runtime.tensorrt.options import EngineOptions


def ensure_engine(
    bundle: Bundle,
    builder: Builder,
    options: EngineOptions,
    engine_dir: Path | None,
    *,
    timeout_s: float,
    verify: bool,
) -> tuple[Engine, bool]:
    """The engine, and whether it was there already."""
    if found := find_engine(bundle, builder, engine_dir, options):
        return found, True
    folder, key = engine_folder(engine_dir), engine_key(bundle.manifest, builder, options)
    _prepare(folder)
    with _locked(folder / f"{key}.lock"):
        if found := find_engine(bundle, builder, engine_dir, options):
            return found, True
        if reason := why_rebuilt(bundle, builder, engine_dir, options):
            note(reason)
        record = build_engine(bundle, builder, folder, options, timeout_s=timeout_s, verify=verify)
    return Engine(folder / f"{key}.plan", record), False


def _prepare(folder: Path) -> None:
    """Fail now, and not after a build that took most of an hour."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make '{folder}': {error.strerror}. Choose another --engine-dir.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in '{folder}'. Choose another --engine-dir.")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees the lock of a process that is killed."""
    if sys.platform == "win32":  # Two builds then only waste time: each file is replaced whole.
        yield
        return
    import fcntl

    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                note("Another process is building this engine. Waiting for it...")
                fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # Else its last holder has removed it.
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return
