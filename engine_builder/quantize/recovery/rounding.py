"""Weight reconstruction: choose each layer's integers so that its INT8 output matches its float output.

It needs no labels and no gradients. A least-squares fit first compensates for the rounding and clipping of
the layer's input. The weights are then rounded one input at a time, and each error is spread over the inputs
not yet rounded, as in GPTQ (Frantar et al., 2023).
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.float_model import Edge, FloatModel
from engine_builder.ir.run import Runner
from engine_builder.quantize.plan import Plan
from engine_builder.quantize.recovery.noise import grouped_weights, input_channels
from engine_builder.quantize.weights import WeightScales
from quantrt.console import track
from quantrt.tensors import Array, Tensors

_PATCHES_PER_SAMPLE = 384
_MOMENT_VALUES_AT_ONCE = 1 << 24
# Pulls towards the float weights where the data says little.
_DAMPING = 0.01
# With fewer patches for each weight of an output channel, a fit would mostly learn their noise.
_PATCHES_TO_FIT = 16
# With few weights in a channel, some step sizes happen to round them much better than others.
_STEP_FACTORS, _MAX_DEPTH_TO_VARY_STEPS = 1 + 0.013 * np.arange(16), 160
_BLOCK = 64


def learn_rounding(
    model: FloatModel, plan: Plan, samples: Iterable[Tensors], max_depth: int = 4096
) -> dict[Edge, WeightScales]:
    """Learn the integers of all weights that the source did not train as integers.

    Layers that sum over more than `max_depth` values are skipped: the time grows with its square.
    """
    learned = dict(plan.weights)
    layers = [
        node
        for node in model.graph.nodes
        if (scales := plan.weights.get(Edge(node.name, 1)))
        and scales.origin != "trained"
        and input_channels(node)
        and _rows(node).shape[2] <= max_depth
    ]
    for batch in track(list(_batches(layers)), "Reconstructing the weights"):
        run = Runner(model.graph, [layer.inputs[0].name for layer in batch], fast=True)
        fits = [_Fit(layer, plan) for layer in batch]
        for tensors in map(run, samples):
            for fit in fits:
                fit.observe(tensors[fit.layer.inputs[0].name])
        for fit in (fit for fit in fits if fit.is_usable()):
            edge = Edge(fit.layer.name, 1)
            # Inputs that barely vary can leave the equations singular. The nearest integers then stay.
            with suppress(np.linalg.LinAlgError):
                learned[edge] = fit.solve(learned[edge])
    return learned


def _rows(layer: gs.Node) -> Array:
    """Weights as [groups, outputs per group, values that each output sums over]."""
    grouped = grouped_weights(layer, layer.inputs[1].values)
    return grouped.reshape(*grouped.shape[:2], -1)


def _batches(layers: list[gs.Node]) -> Iterator[list[gs.Node]]:
    batch: list[gs.Node] = []
    held = 0
    for layer in layers:
        groups, outputs, depth = _rows(layer).shape
        size = groups * depth * (depth + outputs)
        if batch and held + size > _MOMENT_VALUES_AT_ONCE:
            yield batch
            batch, held = [], 0
        batch, held = [*batch, layer], held + size
    if batch:
        yield batch


class _Fit:
    """The normal equations of one layer, summed over the samples."""

    def __init__(self, layer: gs.Node, plan: Plan) -> None:
        self.layer, self.patches, self._rng = layer, 0, np.random.default_rng(0)
        self._input = plan.activations.get(Edge(layer.name, 0))
        groups, outputs, depth = _rows(layer).shape
        self._moments = np.zeros((groups, depth, depth), np.float32)
        self._sums = np.zeros((groups, depth))
        self._errors = np.zeros((groups, depth, outputs), np.float32)

    def observe(self, data: Array) -> None:
        if not data.size:
            return
        exact = rounded = np.ascontiguousarray(_patches(self.layer, data, self._rng))
        # Where the source rounded in the same way, its weights were trained to that.
        if self._input is not None and self._input.origin != "trained":
            rounded = self._input.rounded(exact)
            self._errors += rounded.transpose(0, 2, 1) @ (
                (exact - rounded) @ _rows(self.layer).transpose(0, 2, 1)
            )
        self._moments += rounded.transpose(0, 2, 1) @ rounded
        self.patches += exact.shape[1]
        self._sums += rounded.sum(axis=1)

    def is_usable(self) -> bool:
        return self.patches > 0 and bool(np.isfinite(self._moments).all() and np.isfinite(self._errors).all())

    def solve(self, scales: WeightScales) -> WeightScales:
        """Return the step of each output channel, with its integers."""
        moments, target = self._moments.astype(np.float64), _rows(self.layer).astype(np.float64)
        (groups, outputs, depth), diagonal = target.shape, np.einsum("gkk->gk", moments)
        variance = np.maximum(diagonal - self._sums**2 / self.patches, 1e-3 * diagonal)
        floor = 1e-5 * diagonal + 1e-6 * diagonal.mean(axis=1, keepdims=True) + 1e-30
        diagonal += (_DAMPING + depth / self.patches) * variance + floor
        inverse = np.linalg.inv(moments)
        if self.patches >= _PATCHES_TO_FIT * depth:
            target += (inverse @ self._errors).transpose(0, 2, 1)
        factors = _STEP_FACTORS if depth <= _MAX_DEPTH_TO_VARY_STEPS else np.ones(1)
        steps = (scales.scales.reshape(groups, outputs, 1) * factors).astype(np.float32)
        exact = (target[:, :, None] / steps[..., None]).reshape(groups, -1, depth)
        codes = _round_with_feedback(exact, inverse)
        errors = ((codes - exact) @ moments * (codes - exact)).sum(axis=2).reshape(steps.shape) * steps**2.0
        group, output = np.indices((groups, outputs))
        best = group, output, errors.argmin(axis=2)
        integers = np.empty(self.layer.inputs[1].shape, np.int8)
        grouped = grouped_weights(self.layer, integers)
        grouped[...] = codes.reshape(*steps.shape, depth)[best].reshape(grouped.shape)
        return replace(scales, scales=steps[best].ravel(), learned=integers)


def _round_with_feedback(target: Array, inverse: Array) -> Array:
    """Round `target` so that error @ moments @ error stays small, given the moments' `inverse`."""
    spread = np.linalg.cholesky((inverse + inverse.transpose(0, 2, 1)) / 2)
    spread /= np.einsum("gkk->gk", spread)[:, None, :].copy()
    values = target.transpose(0, 2, 1).copy()
    errors = np.zeros_like(values)
    for start in range(0, values.shape[1], _BLOCK):
        end = min(start + _BLOCK, values.shape[1])
        values[:, start:end] -= spread[:, start:end, :start] @ errors[:, :start]
        for tap in range(start, end):
            wanted = values[:, tap] - (spread[:, tap, None, start:tap] @ errors[:, start:tap])[:, 0]
            values[:, tap] = np.rint(wanted).clip(-127, 127)
            errors[:, tap] = wanted - values[:, tap]
    return np.asarray(values.transpose(0, 2, 1))


