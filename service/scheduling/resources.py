"""The number of worker threads, and the tuning of OpenCV and the memory allocator."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from pathlib import Path

import cv2

from service.settings import ServerSettings

_MAX_WORKERS = 16
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def worker_count(settings: ServerSettings) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # "max" is no quota.
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return settings.workers or min(cores, _MAX_WORKERS)


def tune_process() -> None:
    # Requests fill the cores already, and OpenCV's own threads spin between calls.
    cv2.setNumThreads(1)
    if _glibc:
        # Otherwise each image's buffers go back to the kernel, and the next pays a fault for every page.
        _glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        _glibc.mallopt(_M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Loading and closing a model leave holes in the heap, which would stay resident."""
    if _glibc:
        _glibc.malloc_trim(0)
