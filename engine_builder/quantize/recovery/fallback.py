"""Per-layer quantization sensitivity, and the choice of layers that fall back to float."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.operators import WEIGHTED
from quantrt.console import track, working

MAX_FLOAT_WORK_SHARE = 0.10
MAX_FLOAT_LAYER_SHARE = 0.15
# A layer is worth its conversions only if it causes this much of the error that is left.
_MIN_ERROR_SHARE = 0.03
# One island at the end costs a single conversion, so it may be larger.
MAX_TRANSFORMER_WORK_SHARE = 0.15
_BOUNDARY = ""
_CLEAR_SHARE = 0.75


def choose_float_layers(
    graph: gs.Graph, harms: Mapping[str, float], work: Mapping[str, int], in_float: set[str], excess: float
) -> list[str]:
    """Choose nodes to run in float until the share `excess` of the error is gone, or a limit is hit.

    `harms` is each node's sensitivity. Each island of float costs two reformats on the GPU,
    so the neighbours of float layers are cheaper.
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
        sensitive = [name for name, error in left.items() if error >= _MIN_ERROR_SHARE * total]
        affordable = [name for name in sensitive if name not in work or within_limits(name)]
        if not affordable:
            break
        chosen.append(max(affordable, key=lambda name: left[name] / cost(name)))
        in_float.add(chosen[-1])
        del left[chosen[-1]]
    return chosen


def transformer_head(graph: gs.Graph, work: Mapping[str, int]) -> list[str]:
    """Find the layers after the last Conv, if they hold attention and little of the work, as in DETR.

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


def measure_sensitivity(
    nodes: Sequence[str],
    distortion_of: Callable[[Sequence[str]], float],
    trials: int,
    expected: Mapping[str, float] | None = None,
) -> dict[str, float]:
    """Measure the distortion that quantizing each node alone causes.

    With fewer `trials` than nodes, it measures groups of neighbours and bisects the worst. A group's result
    is shared out in proportion to the noise that is `expected` of each node (default: equal).
    """
    weights = {name: max(expected[name], 1e-30) if expected else 1.0 for name in nodes}
    count = len(nodes) if trials >= len(nodes) else max(trials // 3, 1)
    runs = [nodes[len(nodes) * index // count : len(nodes) * (index + 1) // count] for index in range(count)]
    measured = [(distortion_of(run), run) for run in track(runs, "Measuring layer sensitivity")]
    spent = count
    with working("Bisecting the most sensitive layers") if count < len(nodes) else nullcontext():
        while spent < trials and (groups := [entry for entry in measured if len(entry[1]) > 1]):
            total, run = worst = max(groups, key=lambda entry: entry[0])
            ranked = sorted(run, key=lambda name: -weights[name])
            shares = np.cumsum([weights[name] for name in ranked])
            half = min(int(np.searchsorted(shares, shares[-1] / 2)) + 1, len(run) - 1)
            own = distortion_of(ranked[:half])
            # Sensitivities add up only roughly, so a small difference of two large ones is measured.
            unclear = own > _CLEAR_SHARE * total
            rest = distortion_of(ranked[half:]) if unclear else total - own
            spent += 1 + unclear
            measured.remove(worst)
            measured += [(own, ranked[:half]), (rest, ranked[half:])]
    return {
        name: total * weights[name] / whole
        for total, run in measured
        for whole in [sum(weights[name] for name in run)]
        for name in run
    }
