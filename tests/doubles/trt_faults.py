"""Failures that a test asks of the fake TensorRT, as FAKE_TENSORRT_FAULT=METHOD:HOW."""

import errno
import os
import resource
import signal
from pathlib import Path

REASON = "the reason that TensorRT logged"


def fails(method, logger):
    """True if `method` must return its failure value. HOW is `refuse`, `hang`, `full` or a signal's name."""
    wanted, _, how = os.environ.get("FAKE_TENSORRT_FAULT", "").partition(":")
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
