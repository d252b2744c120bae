"""The calls of pycuda that `run.py` makes, for Python 3.6. Queued work runs only at a synchronize."""

import atexit
import os
from types import SimpleNamespace

import numpy as np

CONTEXTS, QUEUE, MEMORY = [], [], {}
CLOCK_MS = 0.0
pagelocked_empty = np.empty


def init():
    atexit.register(lambda: CONTEXTS and os.abort())  # As pycuda does for a context that is still pushed.


class Device:
    def __init__(self, index):
        pass

    def make_context(self):
        CONTEXTS.append(SimpleNamespace(pop=CONTEXTS.pop))
        return CONTEXTS[-1]


class Stream:
    handle = 1

    def synchronize(self):
        while QUEUE:
            QUEUE.pop(0)()


class Event:
    def record(self, stream):
        self.ms = CLOCK_MS

    def time_since(self, start):
        return self.ms - start.ms


def mem_alloc(nbytes):
    MEMORY[len(MEMORY) + 1] = np.zeros(nbytes, np.uint8)
    return len(MEMORY)


def memcpy_htod_async(device, host, stream):
    QUEUE.append(lambda: np.copyto(MEMORY[device], host.ravel().view(np.uint8)))


def memcpy_dtoh_async(host, device, stream):
    QUEUE.append(lambda: np.copyto(host.ravel().view(np.uint8), MEMORY[device]))
