"""Learned weight rounding: each weight goes up or down so that the layer's output moves least."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.run import Runner
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.recovery.equalize import grouped_weights
from engine_builder.quantize.weights import WeightScales
from quantrt.console import track
from quantrt.tensors import Array, Tensors

_PATCHES_PER_SAMPLE = 512
_MOMENT_VALUES_AT_ONCE = 1 << 25
_SWEEPS = 3
# Pulls towards the nearest integer where the data says little.
_DAMPING = 0.05


def learn_rounding(model: FloatModel, plan: Plan, samples: Iterable[Tensors]) -> dict[Edge, WeightScales]:
    """Learn the rounding of every weight that the source did not train as an integer."""
    learned = dict(plan.weights)
    layers = [
        node
        for node in model.graph.nodes
        if (scales := plan.weights.get(Edge(node.name, 1))) and scales.origin != "trained" and _is_plain(node)
    ]
    for batch in track(list(_batches(layers)), "Learning the weights' rounding"):
        run, rng = (
            Runner(model.graph, [layer.inputs[0].name for layer in batch], fast=True),
            np.random.default_rng(0),
        )
        moments: dict[str, Array] = {}
        for tensors in map(run, samples):
            for layer in batch:
                patches = _patches(layer, tensors[layer.inputs[0].name], rng)
                moments[layer.name] = moments.get(layer.name, 0) + patches.transpose(0, 2, 1) @ patches
        for layer in batch:
            edge = Edge(layer.name, 1)
            learned[edge] = replace(
                learned[edge], learned=_descend(layer, learned[edge], moments[layer.name])
            )
    return learned


def _is_plain(layer: gs.Node) -> bool:
    return layer.op == "Conv" or (
        layer.op != "ConvTranspose" and len(layer.inputs[1].shape) == 2 and not layer.attrs.get("transA")
    )


def _batches(layers: list[gs.Node]) -> Iterator[list[gs.Node]]:
    batch: list[gs.Node] = []
    held = 0
    for layer in layers:
        groups, _, inputs, taps = grouped_weights(layer, layer.inputs[1].values).shape
        size = groups * (inputs * taps) ** 2
        if size > _MOMENT_VALUES_AT_ONCE:
            continue
        if held + size > _MOMENT_VALUES_AT_ONCE:
            yield batch
            batch, held = [], 0
        batch, held = [*batch, layer], held + size
    if batch:
        yield batch


def _patches(layer: gs.Node, data: Array, rng: np.random.Generator) -> Array:
    """What the weights are multiplied with at random places, as [groups, places, inputs per group * taps]."""
    if layer.op != "Conv":
        rows = data.reshape(-1, data.shape[-1])
        return rows[rng.permutation(len(rows))[:_PATCHES_PER_SAMPLE]][None]
    kernel = layer.inputs[1].shape[2:]
    dilations = layer.attrs.get("dilations", [1] * len(kernel))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    padded = np.pad(data, [(0, 0), (0, 0), *[(span // 2, span // 2) for span in spans]])
    windows: Array = padded
    for axis, (span, step) in enumerate(zip(spans, dilations, strict=True), start=2):
        windows = np.lib.stride_tricks.sliding_window_view(windows, span, axis)[..., ::step]
    windows = np.moveaxis(windows, 1, data.ndim - 1)
    places = windows.shape[: data.ndim - 1]
    chosen = rng.choice(math.prod(places), min(math.prod(places), _PATCHES_PER_SAMPLE), replace=False)
    patches = windows[np.unravel_index(chosen, places)]
    return np.asarray(patches.reshape(len(chosen), layer.attrs.get("group", 1), -1).transpose(1, 0, 2))


def _descend(layer: gs.Node, scales: WeightScales, moments: Array) -> Array:
    """Coordinate descent on error @ moments @ error, for all output channels at once."""
    weights = layer.inputs[1].values
    steps = grouped_weights(layer, weights / scales.spread(weights.ndim))
    exact = steps.reshape(*steps.shape[:2], -1)
    diagonal = np.einsum("gkk->gk", moments)
    diagonal += _DAMPING * diagonal + 1e-6 * diagonal.mean(axis=1, keepdims=True) + 1e-30
    low, high, codes = (rounding(exact).clip(-128, 127) for rounding in (np.floor, np.ceil, np.rint))
    gradient = (codes - exact) @ moments
    for _ in range(_SWEEPS):
        for tap in range(exact.shape[2]):
            ideal = codes[..., tap] - gradient[..., tap] / diagonal[:, None, tap]
            move = np.rint(ideal).clip(low[..., tap], high[..., tap]) - codes[..., tap]
            group, output = np.nonzero(move)
            codes[group, output, tap] += move[group, output]
            gradient[group, output] += move[group, output, None] * moments[group, tap]
    result = np.empty(weights.shape, np.int8)
    grouped_weights(layer, result)[...] = codes.reshape(steps.shape)
    return result
