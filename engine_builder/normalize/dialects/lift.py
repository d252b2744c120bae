"""Convert a graph whose quantization is all Q/DQ to a FloatModel."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, optional_input, tidy, values_of
from engine_builder.ir.float_model import EVERYTHING, Edge, FloatModel, Grid
from engine_builder.ir.fold import fold_constants, remove_identities
from engine_builder.ir.operators import CLAMPS, averages, selected_inputs
from engine_builder.normalize.dialects.activations import lift_activations
from engine_builder.normalize.dialects.repair import is_quantization
from engine_builder.normalize.passes.clamps import clamp_limits, remove_redundant_clamps, value_bounds
from quantrt.errors import InputError
from quantrt.tensors import Array


def lift(graph: gs.Graph, steps: Mapping[str, Array]) -> FloatModel:
    """Convert a graph to a FloatModel, removing the rounding of activations. Mutates `graph`.

    Its constants must already be float, with their scales in `steps`.
    """
    model = FloatModel(graph)
    grids = lift_activations(model)
    left = next((node for node in graph.nodes if is_quantization(node)), None)
    if left is not None:
        raise InputError(
            f"Cannot normalize {left.op} '{left.name}': TensorRT has no such operator, and it has no exact "
            "Q/DQ form here. Build from the float model, or leave this node out of the quantization."
        )
    _key_by_edge(model, grids)
    for node in graph.nodes:
        for slot, tensor in enumerate(node.inputs):
            if tensor.name in steps:
                model.weight_steps[Edge(node.name, slot)] = steps[tensor.name]
    remove_redundant_clamps(model)
    remove_identities(graph)
    fold_constants(graph)
    return model


def _key_by_edge(model: FloatModel, grids: dict[str, Grid]) -> None:
    """Assign each grid to its consumers' edges, propagating through nodes that preserve the range."""
    bounds = value_bounds(model.graph)
    for node in model.graph.nodes:
        for slot, tensor in enumerate(node.inputs):
            if tensor.name in grids and node.op not in ("Shape", "Size"):
                model.grids[Edge(node.name, slot)] = grids[tensor.name]
        passed = _passed_on(node, grids)
        for output in node.outputs if node.op == "Split" else node.outputs[:1]:
            grid = grids.get(output.name, passed)
            if grid is not None:
                grids[output.name] = grid.within(bounds[output.name])
    for position, output in enumerate(model.graph.outputs):
        maker = output.inputs[0] if output.inputs else None
        name = maker.inputs[0].name if maker is not None and maker.op == "Identity" else output.name
        if name in grids:
            model.grids[Edge.output(position)] = grids[name]


def _passed_on(node: gs.Node, grids: dict[str, Grid]) -> Grid | None:
    fill = optional_input(node, 2)
    zero_pad = node.op == "Pad" and (fill is None or values_of(fill) == 0)
    sources = node.inputs[:1] if node.op in CLAMPS or zero_pad or averages(node) else selected_inputs(node)
    constants = [tensor.values for tensor in sources if isinstance(tensor, gs.Constant)]
    parts = [grids[tensor.name] for tensor in sources if tensor.name in grids]
    if not parts or len(parts) + len(constants) < len(sources):
        return None
    low, high = min(grid.low for grid in parts), max(grid.high for grid in parts)
    limits = clamp_limits(node) if node.op in CLAMPS else EVERYTHING
    if (
        limits is None
        or limits[0] > high
        or limits[1] < low
        or any(((c < low) | (c > high)).any() for c in constants)
    ):
        return None
    widest = max(parts, key=lambda grid: grid.scale or float("inf"))
    return replace(
        widest,
        low=low,
        high=high,
        inherited=True,
        averaged=averages(node) or any(grid.averaged for grid in parts),
        merged=any(grid.merged or grid.step != widest.step for grid in parts),
    )


def with_source_rounding(model: FloatModel, edges: Iterable[Edge]) -> gs.Graph:
    """Copy the float graph, with the source's rounding at those `edges` that had a constant scale."""
    graph = model.graph.copy()
    editor, nodes = Editor(graph), {node.name: node for node in graph.nodes}
    for edge in edges:
        grid = model.grids[edge]
        if grid.step is None or grid.inherited or grid.merged:
            continue
        if edge.node in nodes:
            tensor = nodes[edge.node].inputs[edge.slot]
        elif not edge.node and graph.outputs[edge.slot].dtype == np.float32:
            tensor = graph.outputs[edge.slot]
        else:
            continue
        step = editor.constant(f"{tensor.name}/step", grid.step, np.float32)
        counted = editor.add(
            "Round", f"{tensor.name}/Round", [editor.add("Div", f"{tensor.name}/Div", [tensor, step])]
        )
        rounded = editor.add("Mul", f"{tensor.name}/Mul", [counted, step])
        if edge.node:
            nodes[edge.node].inputs[edge.slot] = rounded
        else:
            rounded.name, tensor.name = tensor.name, rounded.name
            graph.outputs[edge.slot] = rounded
    tidy(graph)
    return graph
