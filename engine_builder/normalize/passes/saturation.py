"""Remove the source quantizers' saturation clamps where they have little effect.

Even a Clip that never clips stops TensorRT from fusing a Conv with the following Add or activation.
"""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, bypass, tidy
from engine_builder.ir.float_model import EVERYTHING, FloatModel, Grid
from engine_builder.ir.fold import remove_identities
from engine_builder.ir.run import RunError, Runner, noise_feeds
from engine_builder.normalize.passes.clamps import clamp_limits, set_limits
from quantrt.tensors import Array, Tensors


def drop_idle_saturations(model: FloatModel, samples: Iterable[Tensors] | None) -> list[str]:
    """Remove limits whose clipping error is below the rounding error. Lossy. Mutates `model`.

    Without data it measures on noise, and removes only full symmetric ranges, which cannot be hiding an
    activation function.
    """
    graph = model.graph
    nodes = [
        n
        for n in graph.nodes
        if n.name in model.saturations and _may_go(n, model.saturations[n.name], samples)
    ]
    if not nodes:
        return []
    try:
        cut_off = _mean_square_cut_off(graph, nodes, _noise(graph) if samples is None else samples)
    except RunError:  # The graph is checked later; until then its limits do no harm.
        return []
    editor, dropped = Editor(graph), []
    for node in nodes:
        grid = model.saturations[node.name]
        idle = cut_off[node.name] <= (grid.step or 0) ** 2 / 12
        if node.op == "Clip" and idle.any():
            low, high = np.where(idle, EVERYTHING, np.asarray(_limits(node))).tolist()
            set_limits(editor, node, (low, high))
        elif idle.all():
            bypass(graph, node)
        else:
            continue
        dropped.append(grid.origin)
    tidy(graph)
    remove_identities(graph)
    return dropped


def _may_go(node: gs.Node, grid: Grid, samples: object) -> bool:
    if samples is None:
        return node.op == "Clip" and grid.fits_int8 and min(-grid.low, grid.high) > 126.5 * (grid.step or 0)
    # A range from zero may stand in for ReLU6, and as one Clip it fuses as well as a Relu.
    return node.op in ("Min", "Max") or (node.op == "Clip" and grid.low != 0)


def _noise(graph: gs.Graph) -> list[Tensors]:
    plain = noise_feeds(graph)
    return [plain, {name: 4 * x - 2 if x.dtype.kind == "f" else x for name, x in plain.items()}]


def _limits(node: gs.Node) -> tuple[Array | float, Array | float]:
    if node.op == "Clip":
        return clamp_limits(node) or EVERYTHING
    return (node.inputs[1].values, np.inf) if node.op == "Max" else (-np.inf, node.inputs[1].values)


def _mean_square_cut_off(
    graph: gs.Graph, nodes: list[gs.Node], samples: Iterable[Tensors]
) -> dict[str, Array]:
    """Measure each node's mean squared clipping error at its lower and upper limit."""
    run = Runner(graph, [node.inputs[0].name for node in nodes])
    rows: dict[str, list[list[float]]] = {node.name: [] for node in nodes}
    for feeds in samples:
        tensors = run(feeds)
        for node in nodes:
            values, (low, high) = tensors[node.inputs[0].name], _limits(node)
            excess = [np.maximum(side, 0).ravel() for side in (low - values, values - high)]
            rows[node.name].append([float(side @ side) / max(values.size, 1) for side in excess])
        del tensors  # Before the next run, or two samples' tensors are held at once.
    return {name: np.mean(own, axis=0) for name, own in rows.items()}
