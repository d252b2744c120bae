"""Constant folding and Identity removal. Quantization operators are left for the dialect passes."""

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import (
    STANDARD_DOMAINS,
    bypass,
    detach,
    is_output,
    producer,
    redirect,
    replace_output,
    tidy,
)
from engine_builder.ir.run import Runner

_NEVER_FOLDED = (
    "Quantize",
    "Dequantize",
    "DynamicQuantize",
    "Random",
    "Bernoulli",
    "Multinomial",
    "Sequence",
)


def fold_constants(graph: gs.Graph) -> list[str]:
    """Replace nodes that read only constants with their results. Exact.

    Mutates `graph` and returns the names of the folded nodes.
    """
    nodes: list[gs.Node] = []
    known: set[str] = set()
    for node in graph.nodes:
        constant = all(not t.name or isinstance(t, gs.Constant) or t.name in known for t in node.inputs)
        if constant and _can_fold(graph, node):
            nodes.append(node)
            known.update(tensor.name for tensor in node.outputs)
    folded = {id(node) for node in nodes}
    needed = [
        t for node in nodes for t in node.outputs if any(id(reader) not in folded for reader in t.outputs)
    ]
    if not needed:
        return []
    results = Runner(gs.Graph(nodes, opset=graph.opset), [tensor.name for tensor in needed])({})
    names = [node.name for node in nodes]
    for node in nodes:
        detach(node)
    for tensor in needed:
        tensor.to_constant(results[tensor.name])
    tidy(graph)
    return names


def _can_fold(graph: gs.Graph, node: gs.Node) -> bool:
    return (
        node.domain in STANDARD_DOMAINS
        and not node.op.startswith(_NEVER_FOLDED)
        and node.op not in ("SplitToSequence", "Optional")
        and not any(node.subgraphs())
        and not any(is_output(graph, tensor) for tensor in node.outputs)
    )


def remove_identities(graph: gs.Graph) -> list[str]:
    """Remove Identity and inference-mode Dropout nodes, which block TensorRT's fusions. Exact.

    Mutates `graph` and returns the names of the removed nodes.
    """
    removed = []
    for node in list(graph.nodes):
        unused_mask = not any(t.outputs or is_output(graph, t) for t in node.outputs[1:])
        if node.op != "Identity" and not (node.op == "Dropout" and unused_mask):
            continue
        source, result = node.inputs[0], node.outputs[0]
        maker = producer(source)
        if not is_output(graph, result):
            bypass(graph, node)
        elif maker is not None and not is_output(graph, source):
            detach(node)
            redirect(source, result)
            replace_output(maker, source, result)
        else:
            continue
        removed.append(node.name)
    tidy(graph)
    return removed
