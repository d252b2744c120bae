"""Entry point of the builder process: derive the graph, build the engine and verify it."""

import ctypes
import errno
import importlib
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

from engine_builder.engine.builder.recipe import make_engine
from engine_builder.engine.builder.toolkit import Toolkit
from engine_builder.engine.job import JOB, OUTCOME, REFUSAL, BuilderFailure, BuilderRequest
from quantrt.errors import QuantrtError
from quantrt.runtime.tensorrt.engines import MODULES


def main(scratch: Path) -> None:
    job = BuilderRequest.model_validate_json((scratch / JOB).read_bytes())
    _die_with_parent(job.parent_pid)
    trt = importlib.import_module(MODULES[job.builder.flavour])
    try:
        with ExitStack() as cleanup:
            outcome = make_engine(Toolkit(trt, job, scratch, cleanup))
    except QuantrtError as error:
        failure = BuilderFailure(message=str(error), exit_status=error.exit_status)
        (scratch / REFUSAL).write_text(failure.model_dump_json(), encoding="utf-8")
    else:
        (scratch / OUTCOME).write_text(outcome.model_dump_json(), encoding="utf-8")


def _die_with_parent(parent_pid: int) -> None:
    """Exit if the parent is killed, rather than hold the GPU for the rest of a long build."""
    if sys.platform == "linux":
        pr_set_pdeathsig = 1
        ctypes.CDLL(None).prctl(pr_set_pdeathsig, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent_pid:
            sys.exit(1)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except OSError as fault:
        if fault.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os._exit(errno.ENOSPC)  # The log is on the full disk too, so only the status can tell.
