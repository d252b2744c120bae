"""Tune OpenCV and the memory allocator for a process that handles one image after another."""

import ctypes
import platform

import cv2

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def tune_process() -> None:
    # Other threads fill the cores already, and OpenCV's own threads spin between calls.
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
