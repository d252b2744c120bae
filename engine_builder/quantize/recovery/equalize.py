"""Channel equalization: a few wide channels otherwise leave the rest with a handful of INT8 steps."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, is_output, producer, sole_consumer, tidy
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import AVERAGE_POOLS, input_channel_axis
from engine_builder.normalize.passes.affine import has_constant_parameters, scale_outputs
from engine_builder.quantize.calibration.statistics import Statistics, TensorStatistics
from engine_builder.quantize.plan import Plan
from quantrt.tensors import Array

# f(t * x) = t * f(x) for each channel and every t above zero.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "MaxPool", *AVERAGE_POOLS)
_STRENGTHS = (0.5, 0.75, 1.0)
_MAX_RATIO = 1e4


@dataclass(frozen=True, eq=False)
class Equalization:
    """Divide the channels of `tensor` by `factors`, and multiply the weights of `layers` by them."""

    tensor: str
    layers: list[str]
    factors: Array
    noise_before: float  # Predicted, as a share of the layers' output power.
    noise_after: float
    requantizes: bool  # It changes integer weights that the source had trained.
    folds_into: str | None  # The layer whose weights can do the division. Else it takes a Mul.


def find_equalizations(model: FloatModel, plan: Plan, statistics: Statistics) -> list[Equalization]:
    """Find the best equalization for each INT8 layer input whose scale was not trained."""
    readers: dict[str, list[gs.Node]] = {}
    for node in model.graph.nodes:
        entry = plan.activations.get(Edge(node.name, 0))
        if entry and entry.origin != "trained" and Edge(node.name, 1) in plan.weights:
            channels, tensor = _input_channels(node), node.inputs[0].name
            if channels > 1 and tensor in statistics and statistics[tensor].channel_peaks.size == channels:
                readers.setdefault(tensor, []).append(node)
    found = []
    for tensor, layers in readers.items():
        if statistics[tensor].peak and len({input_channel_axis(layer) for layer in layers}) == 1:
            found.append(_best_for(model, plan, layers, statistics[tensor]))
    return found


def _input_channels(layer: gs.Node) -> int:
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


def _best_for(
    model: FloatModel, plan: Plan, layers: list[gs.Node], statistics: TensorStatistics
) -> Equalization:
    # The more seldom a channel nears its peak, the further new data may take it.
    peaks = statistics.channel_peaks / np.maximum(statistics.channel_steadiness, 1e-6)
    peaks = np.where(peaks > 0, peaks, np.inf).clip(statistics.peak / _MAX_RATIO, statistics.peak)
    sizes = np.max([_relative_weight_sizes(layer) for layer in layers], axis=0)

    def noise(factors: Array, moved: bool) -> float:
        kept = [not moved and plan.weights[Edge(layer.name, 1)].origin == "trained" for layer in layers]
        return sum(
            _noise(*pair, factors, peaks, statistics.channel_power) for pair in zip(layers, kept, strict=True)
        )

    candidates = [peaks**strength / sizes ** (1 - strength) for strength in _STRENGTHS]
    noises = [noise(factors, True) for factors in candidates]
    factors = candidates[int(np.argmin(noises))]
    factors = factors * (peaks / factors).max() / peaks.max()  # The tensor keeps its range.
    tensor, names = layers[0].inputs[0], [layer.name for layer in layers]
    source = _foldable_source(model.graph, tensor) if len(tensor.outputs) == len(layers) else None
    same_axis = source is not None and (source.op == "Gemm" or layers[0].op == "Conv")
    before = noise(np.ones_like(peaks), False)
    requantizes = any(
        plan.weights[Edge(layer.name, 1)].origin == "trained"
        and grouped_weights(layer, layer.inputs[1].values).shape[2] > 1
        for layer in layers
    )
    return Equalization(
        tensor.name,
        names,
        factors,
        before,
        min(noises),
        requantizes,
        source.name if source and same_axis else None,
    )


def _relative_weight_sizes(layer: gs.Node) -> Array:
    """For each input channel, its largest weight as a share of the largest of the same output channel."""
    sizes = np.abs(grouped_weights(layer, layer.inputs[1].values)).max(axis=3)
    shares = sizes / np.maximum(sizes.max(axis=2, keepdims=True), 1e-30)
    return np.asarray(np.maximum(shares.max(axis=1).ravel(), 1e-3))


def _noise(layer: gs.Node, exact_weights: bool, factors: Array, peaks: Array, power: Array) -> float:
    """Estimate the mean noise-to-signal ratio of the output channels, assuming independent errors."""
    weights = grouped_weights(layer, layer.inputs[1].values)
    groups, _, inputs, taps = weights.shape
    step = (peaks / factors).max() / 127
    factors, power = factors.reshape(groups, 1, inputs), power.reshape(groups, 1, inputs)
    energy = np.einsum("goit,goit->goi", weights, weights)
    # A channel below one step is lost, which costs no more than it holds.
    noise = (energy * np.minimum((step * factors) ** 2 / 12, power)).sum(axis=2)
    if not exact_weights and inputs > 1:
        weight_steps = (np.abs(weights).max(axis=3) * factors).max(axis=2) / 127
        noise += weight_steps**2 / 12 * taps * (power / factors**2).sum(axis=2)
    signal = (energy * power).sum(axis=2)
    return float(np.mean(noise / np.maximum(signal, 1e-3 * np.median(signal) + 1e-30)))


def _foldable_source(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    if is_output(graph, tensor):
        return None
    while (maker := producer(tensor)) is not None and maker.op in _HOMOGENEOUS:
        tensor = maker.inputs[0]
        if sole_consumer(graph, tensor) is None:
            return None
    return maker if maker is not None and has_constant_parameters(maker) else None


def equalize(model: FloatModel, equalizations: list[Equalization]) -> list[str]:
    """x -> x / factors, weights -> weights * factors. Exact. Returns the tensors whose values changed."""
    editor, nodes, changed = Editor(model.graph), {node.name: node for node in model.graph.nodes}, []
    for each in equalizations:
        layers = [nodes[name] for name in each.layers]
        if each.folds_into is not None:
            scale_outputs(model, editor, nodes[each.folds_into], 1 / each.factors)
            tensor = layers[0].inputs[0]
            changed.append(tensor.name)
            while (maker := tensor.inputs[0]).name != each.folds_into:
                model.grids.pop(Edge(maker.name, 0), None)
                tensor = maker.inputs[0]
                changed.append(tensor.name)
        else:
            trailing = len(layers[0].inputs[1].shape) - 2 if layers[0].op == "Conv" else 0
            name = f"{each.tensor}/equalized"
            inverse = editor.constant(
                f"{name}/factors", 1 / each.factors.reshape(-1, *[1] * trailing), np.float32
            )
            equalized = editor.add("Mul", name, [layers[0].inputs[0], inverse])
            for layer in layers:
                layer.inputs[0] = equalized
        for layer in layers:
            _scale_inputs(model, editor, layer, each.factors.astype(np.float32))
            model.grids.pop(Edge(layer.name, 0), None)
    tidy(model.graph)
    return changed


def _scale_inputs(model: FloatModel, editor: Editor, layer: gs.Node, factors: Array) -> None:
    weights, edge = layer.inputs[1].values.copy(), Edge(layer.name, 1)
    grouped = grouped_weights(layer, weights)
    grouped *= factors.reshape(len(grouped), 1, -1, 1)
    editor.set_values(layer, 1, weights)
    steps = model.weight_steps.pop(edge, None)
    if (
        steps is not None and layer.op == "Conv" and grouped.shape[2] == 1
    ):  # Depthwise integers stay the same.
        model.weight_steps[edge] = steps * factors.repeat(grouped.shape[1]).reshape(
            -1, *[1] * (weights.ndim - 1)
        )
