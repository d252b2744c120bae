"""Failures that a test asks of the fake TensorRT, as FAKE_TENSORRT_FAULT=METHOD:HOW."""

import errno
import json
import os
import resource
import signal
from pathlib import Path

REASON = "the reason that TensorRT logged"


def scripted(kind):
    """How engines of one kind behave, from the JSON object FAKE_TENSORRT_SCRIPT.

    A kind is `float`, `implicit`, or `int8:N` for N layers with Q/DQ. Its keys are `ms` (the GPU time of a
    run), `gain` (a factor on float outputs) and `fault` (as FAKE_TENSORRT_FAULT, for the build).
    """
    return json.loads(os.environ.get("FAKE_TENSORRT_SCRIPT", "{}")).get(kind, {})


def fails(method, logger, kind=None):
    """True if `method` must return its failure value. HOW is `refuse`, `hang`, `full` or a signal's name."""
    wanted, _, how = scripted(kind).get("fault", os.environ.get("FAKE_TENSORRT_FAULT", "")).partition(":")
    if wanted != method:
        return False
    if how == "hang":
        Path(os.environ["FAKE_TENSORRT_PID_FILE"]).write_text(f"{os.getpid()}\n")
        signal.pause()
    if how == "full":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if how.startswith("SIG"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.Signals[how])
    logger.log(logger.ERROR, REASON)
    logger.log(logger.ERROR, "a later error that only follows from the first")
    return True
