"""What a bundle is compared with: the user's file as ONNX Runtime runs it, wherever that can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.run import RunError, Runner
from engine_builder.ir.sqnr import sqnr_db
from engine_builder.normalize.dialects.reference import with_safe_kernels, without_saturating_kernels
from engine_builder.normalize.steps import Normalized
from quantrt.bundle.manifest import Accuracy
from quantrt.runtime.cpu import cpu_session
from quantrt.tensors import Array, Tensors

_SAME_DB = 60


class FileRunner:
    """Runs an ONNX file that none of quantrt's code has read."""

    def __init__(self, path: Path, *, optimize: bool = True) -> None:
        try:
            self._session = cpu_session(path, optimize=optimize)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise RunError("load the file", error) from error

    def __call__(self, feeds: Mapping[str, Array]) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        try:
            return dict(zip(names, self._session.run(names, dict(feeds)), strict=True))
        except Exception as error:
            raise RunError("run the file", error) from error


@dataclass(frozen=True)
class Reference:
    """The source file, or `graph` if there is a `stand_in`, which says why."""

    path: Path
    graph: gs.Graph
    stand_in: str | None

    def open(self, *, fast: bool = True) -> Callable[[Tensors], Tensors]:
        """Start a session. It holds a copy of the weights, so it is not kept between uses."""
        return Runner(self.graph, fast=fast) if self.stand_in else FileRunner(self.path, optimize=fast)

    def record(self, accuracy: Accuracy) -> None:
        """Say in the verdict what stood in for the file, if anything did."""
        if self.stand_in and accuracy.samples:
            accuracy.stand_in = self.stand_in
            accuracy.reason += f" quantrt's own reading of the source stood in for its file: {self.stand_in}."


def kernel_fault(source: gs.Graph) -> str | None:
    """Return the reason to distrust this machine's ONNX Runtime with the graph as loaded, if there is one."""
    if without_saturating_kernels(source) is not source:
        return "ONNX Runtime's 8-bit kernels overflow on this CPU" if _kernels_overflow() else None
    return "ONNX Runtime rounds its FP16 values wrongly" if with_safe_kernels(source) is not source else None


def choose_reference(path: Path, normalized: Normalized, feeds: Tensors, fault: str | None) -> Reference:
    """Try the file on `feeds`. `fault` is the source's `kernel_fault`.

    A file that needs repairs or meets such a fault still serves, if that does not change its outputs.
    """
    stand_in = "the file's quantization parameters needed repair" if normalized.repaired else fault
    try:
        outputs = FileRunner(path, optimize=False)(feeds)
        if stand_in and (sqnr_db([Runner(normalized.reference)(feeds)], [outputs]) or 0) >= _SAME_DB:
            stand_in = None
    except RunError as error:
        stand_in = str(error).splitlines()[0][:200].rstrip(". ")
    return Reference(path, normalized.reference, stand_in)


@cache
def _kernels_overflow() -> bool:
    """Check whether uint8-by-int8 products saturate at 16 bits, as on x86 CPUs without VNNI."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 13]>\n'
        "g (uint8[16,16] a, int8[16,16] b) => (int32[16,16] y) { y = MatMulInteger(a, b) }"
    )
    feeds = {"a": np.full((16, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    return bool((cpu_session(model.SerializeToString()).run(None, feeds)[0] != 16 * 255 * 127).any())
