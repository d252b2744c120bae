"""The calls of TensorRT 7.1 that `run.py` makes, for Python 3.6. Its engine is y = Relu(x) * gain.

A plan is the text "MILLISECONDS GAIN". `tests/doubles/trt_surface.py` checks the calls' signatures.
"""

from types import SimpleNamespace

import numpy as np
from pycuda import driver


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


def init_libnvinfer_plugins(logger, namespace):
    return True


class Runtime:
    def __init__(self, logger):
        assert driver.CONTEXTS

    def deserialize_cuda_engine(self, plan):
        return Engine(*map(float, plan.split())) if len(plan.split()) == 2 else None


class Engine:
    num_bindings = 2

    def __init__(self, ms, gain):
        self.ms, self.gain = ms, gain

    def get_binding_name(self, index):
        return "yx"[index]

    def binding_is_input(self, index):
        return index == 1

    def get_binding_shape(self, index):
        return (1, 64)

    def get_binding_dtype(self, index):
        return SimpleNamespace(name="FLOAT")

    def create_execution_context(self):
        return self

    def execute_async_v2(self, bindings, stream_handle):
        y, x = (driver.MEMORY[address].view(np.float32) for address in bindings)
        driver.QUEUE.append(lambda: np.copyto(y, np.maximum(x, 0) * self.gain))
        driver.CLOCK_MS += self.ms
        return True
