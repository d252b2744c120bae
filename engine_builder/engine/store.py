"""Reuse a stored engine, or build one under a file lock."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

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
    explain: bool = True,
) -> tuple[Engine, bool]:
    """Find or build the engine. Return it, and whether it was reused. `explain` says why it was not."""
    if found := find_engine(bundle, builder, engine_dir, options):
        return found, True
    folder, key = engine_folder(engine_dir), engine_key(bundle.manifest, builder, options)
    prepare_folder(folder)
    with _locked(folder / f"{key}.lock"):
        if found := find_engine(bundle, builder, engine_dir, options):
            return found, True
        if explain and (reason := why_rebuilt(bundle, builder, engine_dir, options)):
            note(reason)
        # It imports onnx, which a cache hit should not wait for.
        from engine_builder.engine.alternatives import unpacked

        with unpacked(bundle) as source:
            record = build_engine(source, builder, folder, options, timeout_s=timeout_s, verify=verify)
    return Engine(folder / f"{key}.plan", record), False


def prepare_folder(folder: Path) -> None:
    """Create the engine folder and check that it is writable, before a long build."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make '{folder}': {error.strerror}. Choose another --engine-dir.") from error
    if not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write in '{folder}'. Choose another --engine-dir.")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a file lock, which the system releases if this process is killed."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        note("Another process is building this engine. Waiting for it...")
        lock.acquire()
    try:
        yield
    finally:
        # At worst the removal lets two processes build at once, which is safe: files are replaced atomically.
        with suppress(OSError):
            path.unlink()
        lock.release()
