"""Choosing the fewest layers to return to float."""

from collections.abc import Callable, Mapping, Sequence

import onnx_graphsurgeon as gs

from engine_builder.ir.operators import WEIGHTED
from quantrt.console import track

MAX_FLOAT_WORK_SHARE = 0.10
MAX_FLOAT_LAYER_SHARE = 0.15
# A layer is worth its conversions only if it causes this much of the error that is left.
_MIN_HARM_SHARE = 0.03
# One island at the end costs a single conversion, so it may be larger.
MAX_TRANSFORMER_WORK_SHARE = 0.15
_BOUNDARY = ""


def choose_float_layers(
    graph: gs.Graph, harms: Mapping[str, float], work: Mapping[str, int], in_float: set[str], excess: float
) -> list[str]:
    """Nodes to take out of INT8 until the share `excess` of all harm is gone, or the limits are reached.

    Each island of float costs two conversions on the GPU, so the neighbours of float layers come cheaper.
    """
    neighbours, chosen = _neighbours(graph), list[str]()
    transposed = {node.name for node in graph.nodes if node.op == "ConvTranspose"}  # Float in any case.
    work = {name: own for name, own in work.items() if name not in transposed}
    in_float, left = {*in_float, _BOUNDARY}, dict(harms)
    work_limit, layer_limit = MAX_FLOAT_WORK_SHARE * sum(work.values()), MAX_FLOAT_LAYER_SHARE * len(work)
    convs = {node.name for node in graph.nodes if node.op == "Conv"}
    enough = (1 - excess) * sum(harms.values())

    def cost(name: str) -> float:
        conversions = 1 if neighbours.get(name, set()) & in_float else 2
        return work.get(name, 0) / max(work_limit, 1) + conversions / max(layer_limit, 1)

    def within_limits(name: str) -> bool:
        layers = (in_float | {name}) & work.keys()
        few_convs = len(layers & convs) <= MAX_FLOAT_LAYER_SHARE * len(convs)
        return few_convs and len(layers) <= layer_limit and sum(map(work.__getitem__, layers)) <= work_limit

    while (total := sum(left.values())) > enough:
        harmful = [name for name, harm in left.items() if harm >= _MIN_HARM_SHARE * total]
        affordable = [name for name in harmful if name not in work or within_limits(name)]
        if not affordable:
            break
        chosen.append(max(affordable, key=lambda name: left[name] / cost(name)))
        in_float.add(chosen[-1])
        del left[chosen[-1]]
    return chosen


def transformer_head(graph: gs.Graph, work: Mapping[str, int]) -> list[str]:
    """The layers after the last Conv, if they hold attention and little of the work, as in DETR.

    Its error is spread over too many layers for any one of them to be chosen.
    """
    feeds_a_conv: set[str] = set()
    head = []
    for node in reversed(graph.nodes):
        if node.op == "Conv" or any(tensor.name in feeds_a_conv for tensor in node.outputs):
            feeds_a_conv.update(tensor.name for tensor in node.inputs if tensor.name)
        elif node.op in WEIGHTED:
            head.append(node)
    attends = any(node.op == "MatMul" and not isinstance(node.inputs[1], gs.Constant) for node in head)
    small = sum(work.get(node.name, 0) for node in head) <= MAX_TRANSFORMER_WORK_SHARE * sum(work.values())
    return [node.name for node in reversed(head)] if attends and small else []


def _neighbours(graph: gs.Graph) -> dict[str, set[str]]:
    """For each layer, the layers next to it. The graph's inputs and outputs count as one float layer."""
    latest = {tensor.name: {_BOUNDARY} for tensor in graph.inputs}
    neighbours: dict[str, set[str]] = {}
    for node in graph.nodes:
        sources = [latest.get(tensor.name, set()) for tensor in node.inputs]
        # A long run of residual Adds would otherwise make every layer in it a neighbour of all the others.
        before = set(sorted(set().union(*sources))[:16])
        if node.op in WEIGHTED:
            neighbours[node.name] = set(before)
            for name in before & neighbours.keys():
                neighbours[name].add(node.name)
        latest.update(
            dict.fromkeys((t.name for t in node.outputs), {node.name} if node.op in WEIGHTED else before)
        )
    for name in (
        set().union(*(latest.get(tensor.name, set()) for tensor in graph.outputs)) & neighbours.keys()
    ):
        neighbours[name].add(_BOUNDARY)
    return neighbours


_NEIGHBOURS = 4


def measure_harms(
    nodes: Sequence[str], distortion_of: Callable[[Sequence[str]], float], trials: int
) -> dict[str, float]:
    """With fewer `trials` than nodes, runs of nodes are tried together and the worst halved in turn."""
    count = len(nodes) if trials >= len(nodes) else max(trials // 3, 1)
    runs = [nodes[len(nodes) * index // count : len(nodes) * (index + 1) // count] for index in range(count)]
    measured = [(distortion_of(run), run) for run in track(runs, "Ranking the layers by their harm")]
    if count < len(nodes):
        for _ in track(range(trials - count), "Looking closer at the worst"):
            total, run = worst = max((entry for entry in measured if len(entry[1]) > 1), key=lambda e: e[0])
            first, second = run[: len(run) // 2], run[len(run) // 2 :]
            own = distortion_of(first)
            measured.remove(worst)
            # Harms add up well enough to steer the search, but not to clear a culprit's neighbours.
            rest = distortion_of(second) if len(run) <= _NEIGHBOURS else max(total - own, 0)
            measured += [(own, first), (rest, second)]
    return {name: total / len(run) for total, run in measured for name in run}
