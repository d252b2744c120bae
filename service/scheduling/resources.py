"""The number of worker threads."""

import math
import os
from contextlib import suppress
from pathlib import Path

from service.settings import ServerSettings

_MAX_WORKERS = 16
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def worker_count(settings: ServerSettings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" is no quota.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return settings.workers or min(cores, _MAX_WORKERS)
