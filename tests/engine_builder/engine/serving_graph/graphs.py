"""Graphs from ONNX text, and running them."""

import numpy as np
import onnx

from engine_builder.ir.export import serialize
from engine_builder.ir.load import to_graph
from engine_builder.ir.run import Runner


def parse(text, opset=13, **weights):
    """Each keyword is a constant: its values, or the shape of seeded ones."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
    rng = np.random.default_rng(0)
    for name, given in weights.items():
        values = rng.normal(0, 0.3, given).astype(np.float32) if isinstance(given, tuple) else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return to_graph(model)


def run(graph, feeds):
    """The graph must be valid ONNX too."""
    model = onnx.load_from_string(serialize(graph))
    for output in model.graph.output:
        output.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(model)
    return Runner(graph)(feeds)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
