"""Step sizes chosen by the error that they cause in the layers' outputs, rather than in the tensor itself.

A depthwise Conv needs fine steps for its narrow channels. Most other layers lose more by clipping, since
the rare large activations are those that mark an object.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.float_model import Edge
from engine_builder.quantize.calibration.statistics import Statistics, TensorStatistics
from engine_builder.quantize.plan import Plan, edge_tensors
from engine_builder.quantize.recovery.noise import LayerNoise, layer_noises
from engine_builder.quantize.sharing import ScaleGroups
from quantrt.tensors import Array

_SHARES_OF_THE_PEAK = 2 ** -np.linspace(0, 4, 33)
# Clipping errors all have one sign, so they add up where rounding errors cancel.
_CLIP_COST = 3


def fit_ranges(graph: gs.Graph, plan: Plan, statistics: Statistics) -> Plan:
    """Replace each calibrated scale by the one with the least predicted noise in its readers."""
    noises = layer_noises(graph, plan, statistics)
    tensors, sharing, groups = edge_tensors(graph), ScaleGroups(graph), defaultdict[str, list[Edge]](list)
    for edge in plan.activations:
        groups[sharing.of(tensors[edge].name)].append(edge)
    activations = dict(plan.activations)
    for edges in groups.values():
        observed = [statistics[tensors[edge].name] for edge in edges]
        peak = max(own.histogram().peak for own in observed)
        if peak < 1e-20 or any(plan.activations[edge].origin != "measured" for edge in edges):
            continue
        ranges = peak * _SHARES_OF_THE_PEAK
        errors = [
            _errors(own, noises.get(edge.node) if edge.slot == 0 else None, ranges)
            for edge, own in zip(edges, observed, strict=True)
        ]
        scale = float(np.float32(ranges[np.sum(errors, axis=0).argmin()] / 127))
        activations |= {edge: replace(activations[edge], scale=scale) for edge in edges}
    return replace(plan, activations=activations)


def _errors(statistics: TensorStatistics, noise: LayerNoise | None, ranges: Array) -> Array:
    """Predict the reader's noise over signal for each of `ranges`."""
    histogram, power = statistics.histogram(), statistics.channel_power
    importance = noise.importance if noise else np.full(power.size, 1 / max(power.sum(), 1e-30))
    rounding = np.minimum((ranges[:, None] / 127) ** 2 / 12, power) @ importance
    used = np.flatnonzero(histogram.counts)
    clipped = np.maximum(histogram.centres[used] - ranges[:, None], 0) ** 2 @ histogram.counts[used]
    clipped *= power.size / max(histogram.counts.sum(), 1)
    # The histogram pools the channels, so its tail is attributed to those whose peaks reach it.
    excess = np.maximum(statistics.channel_peaks - ranges[:, None], 0) ** 2
    return np.asarray(rounding + _CLIP_COST * clipped * (excess @ importance) / (excess.sum(axis=1) + 1e-30))