def _patches(layer: gs.Node, data: Array, rng: np.random.Generator) -> Array:
    """Sample what the weights are multiplied with, as [groups, places, inputs per group * taps]."""
    if layer.op != "Conv":
        rows = data.reshape(-1, data.shape[-1])
        return rows[rng.permutation(len(rows))[:_PATCHES_PER_SAMPLE]][None]
    kernel, sides = np.array(layer.inputs[1].shape[2:]), np.array(data.shape[2:])
    count = len(data) * math.prod(data.shape[2:])
    chosen = rng.choice(count, min(count, _PATCHES_PER_SAMPLE), replace=False)
    images, *centres = np.unravel_index(chosen, (len(data), *data.shape[2:]))
    offsets = (np.indices(kernel.tolist()).reshape(len(kernel), -1).T - kernel // 2) * layer.attrs.get(
        "dilations", 1
    )
    places = np.array(centres).T[:, None] + offsets  # [place, tap, axis]
    inside = ((places >= 0) & (places < sides)).all(axis=2)
    flat = np.ravel_multi_index(tuple(np.moveaxis(places, 2, 0)), data.shape[2:], mode="clip")
    patches = data.reshape(*data.shape[:2], -1)[images[:, None], :, flat] * inside[..., None]
    patches = patches.reshape(*flat.shape, layer.attrs.get("group", 1), -1).transpose(2, 0, 3, 1)
    return np.asarray(patches.reshape(*patches.shape[:2], -1))
