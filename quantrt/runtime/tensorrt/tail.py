"""Run a model's data-dependent final nodes, such as NonMaxSuppression, on the CPU."""

from collections.abc import Mapping
from pathlib import Path

from quantrt.errors import MachineError
from quantrt.runtime.cpu import cpu_session, load_onnxruntime
from quantrt.tensors import Array, Tensors


class Tail:
    def __init__(self, path: Path) -> None:
        load_onnxruntime()
        try:
            self._session = cpu_session(path, threads=1)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise MachineError(f"ONNX Runtime cannot load '{path}': {error}") from error
        self._wide = {one.name: one.type == "tensor(int64)" for one in self._session.get_inputs()}
        self._outputs = [one.name for one in self._session.get_outputs()]

    def run(self, tensors: Mapping[str, Array]) -> Tensors:
        # TensorRT 8 gives int32 for int64.
        feeds = {n: tensors[n].astype("int64") if wide else tensors[n] for n, wide in self._wide.items()}
        try:
            return dict(zip(self._outputs, self._session.run(self._outputs, feeds), strict=True))
        except Exception as error:
            raise MachineError(f"The model's last nodes failed on the CPU: {error}") from error
