"""Make a fixed batch dimension dynamic."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.ir.edit import Editor, optional_input, tidy, values_of
from engine_builder.ir.run import RunError, Runner
from engine_builder.ir.sqnr import Agreement
from quantrt.tensors import Tensors

_SAME_DB, _SAME_SHARE = 50, 0.999


def with_free_batch(
    graph: gs.Graph, first: Tensors, second: Tensors, facts: GraphFacts | None = None
) -> gs.Graph | None:
    """Return a copy of `graph` with a dynamic batch size. Exact.

    Returns None if batching the two different requests changes their outputs.
    """
    facts = facts or GraphFacts()
    rows = {array.shape[:1] for array in first.values()}
    if facts.batches is False or len(rows) != 1 or () in rows:
        return None
    try:
        freed = _freed(graph.copy(), first, facts)
    except RunError:
        facts.batches = False
        return None
    facts.batches = facts.batches or batching_is_exact(graph, freed, first, second)
    return freed if facts.batches else None


def batching_is_exact(single: gs.Graph, batched: gs.Graph, first: Tensors, second: Tensors) -> bool:
    """Return whether `batched` on both requests at once matches `single` on each one alone."""
    try:
        run = Runner(single)
        alone = [run(first), run(second)]
        joined = Runner(batched)({name: np.concatenate([first[name], second[name]]) for name in first})
    except RunError:
        return False
    rows = len(next(iter(first.values())))
    for name, found in joined.items():
        if any(part[name].shape[:1] != (rows,) for part in alone) or found.shape[:1] != (2 * rows,):
            return False
        for part, half in zip(alone, np.split(found, 2), strict=True):
            if not Agreement.of(part[name], half).reaches(_SAME_DB, _SAME_SHARE):
                return False
    return True


def _freed(graph: gs.Graph, feeds: Tensors, facts: GraphFacts) -> gs.Graph:
    slots = {"Reshape": 1, "Resize": 3}
    fixed = [
        n for n in graph.nodes if n.op in slots and values_of(optional_input(n, slots[n.op])) is not None
    ]
    seen = facts.specs(graph, [t.name for node in fixed for t in (node.inputs[0], node.outputs[0])], feeds)
    editor = Editor(graph)
    for node in fixed:
        sizes = node.inputs[slots[node.op]].values
        before, after = seen[node.inputs[0].name].shape, seen[node.outputs[0].name].shape
        if not sizes.size or sizes[0] <= 0:
            continue
        if node.op == "Resize":
            _size_by_input(editor, node, sizes[1:])
        else:
            node.attrs.pop("allowzero", None)
            shape = [0, *sizes[1:]] if before[:1] == after[:1] else [-1, *after[1:]]
            editor.set_values(node, 1, np.array(shape, np.int64))
    for tensor in (*graph.inputs, *graph.outputs):
        if tensor.shape:
            tensor.shape = ["batch", *tensor.shape[1:]]
    tidy(graph)
    return graph


def _size_by_input(editor: Editor, node: gs.Node, other_sizes: np.ndarray) -> None:
    shape = editor.add("Shape", f"{node.name}/shape", [node.inputs[0]])
    batch = editor.add(
        "Gather", f"{node.name}/batch", [shape, editor.constant(f"{node.name}/0", [0], np.int64)]
    )
    rest = editor.constant(f"{node.name}/sides", other_sizes)
    node.inputs[3] = editor.add("Concat", f"{node.name}/sizes", [batch, rest], axis=0)
