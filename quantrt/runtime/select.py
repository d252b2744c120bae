"""Select the backend for this machine."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantrt.bundle import Bundle
from quantrt.console import note, working
from quantrt.errors import InputError, MachineError
from quantrt.options import BackendChoice, Form, Precision
from quantrt.runtime.backend import Backend
from quantrt.runtime.children import run_module
from quantrt.runtime.tensorrt.backend import BundleBackend
from quantrt.runtime.tensorrt.cuda import Stream, find_binding
from quantrt.runtime.tensorrt.engines import (
    Builder,
    Engine,
    engine_folder,
    find_engine,
    saved_settings,
    why_rebuilt,
)
from quantrt.runtime.tensorrt.machine import find_builder, find_hardware, is_installed
from quantrt.runtime.tuned import served_engine


def open_backend(
    bundle: Bundle, choice: BackendChoice | str, *, threads: int | None = None, engine_dir: Path | None = None
) -> Backend:
    """Open a backend that takes the input tensors of `model.onnx`."""
    if not wants_gpu(choice):
        from quantrt.runtime.cpu import CpuBackend  # ONNX Runtime is memory that a Jetson can save.

        return CpuBackend(bundle, threads)
    return open_engine(bundle, Form.TENSORS, engine_dir)


def wants_gpu(choice: BackendChoice | str) -> bool:
    """Return whether to use TensorRT. `auto` uses the CPU only if the machine has no NVIDIA GPU."""
    if choice not in tuple(BackendChoice):
        raise InputError(f"There is no backend '{choice}'. Choose one of: {', '.join(BackendChoice)}.")
    return find_hardware() is not None if choice == BackendChoice.AUTO else choice == BackendChoice.TENSORRT


def open_engine(
    bundle: Bundle, form: Form | None, engine_dir: Path | None, precision: Precision | None = None
) -> BundleBackend:
    """Load the engine that `quantrt tune` or `quantrt engine` last chose, and build it if it is missing."""
    with _offering_the_cpu():
        builder, open_stream = find_runtime()
        settings = saved_settings(bundle.manifest, engine_dir)
        source, options = served_engine(bundle, builder, engine_dir, settings, form, precision)
        engine = find_engine(source, builder, engine_dir, options)
        if engine is None:
            if reason := why_rebuilt(source, builder, engine_dir, options):
                note(reason)
            engine = _build_engine(bundle, builder, engine_dir, options.form, precision)
        return BundleBackend(engine, open_stream)


@contextmanager
def _offering_the_cpu() -> Iterator[None]:
    try:
        yield
    except MachineError as error:
        raise MachineError(f"{error}\nTo run on the CPU instead, pass --backend onnxruntime.") from error


def find_runtime() -> tuple[Builder, Callable[[], Stream]]:
    """Return the TensorRT install and the CUDA binding that run engines on this machine."""
    hardware = find_hardware()
    if hardware is None:
        raise MachineError(
            "The TensorRT backend needs an NVIDIA GPU, and none was found. "
            "A container needs --gpus all, or --runtime nvidia on a Jetson."
        )
    # A broken TensorRT is reported, not replaced; and TensorRT-RTX has no Jetson target.
    only_rtx = not hardware.is_jetson and not is_installed("tensorrt") and is_installed("rtx")
    try:
        return find_builder("rtx" if only_rtx else "tensorrt", must_run=True), find_binding()
    except MachineError as cause:
        raise MachineError(f"{hardware}, but {cause}.\n{hardware.fix}") from cause


def _build_engine(
    bundle: Bundle, builder: Builder, engine_dir: Path | None, form: Form, precision: Precision | None
) -> Engine:
    flags = [f"--engine={builder.flavour}", f"--engine-dir={engine_folder(engine_dir)}"]
    flags += [f"--form={form}", *([f"--precision={precision}"] if precision else [])]
    with working(f"Building an engine for '{bundle.name}' with {builder}, once. This can take minutes"):
        done = run_module("quantrt", ["engine", *flags, "--", os.fspath(bundle.path)], timeout_s=None)
    # The command looks at plugins and data again, and may have found them changed.
    settings = saved_settings(bundle.manifest, engine_dir)
    source, options = served_engine(bundle, builder, engine_dir, settings, form, precision)
    engine = find_engine(source, builder, engine_dir, options) if done.status == 0 else None
    if engine is not None:
        for text in engine.record.notes:
            note(text)
        return engine
    reason = done.error
    if done.status == InputError.exit_status and reason:
        raise InputError(reason)
    raise MachineError(reason or f"'quantrt engine' {done.ending} and left no engine. Run it to see why.")
