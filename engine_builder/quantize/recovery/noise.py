"""The noise that rounding adds to a layer's output, predicted from its weights and its input's statistics."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.float_model import Edge
from engine_builder.quantize.calibration.statistics import Statistics
from engine_builder.quantize.plan import Plan
from quantrt.tensors import Array


def input_channels(layer: gs.Node) -> int:
    """Count the channels that a layer's constant weights sum over. 0 for any other node."""
    if layer.op not in ("Conv", "Gemm", "MatMul") or not isinstance(layer.inputs[1], gs.Constant):
        return 0
    shape = layer.inputs[1].shape
    if layer.op == "Conv":
        return int(shape[1] * layer.attrs.get("group", 1))
    plain = len(shape) == 2 and not layer.attrs.get("transA")
    return int(shape[1 if layer.attrs.get("transB") else 0]) if plain else 0


def grouped_weights(layer: gs.Node, weights: Array) -> Array:
    """A view of a layer's weights as [groups, outputs per group, inputs per group, taps]."""
    if layer.op == "Conv":
        groups = layer.attrs.get("group", 1)
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return (weights if layer.attrs.get("transB") else weights.T)[None, :, :, None]


class LayerNoise:
    """Noise over signal, averaged over the output channels, for uniform and independent errors."""

    def __init__(self, layer: gs.Node, channel_power: Array) -> None:
        weights = grouped_weights(layer, layer.inputs[1].values)
        groups, outputs, inputs, self._taps = weights.shape
        self._power, self._weights = channel_power, weights
        energy = np.einsum("goit,goit->goi", weights, weights)
        signal = (energy * channel_power.reshape(groups, 1, inputs)).sum(axis=2)
        self._per_output = 1 / np.maximum(signal, 1e-3 * np.median(signal) + 1e-30) / (groups * outputs)
        # The noise that a squared error of 1 in each input channel causes.
        self.importance: Array = np.einsum("goi,go->gi", energy, self._per_output).ravel()

    def of_input(self, steps: Array | float) -> float:
        # A channel below one step is lost, which costs no more than it holds.
        return float(self.importance @ np.minimum(np.square(steps) / 12, self._power))

    def of_weights(self, factors: Array) -> float:
        """With each input channel's weights multiplied by its factor."""
        groups, _, inputs, _ = self._weights.shape
        if inputs == 1:
            return 0.0
        factors, power = factors.reshape(groups, 1, inputs), self._power.reshape(groups, 1, inputs)
        steps = (np.abs(self._weights).max(axis=3) * factors).max(axis=2) / 127
        return float((steps**2 / 12 * self._taps * (power / factors**2).sum(axis=2) * self._per_output).sum())


def layer_noises(graph: gs.Graph, plan: Plan, statistics: Statistics) -> dict[str, LayerNoise]:
    """Model each INT8 layer whose input has statistics by channel."""
    return {
        node.name: LayerNoise(node, own.channel_power)
        for node in graph.nodes
        if Edge(node.name, 0) in plan.activations
        and Edge(node.name, 1) in plan.weights
        and (own := statistics.get(node.inputs[0].name)) is not None
        and own.peak
        and own.channel_peaks.size == input_channels(node)
    }
