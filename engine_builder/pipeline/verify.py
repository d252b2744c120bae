"""Checks that stand between the passes and the bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_graphsurgeon as gs

from engine_builder.checks.portable import portable_form_problems
from engine_builder.ir.edit import STANDARD_DOMAINS, all_nodes
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import RunError, Runner
from engine_builder.normalize.passes.opset import HIGHEST_OPSET, nodes_needing_a_newer_opset
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.tensors import FREE, Tensors


@contextmanager
def diagnose_invalid_source(path: Path, feeds: Tensors) -> Iterator[None]:
    """Passes take a valid graph for granted. If one trips over a bad one, ONNX Runtime names the node."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        Runner(load_graph(path))(feeds)
        raise


def check_runs(graph: gs.Graph, feeds: Tensors, *, required: bool) -> Tensors | None:
    """The graph's outputs. Unless `required`, a plugin or a wrongly guessed input size only warns."""
    try:
        return Runner(graph)(feeds)
    except RunError as error:
        custom = any(node.domain not in STANDARD_DOMAINS for node in all_nodes(graph))
        guessed = any(FREE in tensor_spec(tensor).shape for tensor in graph.inputs)
        if required or not (custom or guessed):
            raise
        warn(f"The outputs were not checked. {str(error).splitlines()[0]}")
        return None


def check_portable(graph: gs.Graph) -> None:
    if problems := portable_form_problems(graph):
        raise InputError(f"The model cannot be brought into a form that TensorRT takes: {problems[0]}")
    if newer := nodes_needing_a_newer_opset(graph):
        warn(
            f"'{newer[0]}' has no exact form in opset {HIGHEST_OPSET}, so it stays at {graph.opset}: "
            "TensorRT 8 may refuse it."
        )
    if custom := next((node for node in all_nodes(graph) if node.domain not in STANDARD_DOMAINS), None):
        warn(f"{custom.op} '{custom.name}' is no standard operator: TensorRT needs a plugin for it.")
