"""Operators between layers that keep the data in INT8 if their inputs get Q/DQ pairs.

Without those pairs, the layer before them writes float and the layer after them needs a reformat.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from engine_builder.ir.float_model import Edge
from engine_builder.quantize.cost.dataflow import ARITHMETIC, Dataflow, Op, Read
from engine_builder.quantize.cost.fusion import Fusion
from engine_builder.quantize.cost.rules import Rules


@dataclass(frozen=True, eq=False)
class Link:
    """A residual Add, a gating Mul, an average pool, or an activation that its Conv does not absorb."""

    reads: tuple[Read, ...]
    last: Op
    # The Conv that absorbs this Add. Only the skip input then gets a pair.
    host: Op | None = None
    # The depthwise Conv that this activation follows.
    depthwise: Op | None = None

    @property
    def edges(self) -> list[Edge]:
        return [read.edge for read in self.reads]


def find_links(flow: Dataflow, rules: Rules) -> list[Link]:
    """Find every link, whether or not the layers around it will be INT8."""
    links = []
    origins: dict[str, str] = {}  # The result of an activation -> its input.
    for op in flow.ops:
        sources = {origins.get(read.tensor, read.tensor) for read in op.reads}
        if op.role == "pointwise" and len(sources) == 1:
            origins[op.result] = sources.pop()
        elif op.kind in ("Add", "Mul") and len(sources) == 2:
            links.append(_join(flow, op))
        elif op.role == "average" and _pools_space(flow, op):
            links.append(Link(tuple(op.reads[:1]), op))
    layers = [Edge(op.name, slot) for op in flow.ops if op.role == "layer" for slot in (0, 1)]
    pairs = dict.fromkeys([*layers, *(edge for link in links for edge in link.edges)], "int8")
    for group in Fusion(flow, pairs, rules).groups:
        inside = {op.result for op in group}
        reads = tuple(read for op in group for read in op.reads if read.tensor not in inside)
        maker = flow.makers.get(reads[0].tensor)
        alone = len({read.tensor for read in reads}) == 1 and not any(op.per_channel for op in group)
        if group[0].role == "pointwise" and alone and maker is not None and maker.depthwise:
            links.append(Link(reads, group[-1], depthwise=maker))
    return links


def _join(flow: Dataflow, op: Op) -> Link:
    hosts = []
    if op.kind == "Add" and len({flow.shape(read.tensor) for read in op.reads}) == 1:
        hosts = [(conv, read) for read in op.reads if (conv := _conv_just_before(flow, read.tensor))]
    if not hosts:
        return Link(tuple(op.reads), op)
    # Of two Convs, the shortcut is the one that shares its input with the block's first layer.
    host, branch = min(hosts, key=lambda pair: len(flow.reads[pair[0].reads[0].tensor]))
    return Link(tuple(read for read in op.reads if read is not branch), op, host)


def _conv_just_before(flow: Dataflow, tensor: str) -> Op | None:
    while (maker := flow.makers.get(tensor)) is not None and len(flow.reads[tensor]) == 1:
        if maker.kind not in ARITHMETIC or len(maker.reads) > 1:
            return maker if maker.kind == "Conv" and not maker.depthwise else None
        tensor = maker.reads[0].tensor
    return None


def _pools_space(flow: Dataflow, op: Op) -> bool:
    before, after = flow.shape(op.reads[0].tensor), flow.shape(op.result)
    return op.kind != "ReduceMean" or (
        len(before) > 3 and before[:2] == after[:2] and math.prod(after[2:]) == 1
    )


def connect(flow: Dataflow, links: Iterable[Link], int8_layers: Collection[str]) -> list[Link]:
    """Keep the links that lie on a path from an INT8 Conv to an INT8 layer."""
    ending_at = {link.last: link for link in links}
    written: set[str] = set()  # Tensors that can be written in INT8, or are quantized anyway.
    for op in flow.ops:
        link = ending_at.get(op)
        conv = (link.host or link.depthwise) if link else None
        if conv is not None:
            possible = conv.name in int8_layers
        elif op.role == "layer":
            possible = op.kind == "Conv" and op.name in int8_layers
        else:
            passes_on = link is not None or op.role in ("move", "pointwise")
            possible = passes_on and any(read.tensor in written for read in op.reads)
        if possible:
            written.add(op.result)
    wanted: set[str] = set()
    kept = []
    for op in reversed(flow.ops):
        link = ending_at.get(op)
        if op.role == "layer" and op.name in int8_layers:
            wanted.update(read.tensor for read in op.reads)
        elif op.result not in wanted:
            continue
        elif link is not None and op.result in written:
            kept.append(link)
            wanted.update(read.tensor for read in link.reads)
        elif link is None and op.role in ("move", "pointwise"):
            wanted.update(read.tensor for read in op.reads)
    return kept[::-1]
