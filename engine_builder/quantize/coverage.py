"""How much of a model's work runs in INT8."""

import math

import onnx_graphsurgeon as gs

from engine_builder.ir.operators import WEIGHTED
from engine_builder.ir.run import RunError, Runner
from engine_builder.ir.shapes import infer_types
from engine_builder.quantize.plan import Plan
from quantrt.bundle.manifest import Coverage
from quantrt.tensors import FREE, Shape, Tensors


def multiply_adds(graph: gs.Graph, feeds: Tensors) -> dict[str, int]:
    """Count each weighted layer's multiply-adds, for inputs shaped like `feeds`."""
    layers = [node for node in graph.nodes if node.op in WEIGHTED]
    types = infer_types(graph, {name: values.shape for name, values in feeds.items()})
    shapes: dict[str, Shape] = {
        name: kind.shape for name, kind in types.items() if kind.shape is not None and FREE not in kind.shape
    }
    unknown = [t.name for node in layers for t in (*node.inputs[:2], node.outputs[0]) if t.name not in shapes]
    if unknown:
        try:
            shapes |= {name: values.shape for name, values in Runner(graph, unknown)(feeds).items()}
        except RunError:  # With a plugin, or with a guessed size: each such layer counts as one.
            shapes |= dict.fromkeys(unknown, (1, 1))
    work = {}
    for node in layers:
        data, weights, result = (shapes[tensor.name] for tensor in (*node.inputs[:2], node.outputs[0]))
        if node.op in ("Conv", "ConvTranspose"):
            work[node.name] = math.prod(result if node.op == "Conv" else data) * math.prod(weights[1:])
        else:
            work[node.name] = math.prod(result) * math.prod(
                data[:1] if node.attrs.get("transA") else data[-1:]
            )
    return work


def coverage(work: dict[str, int], plan: Plan | None) -> Coverage:
    int8 = [name for name in work if plan is not None and name not in plan.float_layers]
    return Coverage(
        layers=len(work),
        int8_layers=len(int8),
        int8_multiply_add_share=round(sum(work[name] for name in int8) / max(sum(work.values()), 1), 4),
        float_layers=plan.float_layers if plan else {},
    )
