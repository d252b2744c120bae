"""Run an engine build in a child process, and explain its failures.

The build is isolated because TensorRT can segfault, and a Jetson can run out of memory.
"""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine_builder.engine import job as files
from engine_builder.engine.job import NEW_ATTEMPT, BuilderFailure, BuilderRequest
from quantrt.bundle import Bundle
from quantrt.console import note, working
from quantrt.errors import InputError, MachineError
from quantrt.files import cache_folder, sha256_of, write_whole
from quantrt.runtime.children import ChildResult, run_module
from quantrt.runtime.tensorrt.engines import (
    Builder,
    EngineRecord,
    Outcome,
    digest_of,
    engine_folder,
    engine_key,
)
from quantrt.runtime.tensorrt.machine import ask, find_hardware, unsupported_gpu
from quantrt.runtime.tensorrt.options import EngineOptions

DEFAULT_TIMEOUT_S = 2 * 60 * 60

_SIGKILL = 9
_LONGEST_QUOTE = 600
# Polygraphy prints the parser's errors, which name the node, after TensorRT's vaguer ones.
# The reason can be on an indented second line.
_PARSER_ERROR = re.compile(r"^\[E\] (.+(?:\n +\S.*)?)", re.MULTILINE)
_TENSORRT_ERROR = re.compile(r"^\[(?:INTERNAL_)?ERROR\] (.+)", re.MULTILINE)
# Without a GPU, TensorRT-RTX logs this in builds that succeed as well.
_NO_DRIVER = re.compile(r"cudaError 35|driver version is insufficient")
_NO_MEMORY = re.compile(r"out ?of ?memory|insufficient (?:workspace|memory)|bad_alloc", re.IGNORECASE)
_NO_PLUGIN = re.compile(r"Plugin not found|could not find plugin|No importer registered", re.IGNORECASE)
_FREE_MEMORY = (
    "Stop other programs or add swap (a Jetson's GPU shares its RAM), "
    "or run 'quantrt engine' with a smaller --max-batch or --workspace."
)


def build_engine(
    bundle: Bundle,
    builder: Builder,
    folder: Path,
    options: EngineOptions | None = None,
    *,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    verify: bool = True,
) -> EngineRecord:
    """Build an engine and write `KEY.plan`, `KEY.json` and related files to `folder`, all or none."""
    options = options or EngineOptions.of(bundle.manifest)
    key = engine_key(bundle.manifest, builder, options)
    job = BuilderRequest(
        bundle=bundle.path,
        manifest=bundle.manifest,
        builder=builder,
        options=options,
        has_gpu=_can_run(builder),
        verify=verify,
        parent_pid=os.getpid(),
    )
    timings = _timing_cache(bundle, builder, folder)
    with _scratch_folder() as scratch:
        with suppress(OSError):
            shutil.copyfile(timings, scratch / files.TIMINGS)
        outcome = _run_child(job, scratch, key, timeout_s)
        record = EngineRecord(
            **builder.model_dump(),
            **outcome.model_dump(),
            key=key,
            model_sha256=bundle.manifest.model_sha256,
            plan_sha256=sha256_of(scratch / files.PLAN),
            tail_sha256=sha256_of(scratch / files.TAIL) if outcome.cpu_nodes else None,
            options=options,
        )
        _store(scratch, folder, record)
        with suppress(OSError, InputError):  # Without it the next build is only slower.
            write_whole(timings, (scratch / files.TIMINGS).read_bytes())
    return record


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="quantrt-engine-") as name:
            yield Path(name)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise MachineError(
            f"There is no space left in the temporary folder '{tempfile.gettempdir()}'. "
            "Free some, or set TMPDIR to a folder on another disk."
        ) from error


def _can_run(builder: Builder) -> bool:
    hardware = find_hardware()
    if hardware is None or builder.flavour != "rtx":
        return hardware is not None
    return not hardware.is_jetson and not unsupported_gpu("rtx", ask())


def _timing_cache(bundle: Bundle, builder: Builder, folder: Path) -> Path:
    """Return the timing cache's path. It stays out of the bundle: timings are valid on one machine only."""
    home = engine_folder(None) if folder.resolve().is_relative_to(bundle.path.resolve()) else folder
    return home / f"{builder.flavour}-{builder.version}-{digest_of(builder.model_dump())}.timings"


