"""The fake engine's work as a real CUDA kernel, for a GPU without TensorRT. It knows one model only."""

import functools
import os

import numpy as np

# `ARITHMETIC` of tests/quantrt/runtime/programs.py, with one block for each row of the batch.
SOURCE = """
extern "C" __global__ void arithmetic(const float *x, const long long *k, float *y, long long *twice,
                                      long long *best) {
    int row = blockIdx.x, channel = threadIdx.x, at = 0;
    const float *own = x + row * 15 + channel * 5;
    for (int i = 0; i < 5; i++) {
        y[row * 15 + i * 3 + channel] = own[i] * own[i];
        if (own[i] > own[at]) at = i;
    }
    best[row * 3 + channel] = at;
    if (channel < 2) twice[row * 2 + channel] = 2 * k[row * 2 + channel];
}"""


@functools.cache
def _kernel():
    import cupy

    return cupy.RawKernel(SOURCE, "arithmetic")


def launch(stream_handle, shapes, addresses):
    import cupy

    if os.environ.get("FAKE_TENSORRT_FAULT") == "kernel:crash":
        addresses = addresses | {"y": 0}
    pointers = tuple(np.uint64(addresses[name]) for name in ("x", "k", "y", "twice", "best"))
    with cupy.cuda.ExternalStream(stream_handle):
        _kernel()((shapes["x"][0],), (3,), pointers)
    return True
