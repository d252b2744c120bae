"""Channel equalization: a few wide channels otherwise leave the rest with a handful of INT8 steps."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, tidy
from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.operators import input_channel_axis
from engine_builder.normalize.passes.affine import has_constant_parameters, scale_outputs
from engine_builder.quantize.calibration.statistics import Statistics, TensorStatistics
from engine_builder.quantize.cost.dataflow import tensor_shapes
from engine_builder.quantize.plan import Plan, edge_tensors
from engine_builder.quantize.recovery.channels import FIXED, ChannelGroup, find_channel_groups
from engine_builder.quantize.recovery.noise import grouped_weights, layer_noises
from quantrt.tensors import Array, Shape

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
    folds_into: str | None  # The first node whose constants do the division. Else it takes a Mul.
    # All that a folded one rescales. `factors` then has one entry for each of the group's classes.
    group: ChannelGroup | None = None


def find_equalizations(
    model: FloatModel, plan: Plan, statistics: Statistics, shapes: Mapping[str, Shape] | None = None
) -> list[Equalization]:
    """Find the best equalization for each INT8 layer input whose scale was not trained."""
    finder = _Finder(model, plan, statistics)
    groups = find_channel_groups(model.graph, shapes or tensor_shapes(model.graph, may_run=False))
    folded = [found for group in groups if (found := finder.best_for(group))]
    done = {name for each in folded if each.group for name, own in each.group.readers.items() if own.all()}
    readers: dict[str, list[gs.Node]] = {}
    for node in model.graph.nodes:
        if node.name in finder.noises and node.name not in done:
            readers.setdefault(node.inputs[0].name, []).append(node)
    with_muls = []
    for tensor, layers in readers.items():
        classes = np.arange(statistics[tensor].channel_peaks.size) + 1
        alone = ChannelGroup(classes.size + 1, {tensor: classes}, {}, {node.name: classes for node in layers})
        one_axis = len({input_channel_axis(layer) for layer in layers}) == 1
        if one_axis and classes.size > 1 and (found := finder.best_for(alone)):
            with_muls.append(found)
    return folded + with_muls


class _Finder:
    def __init__(self, model: FloatModel, plan: Plan, statistics: Statistics) -> None:
        self._plan, self._statistics = plan, statistics
        self._nodes = {node.name: node for node in model.graph.nodes}
        self.noises = layer_noises(model.graph, plan, statistics)
        tensors = edge_tensors(model.graph)
        self._scales = {tensors[edge].name: entry.scale for edge, entry in plan.activations.items()}
        self._trained = {
            tensors[e].name for e, entry in plan.activations.items() if entry.origin == "trained"
        }

    def best_for(self, group: ChannelGroup) -> Equalization | None:
        layers = [self._nodes[name] for name in group.readers if name in self.noises]
        if not layers or self._trained.intersection(group.tensors):
            return None
        # Tensors that share a scale form one range, and each range is kept as it is.
        ranges: dict[float, list[tuple[Array, Array]]] = {}
        for name, classes in group.tensors.items():
            if name in self._scales:
                ranges.setdefault(self._scales[name], []).append(_peaks(self._statistics[name], classes))
        shares, sizes = np.zeros(group.classes), np.zeros(group.classes)
        for members in ranges.values():
            for classes, peaks in members:
                np.maximum.at(shares, classes, peaks / max(1e-30, *(own.max() for _, own in members)))
        for layer in layers:
            np.maximum.at(sizes, group.readers[layer.name], _relative_weight_sizes(layer))
        shares, sizes = (np.where(values > 0, values, 1) for values in (shares, sizes))

        def factors_at(strength: float) -> Array:
            factors = shares**strength / sizes ** (1 - strength)
            factors *= (shares / factors)[FIXED + 1 :].max()
            factors[FIXED] = 1
            return np.asarray(factors)

        def noise(factors: Array, moved: bool = True) -> float:
            total = 0.0
            for layer in layers:
                members = ranges[self._scales[layer.inputs[0].name]]
                step = max((peaks / factors[classes]).max() for classes, peaks in members) / 127
                own, model = factors[group.readers[layer.name]], self.noises[layer.name]
                exact = not moved and self._has_trained_weights(layer.name)
                total += model.of_input(step * own) + (0 if exact else model.of_weights(own))
            return total

        after, factors = min(((noise(f), f) for f in map(factors_at, _STRENGTHS)), key=lambda pair: pair[0])
        requantizes = any(
            self._has_trained_weights(layer.name)
            and grouped_weights(layer, layer.inputs[1].values).shape[2] > 1
            for layer in layers
        )
        return Equalization(
            layers[0].inputs[0].name,
            [layer.name for layer in layers],
            factors if group.writers else factors[FIXED + 1 :],
            noise(np.ones(group.classes), moved=False),
            after,
            requantizes,
            next(iter(group.writers), None),
            group if group.writers else None,
        )

    def _has_trained_weights(self, layer: str) -> bool:
        return self._plan.weights[Edge(layer, 1)].origin == "trained"


def _peaks(statistics: TensorStatistics, classes: Array) -> tuple[Array, Array]:
    """Pair each channel's class with the magnitude that it must have room for."""
    if statistics.channel_peaks.size != classes.size:  # They were taken along another axis.
        return classes.ravel(), np.full(classes.size, statistics.peak)
    # The more seldom a channel nears its peak, the further new data may take it.
    peaks = statistics.channel_peaks / np.maximum(statistics.channel_steadiness, 1e-6)
    peaks = np.where(peaks > 0, peaks, np.inf).clip(statistics.peak / _MAX_RATIO, statistics.peak)
    return classes.ravel(), peaks


