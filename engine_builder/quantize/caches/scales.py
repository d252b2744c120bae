"""Derive or measure a scale for every activation of a float graph, for implicit quantization."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import is_output
from engine_builder.ir.operators import CLAMPS, WEIGHTED, averages, before_layers, selected_inputs
from engine_builder.ir.run import Runner
from engine_builder.quantize.calibration.methods import choose_range
from engine_builder.quantize.calibration.statistics import collect_statistics
from quantrt.console import count, track, warn
from quantrt.options import Method
from quantrt.tensors import Tensors

_WITHIN_ONE = ("Sigmoid", "HardSigmoid", "Tanh", "Softmax")


def complete_scales(
    graph: gs.Graph,
    known: Mapping[str, float],
    samples: Iterable[Tensors] | None,
    float_layers: Collection[str] = (),
) -> dict[str, float]:
    """Extend `known` by propagation, then by measuring on `samples`. Returns scales in graph order.

    The decode tail and the outputs of `float_layers` get no new scales, which keeps them out of INT8.
    """
    wanted, scales = _activations(graph, float_layers), dict(known)
    _carry_backwards(graph, scales, wanted)
    _carry_forwards(graph, scales, wanted, bounds=samples is None)
    missing = [name for name in wanted if name not in scales]
    if samples is not None and missing:
        scales |= _measure(graph, missing, samples)
        _carry_forwards(graph, scales, wanted, bounds=True)
    names = [tensor.name for node in graph.nodes for tensor in (*node.inputs, *node.outputs)]
    return {name: scales[name] for name in names if name in scales}


def follow_scales(graph: gs.Graph, known: Mapping[str, float]) -> dict[str, float]:
    """Propagate `known` scales forwards through nodes that only move values."""
    scales = dict(known)
    _carry_forwards(graph, scales, _activations(graph, ()), bounds=False)
    return scales


def layers_without_scales(
    graph: gs.Graph, scales: Mapping[str, float], float_layers: Collection[str] = ()
) -> list[str]:
    """List layers that implicit quantization leaves in float for lack of an input or output scale."""
    return [
        node.name
        for node in graph.nodes
        if node.op in WEIGHTED and node.name not in float_layers
        if any(isinstance(t, gs.Variable) and t.name not in scales for t in (*node.inputs[:2], *node.outputs))
    ]


def warn_of_gaps(graph: gs.Graph, scales: Mapping[str, float], float_layers: Collection[str]) -> None:
    if lacking := layers_without_scales(graph, scales, float_layers):
        warn(
            f"The cache lacks a scale for an input or result of {count(len(lacking), 'layer')}, first "
            f"'{lacking[0]}'. On DLA and TensorRT 7 they will run in FP16. Add --calib to measure them."
        )


def _activations(graph: gs.Graph, float_layers: Collection[str]) -> dict[str, None]:
    body = before_layers(graph)
    nodes = [node for node in graph.nodes if node.name in body]
    tensors = [*graph.inputs, *(t for node in nodes if node.name not in float_layers for t in node.outputs)]
    tensors += [t for node in nodes if node.op in WEIGHTED for t in node.inputs[:2]]
    return dict.fromkeys(t.name for t in tensors if isinstance(t, gs.Variable) and t.name)


def _carry_backwards(graph: gs.Graph, scales: dict[str, float], wanted: Collection[str]) -> None:
    """Give the input of a clamp or move its output's scale, if it has no other consumer.

    Mutates `scales`.
    """
    for node in reversed(graph.nodes):
        if node.outputs[0].name not in scales or len(node.outputs) > 1:
            continue
        for tensor in node.inputs[:1] if node.op in CLAMPS else selected_inputs(node):
            if tensor.name in wanted and len(tensor.outputs) == 1 and not is_output(graph, tensor):
                scales.setdefault(tensor.name, scales[node.outputs[0].name])


def _carry_forwards(graph: gs.Graph, scales: dict[str, float], wanted: Collection[str], bounds: bool) -> None:
    """Propagate scales through nodes that move values. Mutates `scales`.

    With `bounds`, also through averages and clamps, which can only narrow a range.
    """
    for node in graph.nodes:
        narrows = bounds and (node.op in CLAMPS or averages(node))
        sources = [scales.get(t.name) for t in (node.inputs[:1] if narrows else selected_inputs(node))]
        scale = max(filter(None, sources)) if sources and all(sources) else None
        if node.op in _WITHIN_ONE and bounds:
            scale = float(np.float32(1 / 127))
        for tensor in node.outputs if node.op == "Split" else node.outputs[:1]:
            if scale is not None and tensor.name in wanted:
                scales.setdefault(tensor.name, scale)


def _measure(graph: gs.Graph, names: list[str], samples: Iterable[Tensors]) -> dict[str, float]:
    first = Runner(graph, names)(next(iter(samples)))
    floats = [
        n for n, values in first.items() if isinstance(values, np.ndarray) and values.dtype == np.float32
    ]
    del first
    if not floats:
        return {}
    statistics = collect_statistics(
        graph, dict.fromkeys(floats, 0), track(samples, "Measuring every activation")
    )
    ranges = {name: choose_range(one, Method.MSE) for name, one in statistics.items()}
    # TensorRT asserts on a zero scale, and a tensor that was zero throughout has no range to give.
    return {name: float(np.float32(size / 127)) for name, size in ranges.items() if size > 1e-30}
