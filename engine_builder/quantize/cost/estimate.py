"""One number to compare two placements by. It ranks them, and is no prediction of milliseconds."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from engine_builder.ir.float_model import Edge
from engine_builder.quantize.cost.dataflow import Dataflow, Op, Pairs, Read
from engine_builder.quantize.cost.fusion import Fusion
from engine_builder.quantize.cost.kernels import Kernel, predict_kernels
from engine_builder.quantize.cost.rules import Rules

# Times are counted in the bytes that a GPU moves meanwhile. Orin and A100 both do about 100 FP16
# multiply-adds per byte, and a launch is shared by the images of a small batch.
_MULTIPLY_ADDS_PER_BYTE = 100
_LAUNCH_BYTES = 100_000
# A placement must be good whether or not the unconfirmed fusions happen. Splitting a kernel by hand is
# a certain loss where TensorRT would have fused it, so the best case weighs more.
_BEST_CASE_WEIGHT = 0.7
# A change is felt only by the operators around it. Looking no further keeps placement linear in time.
_WINDOW = 32


class Estimate(NamedTuple):
    time: float
    kernels: int  # In the best case.
    bytes: int  # With the confirmed fusions only.

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.time - other.time, self.kernels - other.kernels, self.bytes - other.bytes)


def estimate(flow: Dataflow, pairs: Pairs, rules: Rules, outside: Mapping[Read, Hashable] = {}) -> Estimate:
    sure, best = (predict_kernels(flow, pairs, each, outside) for each in (rules, rules.best_case()))
    time = (1 - _BEST_CASE_WEIGHT) * sum(map(_time, sure)) + _BEST_CASE_WEIGHT * sum(map(_time, best))
    return Estimate(time, len(best), sum(kernel.bytes for kernel in sure))


def _time(kernel: Kernel) -> float:
    work = sum(op.multiply_adds for op in kernel.ops) / _MULTIPLY_ADDS_PER_BYTE
    return _LAUNCH_BYTES + max(kernel.bytes, work / 2 if kernel.int8 else work)


class LocalEstimator:
    """Estimates what removing a few pairs changes, from the operators around them."""

    def __init__(self, flow: Dataflow, pairs: Pairs, rules: Rules) -> None:
        self._flow, self._rules, self.pairs = flow, rules, dict(pairs)
        self._scales = Fusion(flow, pairs, rules).scales
        self._order = {op: index for index, op in enumerate(flow.ops)}
        self._named = {op.name: op for op in flow.ops}

    def change_without(self, edges: Iterable[Edge]) -> Estimate:
        removed = {edge: self.pairs[edge] for edge in edges if edge in self.pairs}
        window = self._around([self._named[edge.node] for edge in removed])
        flow = replace(self._flow, ops=sorted(window, key=self._order.__getitem__))
        leaving = (read for op in window for read in flow.reads[op.result] if read.reader not in window)
        outside = {read: self._scales[read] for read in leaving if read in self._scales}
        before = estimate(flow, self.pairs, self._rules, outside)
        self.remove(removed)
        after = estimate(flow, self.pairs, self._rules, outside)
        self.pairs.update(removed)
        return after.minus(before)

    def remove(self, edges: Iterable[Edge]) -> None:
        for edge in edges:
            self.pairs.pop(edge, None)

    def _around(self, ops: list[Op]) -> set[Op]:
        flow, queue, seen = self._flow, list(ops), set(ops)
        for op in queue:
            if len(seen) >= _WINDOW:
                break
            makers = [flow.makers[read.tensor] for read in op.reads if read.tensor in flow.makers]
            tensors = (op.result, *(read.tensor for read in op.reads))
            for other in (*makers, *(read.reader for name in tensors for read in flow.reads[name][:_WINDOW])):
                if other not in seen:
                    seen.add(other)
                    queue.append(other)
        return seen
