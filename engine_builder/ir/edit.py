"""Linear-time queries and in-place edits on a graphsurgeon graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from quantrt.errors import InputError
from quantrt.tensors import Array

STANDARD_DOMAINS = (None, "", "ai.onnx")


def producer(tensor: gs.Tensor) -> gs.Node | None:
    """Return the node that writes `tensor`, or None for an input or constant."""
    return tensor.inputs[0] if tensor.inputs else None


def produced_by(tensor: gs.Tensor, *ops: str) -> gs.Node | None:
    """Return the producer of `tensor` if its operator is one of `ops`."""
    node = producer(tensor)
    return node if node is not None and node.op in ops else None


def sole_consumer(graph: gs.Graph, tensor: gs.Tensor) -> gs.Node | None:
    """Return the only node that reads `tensor`, or None if there are others or it is a graph output."""
    return tensor.outputs[0] if len(tensor.outputs) == 1 and not is_output(graph, tensor) else None


def is_output(graph: gs.Graph, tensor: gs.Tensor) -> bool:
    return any(tensor is output for output in graph.outputs)


def optional_input(node: gs.Node, index: int) -> gs.Tensor | None:
    """Return input `index` of `node`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def values_of(tensor: gs.Tensor | None) -> Array | None:
    """Return the values of a constant, or None for any other tensor."""
    return tensor.values if isinstance(tensor, gs.Constant) else None


def all_nodes(graph: gs.Graph) -> Iterator[gs.Node]:
    """Yield every node, including those inside If and Loop."""
    for node in list(graph.nodes):
        for body in node.subgraphs():
            yield from all_nodes(body)
        yield node


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every node that reads `old` read `new`."""
    for node in list(old.outputs):
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def replace_output(node: gs.Node, old: gs.Tensor, new: gs.Tensor) -> None:
    node.outputs[[tensor is old for tensor in node.outputs].index(True)] = new


def detach(node: gs.Node) -> None:
    """Disconnect a node, so that `tidy` removes it."""
    node.inputs.clear()
    node.outputs.clear()


def substitute(graph: gs.Graph, old: gs.Tensor, new: gs.Tensor) -> None:
    """Replace all uses of `old` with `new`. A graph output keeps its name through an Identity."""
    redirect(old, new)
    if is_output(graph, old):
        old.inputs.clear()
        graph.nodes.append(gs.Node("Identity", f"{old.name}/Identity", inputs=[new], outputs=[old]))


def bypass(graph: gs.Graph, node: gs.Node) -> None:
    """Remove a node whose first output equals its first input."""
    source, result = node.inputs[0], node.outputs[0]
    detach(node)
    substitute(graph, result, source)


class Editor:
    """Adds nodes and constants to a graph, with unique names."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        nodes = list(all_nodes(graph))
        self._node_names = {node.name for node in nodes}
        self._tensor_names = {t.name for node in nodes for t in (*node.inputs, *node.outputs)}
        self._tensor_names.update(t.name for t in (*graph.inputs, *graph.outputs))

    def constant(self, name: str, values: Any, dtype: Any = None) -> gs.Constant:
        return gs.Constant(unique_name(name, self._tensor_names), np.asarray(values, dtype))

    def variable(self, name: str) -> gs.Variable:
        return gs.Variable(unique_name(name, self._tensor_names))

    def add(self, op: str, name: str, inputs: Sequence[gs.Tensor], /, **attrs: Any) -> gs.Variable:
        """Add a node with one output, both named after `name`, and return that output."""
        output = self.variable(name)
        self.add_node(op, name, inputs, [output], **attrs)
        return output

    def add_node(
        self, op: str, name: str, inputs: Sequence[gs.Tensor], outputs: Sequence[gs.Tensor], /, **attrs: Any
    ) -> gs.Node:
        node = gs.Node(op, unique_name(name, self._node_names), attrs, list(inputs), list(outputs))
        self.graph.nodes.append(node)
        return node

    def set_values(self, node: gs.Node, index: int, values: Array, role: str = "bias") -> None:
        """Set the values of one input of `node`. Other consumers of the old constant are unaffected."""
        old = optional_input(node, index)
        if isinstance(old, gs.Constant) and len(old.outputs) == 1:
            old.values = np.asarray(values)
            return
        while len(node.inputs) <= index:
            node.inputs.append(gs.Variable.empty())
        node.inputs[index] = self.constant(old.name if old else f"{node.name}/{role}", values)

    def insert_after(self, node: gs.Node, op: str, name: str, *operands: gs.Tensor, **attrs: Any) -> gs.Node:
        """Insert `op` after `node`. The output tensor keeps its name and its consumers."""
        result = node.outputs[0]
        node.outputs[0] = inner = self.variable(f"{name}/input")
        return self.add_node(op, name, [inner, *operands], [result], **attrs)


def unique_name(name: str, taken: set[str]) -> str:
    """Return `name`, with a numeric suffix if it is in `taken`. Adds the result to `taken`."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    taken.add(candidate)
    return candidate


def tidy(graph: gs.Graph) -> None:
    """Remove dead nodes and sort the rest topologically, whatever their order was. Mutates `graph`.

    graphsurgeon's own sort is recursive, and overflows the stack on a long chain of new nodes.
    """
    own = {id(node) for node in graph.nodes}
    done: dict[int, gs.Node] = {}
    entered: set[int] = set()
    stack = [(producer(tensor), False) for tensor in reversed(graph.outputs)]
    while stack:
        node, inputs_done = stack.pop()
        if node is None or id(node) in done or id(node) not in own:
            continue
        if inputs_done:
            done[id(node)] = node
            continue
        if id(node) in entered:
            raise InputError(f"The graph has a cycle through node '{node.name}'. Export the model again.")
        entered.add(id(node))
        stack.append((node, True))
        stack.extend((producer(tensor), False) for tensor in reversed(tensors_read(node)))
    for node in graph.nodes:
        if id(node) not in done:
            for inner in [*(n for body in node.subgraphs() for n in all_nodes(body)), node]:
                detach(inner)
    graph.nodes = list(done.values())
    for body in graph.subgraphs():
        tidy(body)


def tensors_read(node: gs.Node) -> list[gs.Tensor]:
    """List the inputs of `node` and of all nodes in its subgraphs."""
    return [
        *node.inputs,
        *(t for body in node.subgraphs() for inner in all_nodes(body) for t in inner.inputs),
    ]
