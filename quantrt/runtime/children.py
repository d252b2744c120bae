"""Run child processes, for work that can crash or that would initialize CUDA in this one."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from quantrt.files import decode_text

_GRACE_S = 5
_TICK_S = 0.5
# `python -m` would search the current folder first, and Python 3.10 has no switch against that.
_RUN_MODULE = (
    "import os, sys; sys.path[:] = os.environ['PYTHONPATH'].split(os.pathsep); "
    "import quantrt, runpy; module = sys.argv.pop(1); quantrt._import_own(module.partition('.')[0]); "
    "runpy.run_module(module, run_name='__main__', alter_sys=True)"
)


@dataclass(frozen=True)
class ChildResult:
    status: int | None  # Negative for a signal; None when it was stopped for taking too long.
    stdout: str
    stderr: str

    @property
    def error(self) -> str:
        """The error message that a quantrt command printed, or an empty string."""
        return ("\n" + self.stderr).partition("\nerror: ")[2].strip()

    @property
    def ending(self) -> str:
        if self.status is None:
            return "ran out of time"
        if self.status >= 0:
            return f"exited with status {self.status}"
        return f"died of signal {-self.status} ({signal.strsignal(-self.status)})"


def python_command(module: str, arguments: Sequence[str]) -> list[str]:
    """Return the equivalent of `python -m module` with this process's imports. Use `python_environment()`."""
    return [sys.executable, "-c", _RUN_MODULE, module, *arguments]


def python_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(extra or {})}


def run_module(
    module: str,
    arguments: Sequence[str],
    *,
    timeout_s: float | None,
    env: Mapping[str, str] | None = None,
    tick: Callable[[], None] = lambda: None,
) -> ChildResult:
    """Run `python -m module`, calling `tick` periodically.

    Any exception, including Ctrl-C, stops the child.
    """
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        child = subprocess.Popen(
            python_command(module, arguments),
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env=python_environment(env),
        )
        try:
            status = _wait(child, timeout_s, tick)
        finally:
            _stop(child)
        stdout.seek(0)
        stderr.seek(0)
        return ChildResult(
            status, decode_text(stdout.read(), "replace"), decode_text(stderr.read(), "replace")
        )


def _wait(child: subprocess.Popen[bytes], timeout_s: float | None, tick: Callable[[], None]) -> int | None:
    start = time.monotonic()
    while timeout_s is None or time.monotonic() - start < timeout_s:
        try:
            return child.wait(_TICK_S)
        except subprocess.TimeoutExpired:
            continue
        finally:
            tick()
    return None


def _stop(child: subprocess.Popen[bytes]) -> None:
    # SIGTERM first, so that a child with children of its own can stop them.
    child.terminate()
    try:
        child.wait(_GRACE_S)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
