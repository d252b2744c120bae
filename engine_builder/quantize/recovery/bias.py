"""Bias correction: rounding shifts the mean of each output channel, and the bias can shift it back."""

from collections.abc import Iterable

import numpy as np

from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import input_channel_axis
from engine_builder.ir.run import Runner
from engine_builder.normalize.passes.affine import has_constant_parameters
from engine_builder.quantize.calibration.statistics import by_channel
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.recovery.noise import grouped_weights
from quantrt.tensors import Array, Tensors

# Over fewer places in a sample, the mean of an input's rounding errors is itself mostly noise.
_MIN_PLACES = 16


def bias_offsets(model: FloatModel, plan: Plan, samples: Iterable[Tensors]) -> dict[str, Array]:
    """Compute each layer's mean float output minus its mean INT8 output, on float inputs."""
    layers = [
        node
        for node in model.graph.nodes
        if (entry := plan.activations.get(Edge(node.name, 0)))
        and (weights := plan.weights.get(Edge(node.name, 1)))
        and (entry.origin, weights.origin) != ("trained", "trained")
        and node.op != "ConvTranspose"
        and has_constant_parameters(node)
    ]
    if not layers:
        return {}
    run = Runner(model.graph, [layer.inputs[0].name for layer in layers], fast=True)
    means: dict[str, list[Array]] = {layer.name: [] for layer in layers}
    for tensors in map(run, samples):
        for layer in layers:
            rows = by_channel(tensors[layer.inputs[0].name], input_channel_axis(layer))
            entry, exact = plan.activations[Edge(layer.name, 0)], rows.mean(axis=1)
            rounded = exact
            if rows.shape[1] >= _MIN_PLACES:
                rounded = entry.rounded(rows).mean(axis=1)
            # The source rounded in the same way, and its biases were trained to that.
            means[layer.name].append(np.array([rounded if entry.origin == "trained" else exact, rounded]))
    offsets = {}
    for layer in layers:
        weights = layer.inputs[1].values
        variants = (weights, plan.weights[Edge(layer.name, 1)].rounded(weights))
        sums = [grouped_weights(layer, variant).sum(axis=3, dtype=np.float64) for variant in variants]
        inputs = np.mean(means[layer.name], axis=0).reshape(2, len(sums[0]), -1, 1)
        offsets[layer.name] = (sums[0] @ inputs[0] - sums[1] @ inputs[1]).ravel() * layer.attrs.get(
            "alpha", 1
        )
    return offsets
