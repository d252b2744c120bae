"""ONNX Runtime on the CPU."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantrt.bundle import Bundle
from quantrt.errors import InputError, MachineError
from quantrt.runtime import cores
from quantrt.runtime.backend import Backend
from quantrt.tensors import Array, Tensors, check_feeds

_FATAL_ONLY = 4  # Errors reach users as exceptions, not as log lines.


@functools.cache
def load_onnxruntime() -> Any:
    """Import ONNX Runtime, or raise MachineError where the import would abort this process."""
    if (offline := cores.offline_cores()) and (failure := cores.import_failure()):
        raise MachineError(f"This step needs ONNX Runtime, but {failure}, and {offline}.\n{cores.FIX}")
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    return onnxruntime


def cpu_session(model: Path | bytes, *, threads: int | None = None, optimize: bool = True) -> Any:
    """Create an ONNX Runtime session in which Q/DQ pairs round exactly as written, on every CPU."""
    onnxruntime = load_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    # Fused integer kernels saturate on x86 CPUs without VNNI, by up to half the range.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Spinning workers would take the cores that image decoding needs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's order and with no arena, only one layer's dequantized weights exist at a time.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if isinstance(model, Path) and not str(model).isprintable():
        model = model.read_bytes()  # ONNX Runtime takes only paths that are text in this locale.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class CpuBackend(Backend):
    name = "onnxruntime"
    on_cpu = True
    max_batch = 8
    concurrency = os.cpu_count() or 1

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        self._manifest = bundle.manifest
        self.description = f"ONNX Runtime {load_onnxruntime().__version__} on the CPU"
        try:
            self._session = cpu_session(bundle.model_path, threads=threads)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise MachineError(f"{self.description} cannot load '{bundle.model_path}': {error}") from error

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        check_feeds(self._manifest.inputs, feeds)
        session = self._session
        if session is None:
            raise InputError("This model has been closed. Load it again.")
        names = [output.name for output in self._manifest.outputs]
        try:
            return dict(zip(names, session.run(names, dict(feeds)), strict=True))
        except Exception as error:
            raise MachineError(f"{self.description} failed: {error}") from error

    def close(self) -> None:
        self._session = None