def _run_child(job: BuilderRequest, scratch: Path, key: str, timeout_s: float) -> Outcome:
    (scratch / files.JOB).write_text(job.model_dump_json(), encoding="utf-8")
    env = {
        "POLYGRAPHY_USE_TENSORRT_RTX": "1" if job.builder.flavour == "rtx" else "0",
        "POLYGRAPHY_AUTOINSTALL_DEPS": "0",
    }
    with (
        working(f"Building the engine with {job.builder}"),
        (scratch / files.PROGRESS).open("w+", encoding="utf-8", errors="replace") as progress,
    ):

        def relay() -> None:
            for line in progress.readlines():
                note(f"  {line.rstrip()}")

        done = run_module(
            f"{__package__}.builder.child", [str(scratch)], timeout_s=timeout_s, env=env, tick=relay
        )
    if done.status == errno.ENOSPC:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if (scratch / files.REFUSAL).is_file():
        failure = BuilderFailure.model_validate_json((scratch / files.REFUSAL).read_bytes())
        if failure.exit_status == InputError.exit_status:
            raise InputError(failure.message)
        raise MachineError(failure.message + _keep_log(key, done))
    if done.status != 0 or not (scratch / files.OUTCOME).is_file():
        raise MachineError(explain_failure(job.builder, done, timeout_s) + _keep_log(key, done))
    return Outcome.model_validate_json((scratch / files.OUTCOME).read_bytes())


def _store(scratch: Path, folder: Path, record: EngineRecord) -> None:
    """Copy the results to `folder`. The record goes last, since a plan without one is never used."""
    suffixes = {files.PLAN: "plan", files.TAIL: "tail.onnx", files.CALIBRATED: "cache"}
    paths = {
        name: folder / f"{record.key}.{end}" for name, end in suffixes.items() if (scratch / name).exists()
    }
    try:
        for name, path in paths.items():
            write_whole(path, (scratch / name).read_bytes())
        write_whole(folder / f"{record.key}.json", record.model_dump_json(indent=2).encode() + b"\n")
    except BaseException:
        for path in paths.values():
            with suppress(OSError):
                path.unlink()
        raise


def _keep_log(key: str, done: ChildResult) -> str:
    path = cache_folder() / "logs" / f"{key}.log"
    try:
        write_whole(path, (done.stdout + done.stderr).encode())
    except InputError:
        return ""  # Report the failed build, not the unwritable cache folder.
    return f"\nThe full log is in '{path}'."


def explain_failure(builder: Builder, done: ChildResult, timeout_s: float) -> str:
    """Describe why the builder process failed, and suggest a fix."""
    error = _first_error(builder, done)
    if done.status is None:
        what = f"did not finish within {timeout_s / 60:g} minutes"
        fix = "On a bundle built with --engine none, allow more with: quantrt engine BUNDLE --timeout MINUTES"
    elif done.status == -_SIGKILL:
        what, fix = "was killed, most likely because the machine ran out of memory", _FREE_MEMORY
    elif _NO_MEMORY.search(error):
        what, fix = "ran out of memory", _FREE_MEMORY
    elif _NO_PLUGIN.search(error):
        what = "has no implementation of one of this model's operators"
        fix = "Pass its library to 'quantrt engine' with --plugin, or export the model without it."
    elif done.status > 0 and "Traceback" in done.stderr and "PolygraphyException" not in done.stderr:
        what, fix = "stopped on an unexpected error", "Run 'quantrt doctor', and report this with the log."
    elif done.status < 0:
        what = f"crashed: its process {done.ending}"
        fix = "This is a TensorRT bug. Try another version, or a bundle built with --precision fp16."
    else:
        what = "cannot build this model"
        fix = "Export the model without the operator or setting named above, or try a newer TensorRT."
    lines = [f"{builder} {what}.", f"First error: {error}" if error else "", fix]
    if builder.flavour == "rtx":
        lines.append("The device's TensorRT may still accept it: build with --engine none, and finish there.")
    return "\n".join(filter(None, lines))


def _first_error(builder: Builder, done: ChildResult) -> str:
    log = done.stderr.rpartition(NEW_ATTEMPT)[2]
    errors = _PARSER_ERROR.findall(done.stdout + log) + _TENSORRT_ERROR.findall(log)
    if builder.flavour == "rtx":
        errors = [error for error in errors if not _NO_DRIVER.search(error)]
    if not errors and done.status is not None and done.status > 0:
        errors = done.stderr.strip().splitlines()[-1:]  # The last line of a Python traceback.
    return " ".join(errors[0].split())[:_LONGEST_QUOTE] if errors else ""
