"""The quantization plan: a scale for every placed Q/DQ pair."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.float_model import Edge, FloatModel, Grid
from engine_builder.quantize.calibration.methods import choose_range, squared_error
from engine_builder.quantize.calibration.statistics import Statistics, TensorStatistics
from engine_builder.quantize.placement import NO_RANGE, Placement
from engine_builder.quantize.sharing import ScaleGroups
from engine_builder.quantize.weights import WeightScales, weight_scales
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.options import Method
from quantrt.tensors import Array

Origin = Literal["trained", "recentred", "frozen", "measured", "merged"]


@dataclass(frozen=True)
class ActivationScale:
    scale: float
    origin: Origin
    # The code that stands for 0. It is folded into biases, so the graph's own zero points stay 0.
    zero_point: int = 0

    @property
    def step(self) -> float:
        """The scale of the Q node. The largest value is 127 * `scale` with any zero point."""
        return (
            float(np.float32(self.scale * 127 / (127 - self.zero_point))) if self.zero_point else self.scale
        )

    def rounded(self, values: Array) -> Array:
        """Return `values` after quantizing and dequantizing them."""
        step = np.float32(self.step)
        return np.asarray(np.rint(values / step).clip(-128 - self.zero_point, 127 - self.zero_point) * step)


@dataclass(frozen=True)
class Plan:
    """The scales, rounded weights and bias corrections that turn a float graph into INT8."""

    activations: dict[Edge, ActivationScale] = field(default_factory=dict)
    weights: dict[Edge, WeightScales] = field(default_factory=dict)
    float_layers: dict[str, str] = field(default_factory=dict)
    bias_offsets: dict[str, Array] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        """Names of the nodes that have a Q/DQ pair on an input."""
        return list(dict.fromkeys(edge.node for edge in (*self.activations, *self.weights) if edge.node))

    def only(self, nodes: Collection[str]) -> "Plan":
        return Plan(
            {edge: entry for edge, entry in self.activations.items() if edge.node in nodes},
            {edge: entry for edge, entry in self.weights.items() if edge.node in nodes},
            bias_offsets={name: offsets for name, offsets in self.bias_offsets.items() if name in nodes},
        )


def edge_tensors(graph: gs.Graph) -> dict[Edge, gs.Tensor]:
    tensors = {Edge(node.name, slot): t for node in graph.nodes for slot, t in enumerate(node.inputs)}
    return tensors | {Edge.output(position): tensor for position, tensor in enumerate(graph.outputs)}


def needs_measuring(grid: Grid | None) -> bool:
    """Return whether a tensor needs calibration, or can keep the source's scale."""
    return grid is None or not grid.fits_int8 or grid.averaged


def make_plan(model: FloatModel, placement: Placement, statistics: Statistics | None, method: Method) -> Plan:
    tensors, nodes = edge_tensors(model.graph), {node.name: node for node in model.graph.nodes}
    if statistics is None:
        _refuse_to_invent_scales(model, placement)
    activations = {
        edge: _scale(model.grids.get(edge), (statistics or {}).get(tensors[edge].name), method)
        for edge in placement.activations
    }
    _share_scales(model.graph, tensors, activations)
    weights = {
        edge: weight_scales(nodes[edge.node], edge.slot, model.weight_steps.get(edge))
        for edge in placement.weights
    }
    return Plan(activations, weights, placement.float_layers)


def _refuse_to_invent_scales(model: FloatModel, placement: Placement) -> None:
    unknown = {
        grid.origin: grid for grid in map(model.grids.get, placement.activations) if grid and not grid.step
    }
    if unknown:
        first = next(iter(unknown.values()))
        cause = "it is computed at run time" if first.run_time else "it is zero or not finite"
        raise InputError(
            f"Cannot fix the scale of '{first.origin}': {cause}. TensorRT needs constant, positive scales, "
            f"and this model lacks them at {count(len(unknown), 'node')}.\n"
            "Pass --calib with typical inputs, and each scale will be measured and frozen."
        )
    lacking = NO_RANGE in placement.float_layers.values() or (placement.float_layers and not model.grids)
    if lacking and not placement.activations and not placement.weights:
        raise InputError(
            "INT8 needs a range for each layer's input. No layer of this model has one, "
            "and scales are never invented.\n"
            "Pass --calib with typical inputs, or build with --precision fp16."
        )


def _scale(grid: Grid | None, statistics: TensorStatistics | None, method: Method) -> ActivationScale:
    if grid is not None and grid.scale is not None and (statistics is None or not needs_measuring(grid)):
        return ActivationScale(
            grid.scale, "merged" if grid.merged else "trained" if grid.fits_int8 else "recentred"
        )
    assert statistics is not None
    if grid is not None and grid.run_time and method is Method.MINMAX:
        measured = statistics.histogram().peak  # One outlier must not set a frozen scale.
    else:
        measured = choose_range(statistics, method)
    # A tensor that was zero throughout is zero under any scale.
    scale = float(np.float32(max(measured / 127, 1e-30) if measured else (grid and grid.scale) or 1))
    if grid is None or grid.averaged:
        return ActivationScale(scale, "measured")
    if grid.step is None or grid.scale is None:
        return ActivationScale(scale, "frozen")
    # Values often stay within 127 of the source's steps, as with a reduced range; they then round as before.
    own, best = (
        squared_error(statistics.histogram(), 127 * np.array([grid.step, scale])) if measured else (0, 0)
    )
    covers = statistics.peak < 127.5 * grid.step or own <= 1.5 * best
    return ActivationScale(grid.step if covers else min(scale, grid.scale), "recentred")


def _share_scales(
    graph: gs.Graph, tensors: dict[Edge, gs.Tensor], scales: dict[Edge, ActivationScale]
) -> None:
    """Give each scale group one scale, so that no reformat is needed inside it. Trained scales stay."""
    sharing, groups = ScaleGroups(graph), defaultdict[str, list[Edge]](list)
    for edge in scales:
        groups[sharing.of(tensors[edge].name)].append(edge)
    for edges in groups.values():
        widest = max(scales[edge].scale for edge in edges)
        trained = {tensors[edge].name: scales[edge] for edge in edges if scales[edge].origin == "trained"}
        for edge in edges:
            own = scales[edge]
            if own.origin == "measured" and tensors[edge].name in trained:
                scales[edge] = replace(own, scale=trained[tensors[edge].name].scale)
            elif own.origin != "trained" and own.scale != widest:
                scales[edge] = replace(
                    own, scale=widest, origin="merged" if own.origin == "recentred" else own.origin
                )