def _relative_weight_sizes(layer: gs.Node) -> Array:
    """For each input channel, its largest weight as a share of the largest of the same output channel."""
    sizes = np.abs(grouped_weights(layer, layer.inputs[1].values)).max(axis=3)
    shares = sizes / np.maximum(sizes.max(axis=2, keepdims=True), 1e-30)
    return np.asarray(np.maximum(shares.max(axis=1).ravel(), 1e-3))


def equalize(model: FloatModel, equalizations: list[Equalization]) -> list[str]:
    """x -> x / factors, weights -> weights * factors. Exact. Returns the tensors whose values changed."""
    editor, nodes = Editor(model.graph), {node.name: node for node in model.graph.nodes}
    changed: list[str] = []
    for each in equalizations:
        if each.group is not None:
            for name, classes in each.group.writers.items():
                _scale_result(model, editor, nodes[name], 1 / each.factors[classes])
            readers = {name: each.factors[classes] for name, classes in each.group.readers.items()}
            changed += each.group.tensors
        else:
            _insert_mul(editor, [nodes[name] for name in each.layers], each)
            readers = dict.fromkeys(each.layers, each.factors)
        for name, factors in readers.items():
            _scale_inputs(model, editor, nodes[name], factors.astype(np.float32))
            model.grids.pop(Edge(name, 0), None)
    rescaled = set(changed)
    for edge, tensor in edge_tensors(model.graph).items():
        if tensor.name in rescaled:
            model.grids.pop(edge, None)
    tidy(model.graph)
    return changed


def _insert_mul(editor: Editor, layers: list[gs.Node], each: Equalization) -> None:
    trailing = len(layers[0].inputs[1].shape) - 2 if layers[0].op == "Conv" else 0
    name = f"{each.tensor}/equalized"
    inverse = editor.constant(f"{name}/factors", 1 / each.factors.reshape(-1, *[1] * trailing), np.float32)
    equalized = editor.add("Mul", name, [layers[0].inputs[0], inverse])
    for layer in layers:
        layer.inputs[0] = equalized


def _scale_result(model: FloatModel, editor: Editor, node: gs.Node, factors: Array) -> None:
    if has_constant_parameters(node):
        scale_outputs(model, editor, node, factors.ravel())
        return
    if node.op == "BatchNormalization":
        factors = factors.ravel()
    for slot, tensor in enumerate(node.inputs[:3]):  # BatchNormalization's mean and variance stay.
        if isinstance(tensor, gs.Constant):
            editor.set_values(node, slot, (tensor.values * factors).astype(np.float32))
            if Edge(node.name, slot) in model.weight_steps:
                model.weight_steps[Edge(node.name, slot)] = (
                    model.weight_steps[Edge(node.name, slot)] * factors
                ).astype(np.float32)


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
