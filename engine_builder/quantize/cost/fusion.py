"""Group operators into kernels, as TensorRT's builder does."""

from collections.abc import Hashable, Mapping

from engine_builder.ir.float_model import Edge
from engine_builder.ir.operators import CLAMPS
from engine_builder.quantize.cost.dataflow import ARITHMETIC, Dataflow, Op, Pairs, Read, attention_blocks
from engine_builder.quantize.cost.rules import ATTENTION_HEAD_SIZES, MAX_ATTENTION_TOKENS, Rules


def has_int8_kernel(flow: Dataflow, attention: list[Op]) -> bool:
    """Return whether TensorRT can run an attention block as one INT8 kernel."""
    queries, scores = flow.shape(attention[0].reads[0].tensor), flow.shape(attention[0].result)
    return any(size in ATTENTION_HEAD_SIZES for size in queries[-1:]) and all(
        tokens <= MAX_ATTENTION_TOKENS for tokens in scores[-2:]
    )


class Fusion:
    """The scale at which each input is read, and the operators that run together.

    If `flow.ops` is only part of a graph, `outside` gives the scales that the rest reads its results at.
    """

    def __init__(
        self, flow: Dataflow, pairs: Pairs, rules: Rules, outside: Mapping[Read, Hashable] = {}
    ) -> None:
        self.flow, self.pairs, self.rules = flow, pairs, rules
        self.scales = {read: pairs[read.edge] for op in flow.ops for read in op.reads if read.edge in pairs}
        self.scales.update(outside)
        # Operators that only move values, and do so in INT8.
        self.moves_int8: dict[Op, Hashable] = {}
        self._group_of: dict[Op, list[Op]] = {}
        self._propagate_scales()
        self._fuse_attention()
        layers = [op for op in reversed(flow.ops) if op.role == "layer" and op not in self._group_of]
        for layer in layers:
            self._fuse_bias_and_residual(layer)
        self._fuse_pointwise()
        for layer in layers:
            self._fuse_activation(layer)
            self._fuse_stem_pool(layer)
        self.groups = [self._group_of[op] for op in flow.ops if self._group_of[op][-1] is op]

    def is_int8(self, op: Op) -> bool:
        """Return whether `op` is a layer with both operands in INT8."""
        if op.role != "layer":
            return False
        quantized = {read.edge for read in op.reads if read in self.scales}
        return all(edge in quantized or edge in self.pairs for edge in (Edge(op.name, 0), Edge(op.name, 1)))

    def common_scale(self, reads: list[Read]) -> Hashable:
        """The scale that all of `reads` want, or None."""
        scales = {self.scales.get(read) for read in reads}
        return scales.pop() if len(scales) == 1 else None

    def _propagate_scales(self) -> None:
        """DQ moves forwards as far as it can, then Q backwards."""
        moves = [op for op in self.flow.ops if op.role == "move"]
        steps = [(op, op.reads, self.flow.reads[op.result]) for op in moves]
        steps += [(op, after, before) for op, before, after in reversed(steps)]
        for op, near, far in steps:
            if op not in self.moves_int8 and (scale := self.common_scale(near)) is not None:
                self.moves_int8[op] = scale
                for read in far:
                    self.scales.setdefault(read, scale)

    def _join(self, group: list[Op], ops: list[Op]) -> None:
        group += ops
        self._group_of.update(dict.fromkeys(ops, group))

    def _followers(self, op: Op) -> list[Op]:
        """The readers of a result. A pair ends a kernel, so then there are none."""
        reads = self.flow.reads[op.result]
        return [] if any(read in self.scales for read in reads) else [read.reader for read in reads]

    def _fuse_attention(self) -> None:
        for block in attention_blocks(self.flow):
            precisions = {self.is_int8(block[0]), self.is_int8(block[-1])}
            fuses = precisions == {False} or (precisions == {True} and has_int8_kernel(self.flow, block))
            if fuses and not any(op in self._group_of for op in block):
                self._join([], block)

    def _fuse_bias_and_residual(self, layer: Op) -> None:
        group: list[Op] = []
        self._join(group, [layer])
        while len(after := self._followers(group[-1])) == 1 and after[0].kind in ARITHMETIC:
            op = after[0]
            if op in self._group_of:
                return
            if len(op.reads) > 1:
                same_size = len({self.flow.shape(read.tensor) for read in op.reads}) == 1
                if op.kind == "Add" and same_size and not layer.depthwise:
                    self._join(group, [op])
                return
            self._join(group, [op])

    def _pointwise_after(self, op: Op) -> list[Op]:
        """The one pointwise group that takes all of `op`'s result, or an empty list."""
        followers, shape = self._followers(op), self.flow.shape(op.result)
        group = self._group_of.get(followers[0], []) if followers else []
        together = all(
            self._group_of.get(f) is group and self.flow.shape(f.result) == shape for f in followers
        )
        return group if group and group[0].role == "pointwise" and together else []

    def _fuse_pointwise(self) -> None:
        for op in reversed(self.flow.ops):
            if op not in self._group_of:
                self._group_of[op] = self._pointwise_after(op) if op.role == "pointwise" else []
                self._group_of[op].insert(0, op)

    def _fuse_activation(self, layer: Op) -> None:
        group = self._group_of[layer]
        activation = self._pointwise_after(group[-1])
        inside = {op.result for op in (*group, *activation)}
        one_input = all(not op.per_channel and {r.tensor for r in op.reads} <= inside for op in activation)
        if self.is_int8(layer) and any(op.kind not in CLAMPS for op in activation):
            confirmed = one_input and not layer.depthwise
            fuses = self.rules.fuses_activations and (confirmed or self.rules.optimistic)
        else:
            fuses = one_input or self.rules.optimistic
        if fuses:
            self._join(group, activation)

    def _fuse_stem_pool(self, layer: Op) -> None:
        group = self._group_of[layer]
        after = [read.reader for read in self.flow.reads[group[-1].result]]
        is_stem = layer.weights[1:] == (3, 7, 7) and [op.kind for op in after] == ["MaxPool"]
        if is_stem and self.is_int8(layer) and after[0] in self.moves_int8:
            self._join(group, after)
