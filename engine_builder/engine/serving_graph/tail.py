"""Split off the nodes with data-dependent shapes. An engine needs every shape before it runs."""

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.ir.edit import tensors_read, tidy
from engine_builder.ir.operators import before_layers
from quantrt.errors import InputError
from quantrt.tensors import Tensors

_DATA_DEPENDENT = ("NonMaxSuppression", "NonZero", "Compress", "Unique")


def split_tail(graph: gs.Graph, feeds: Tensors, facts: GraphFacts | None = None) -> gs.Graph | None:
    """Cut `graph` in place before its data-dependent nodes, and return those as a second graph. Exact.

    The tail reads `graph`'s outputs and the model's inputs. It also takes a TopK with no layer after it: its
    order is not stable in FP16, and TensorRT limits K.
    """
    cut = tail_nodes(graph)
    if not cut:
        return None
    nodes = [node for node in graph.nodes if node.name in cut]
    made = {tensor.name for node in graph.nodes if node.name not in cut for tensor in node.outputs}
    read = dict.fromkeys(tensor.name for node in nodes for tensor in tensors_read(node) if tensor.name)
    crossing = [name for name in read if name in made]
    if not crossing and not any(tensor.name in made for tensor in graph.outputs):
        raise InputError(
            f"Every node depends on '{nodes[0].name}', whose size depends on the data, so nothing is left "
            "for an engine. Run this model with --backend onnxruntime."
        )
    specs = (facts or GraphFacts()).specs(graph, crossing, feeds)
    tail = graph.copy()
    for part in (graph, tail):
        tensors = part.tensors()
        for name, spec in specs.items():
            if not any(tensors[name] is output for output in part.outputs):
                tensors[name].dtype, tensors[name].shape = np.dtype(spec.dtype), [None] * len(spec.shape)
        if part is graph:
            kept = [tensor.name for tensor in graph.outputs if tensor.name in made]
            graph.outputs = [tensors[name] for name in dict.fromkeys([*kept, *crossing])]
        else:
            for name in crossing:
                tensors[name].inputs.clear()
            tail.inputs = [t for t in tail.inputs if t.name in read] + [tensors[name] for name in crossing]
            tail.outputs = [tensor for tensor in tail.outputs if tensor.name not in made]
        tidy(part)
    return tail


def tail_nodes(graph: gs.Graph) -> set[str]:
    leads_to_a_layer = before_layers(graph)
    cut, tensors = set[str](), set[str]()
    for node in graph.nodes:
        inner = [one.op for body in node.subgraphs(recursive=True) for one in body.nodes]
        starts = any(op in _DATA_DEPENDENT for op in (node.op, *inner))
        selects = node.op == "TopK" and node.name not in leads_to_a_layer
        if starts or selects or any(tensor.name in tensors for tensor in tensors_read(node)):
            cut.add(node.name)
            tensors.update(tensor.name for tensor in node.outputs if tensor.name)
    # A layer on the CPU takes its weights' Q/DQ along, or the engine would hand them over on every run.
    for node in reversed(graph.nodes):
        readers = [reader for tensor in node.outputs for reader in tensor.outputs]
        is_pair = node.op.endswith("uantizeLinear")
        if is_pair and readers and all(reader.name in cut for reader in readers):
            cut.add(node.name)
    return cut
