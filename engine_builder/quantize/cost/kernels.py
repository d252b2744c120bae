"""The predicted engine: each kernel, and the activation bytes that it reads and writes."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from engine_builder.ir.operators import RESHAPES
from engine_builder.quantize.cost.dataflow import Dataflow, Op, Pairs, Read
from engine_builder.quantize.cost.fusion import Fusion
from engine_builder.quantize.cost.rules import Rules

# A tensor is stored in one of these, or in INT8, for which its scale stands.
_FP16, _FP32 = None, ("fp32",)
_FLOAT = (_FP16, _FP32)
_INT8_VECTOR, _FP16_VECTOR, _IMAGE_CHANNELS = 32, 8, 4
REFORMATS = ("quantize", "dequantize", "requantize")


class Kernel(NamedTuple):
    node: str  # Its first node. For a reformat or a copy, the node that needs it.
    kind: str  # One of REFORMATS, "copy", or the first operator's role.
    bytes: int
    ops: tuple[Op, ...] = ()
    int8: bool = False  # It is a layer that computes in INT8.
    writes_int8: bool = False


def predict_kernels(
    flow: Dataflow, pairs: Pairs, rules: Rules, outside: Mapping[Read, Hashable] = {}
) -> list[Kernel]:
    """With no `pairs`, this is the FP16 engine."""
    engine = _Engine(Fusion(flow, pairs, rules, outside))
    for group in engine.fusion.groups:
        engine.add(group)
    return engine.kernels


class _Engine:
    def __init__(self, fusion: Fusion) -> None:
        self.fusion, self.flow, self.rules = fusion, fusion.flow, fusion.rules
        self.kernels: list[Kernel] = []
        self._stored: dict[str, Hashable] = dict.fromkeys(self.flow.inputs, _FP32)
        self._reformatted: set[tuple[str, Hashable, Hashable]] = set()

    def add(self, group: list[Op]) -> None:
        fusion, lead, result = self.fusion, group[0], group[-1].result
        inside = {op.result for op in group}
        reads = [read for op in group for read in op.reads if read.tensor not in inside]
        int8, converts = fusion.is_int8(lead), lead.role == "pointwise" and self.rules.pointwise_converts
        written = fusion.moves_int8.get(lead)
        if converts or (
            (int8 or lead.role in ("pointwise", "average")) and all(read in fusion.scales for read in reads)
        ):
            written = fusion.common_scale(self.flow.reads[result])
        self._stored[result] = written
        operands: dict[tuple[str, Hashable], None] = {}
        for read in reads:
            takes_int8 = written is not None or converts or (int8 and read.reader.role == "layer")
            form = fusion.moves_int8.get(lead, fusion.scales.get(read) if takes_int8 else _FP16)
            operands[read.tensor, form] = None
            if not self._deliver(read, form) and lead.kind == "Concat" and self._needs_copy(read):
                self.kernels.append(Kernel(lead.name, "copy", 2 * self._size(read.tensor, form)))
        if self._is_free(lead):
            return
        leaves = written is None and any(r.reader.role == "output" for r in self.flow.reads[result])
        taken = [(result, written)] if lead.kind in ("Slice", "Gather") else operands
        moved = sum(self._size(*each) for each in taken) + self._size(result, _FP32 if leaves else written)
        self.kernels.append(Kernel(lead.name, lead.role, moved, tuple(group), int8, written is not None))

    def _deliver(self, read: Read, form: Hashable) -> bool:
        """Add the reformats that take a tensor through its pair to `form`. Returns False if none."""
        stored, scale = self._stored.get(read.tensor), self.fusion.scales.get(read)
        if read.reader.role == "output" and scale is None:
            return False
        steps = [(old, new) for old, new in ((stored, scale), (scale, form)) if old != new]
        for old, new in steps:
            if (read.tensor, old, new) not in self._reformatted:
                self._reformatted.add((read.tensor, old, new))
                kinds = ("copy", "quantize") if old in _FLOAT else ("dequantize", "requantize")
                moved = self._size(read.tensor, old) + self._size(read.tensor, new)
                self.kernels.append(Kernel(read.reader.name, kinds[new not in _FLOAT], moved))
        return bool(steps)

    def _needs_copy(self, read: Read) -> bool:
        """A kernel writes straight into a Concat's buffer, if only Convs read that result besides."""
        maker, scales = self.flow.makers.get(read.tensor), self.fusion.scales
        if maker is not None and maker.role == "move" and maker.kind != "MaxPool":
            return True
        others = (other for other in self.flow.reads[read.tensor] if other is not read)
        return any(other.reader.kind != "Conv" and scales.get(other) == scales.get(read) for other in others)

    def _is_free(self, op: Op) -> bool:
        flow, source = self.flow, op.reads[0].tensor
        if op.kind in RESHAPES:  # A Conv's result has to leave its vectorized layout first.
            maker = flow.makers.get(source)
            while maker is not None and maker.role == "pointwise":
                maker = flow.makers.get(maker.reads[0].tensor)
            vectorized = maker is not None and maker.kind == "Conv" and math.prod(flow.shape(source)[2:]) > 1
            return op.kind == "Identity" or not vectorized
        if op.kind == "Slice":
            return flow.shape(source)[2:] == flow.shape(op.result)[2:]
        if op.kind == "Pad":
            return all(read.reader.kind == "Conv" for read in flow.reads[op.result])
        return op.kind in ("Concat", "Output")

    def _size(self, tensor: str, form: Hashable) -> int:
        shape = self.flow.shape(tensor)
        width = 4 if form == _FP32 else 2 if form is _FP16 else 1
        if len(shape) != 4 or width == 4 or tensor not in self.flow.body:
            return width * math.prod(shape)
        vector = _INT8_VECTOR if width == 1 else _FP16_VECTOR
        if shape[1] <= _IMAGE_CHANNELS:
            vector = self.rules.image_vector if width == 1 else _IMAGE_CHANNELS
        return width * shape[0] * math.ceil(shape[1] / vector) * vector * shape[2] * shape[3]
