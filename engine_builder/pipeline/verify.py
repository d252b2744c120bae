"""Validate the graph during a build, before the bundle is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.checks.portable import portable_form_problems
from engine_builder.ir.edit import STANDARD_DOMAINS, all_nodes
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import MAX_MODEL_BYTES, load_graph
from engine_builder.ir.operators import WEIGHTED
from engine_builder.ir.run import RunError, Runner
from engine_builder.normalize.passes.opset import HIGHEST_OPSET, nodes_needing_a_newer_opset
from quantrt.console import warn
from quantrt.errors import InputError
from quantrt.tensors import FREE, Tensors

# Elsewhere NaN can be a fill value, and infinity a mask or a bound.
_NEED_FINITE = (*WEIGHTED, "BatchNormalization", "InstanceNormalization", "LayerNormalization", "PRelu")
_NEED_NUMBERS = (*_NEED_FINITE, "Add", "Sub", "Mul", "Div", "Cast", "Transpose", "Reshape")


def check_weights(graph: gs.Graph) -> None:
    """Refuse weights that are NaN or infinite, or too many for one file once they are floats."""
    sizes = {}
    for node in all_nodes(graph):
        for slot, tensor in enumerate(node.inputs):
            if not isinstance(tensor, gs.Constant):
                continue
            values, sizes[tensor.name] = tensor.values, tensor.values.size
            is_weight = node.op in _NEED_FINITE or (node.op, slot) == ("QuantizeLinear", 0)
            if values.dtype.kind != "f" or not (is_weight or node.op in _NEED_NUMBERS):
                continue
            if faults := np.count_nonzero(~np.isfinite(values) if is_weight else np.isnan(values)):
                raise InputError(
                    f"The weights '{tensor.name}' of {node.op} '{node.name}' are NaN or infinite, "
                    f"at {faults} of {values.size} values. Training diverged: export an earlier checkpoint."
                )
    if (size_bytes := 4 * sum(sizes.values())) >= MAX_MODEL_BYTES:
        raise InputError(
            f"As floats, the model's weights take {size_bytes / 2**30:.1f} GiB, and the limit is 2 GiB, "
            "the most that one ONNX file holds. Use a smaller model, or split it."
        )


@contextmanager
def diagnose_invalid_source(path: Path, feeds: Tensors) -> Iterator[None]:
    """If a pass crashes, run the source model so that ONNX Runtime names the invalid node.

    Passes assume a valid graph. If the source does run, the original exception is re-raised.
    """
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        Runner(load_graph(path))(feeds)
        raise


def check_runs(graph: gs.Graph, feeds: Tensors, *, required: bool) -> Tensors | None:
    """Run the graph and return its outputs.

    Unless `required`, a failure that a plugin or a guessed input size could explain only warns, and returns
    None.
    """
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
    """Raise if the graph is not in the portable form. Warns about newer opsets and plugins."""
    if problems := portable_form_problems(graph):
        raise InputError(f"The model cannot be brought into a form that TensorRT takes: {problems[0]}")
    if newer := nodes_needing_a_newer_opset(graph):
        warn(
            f"'{newer[0]}' has no exact form in opset {HIGHEST_OPSET}, so it stays at {graph.opset}: "
            "TensorRT 8 may refuse it."
        )
    if custom := next((node for node in all_nodes(graph) if node.domain not in STANDARD_DOMAINS), None):
        warn(f"{custom.op} '{custom.name}' is not a standard operator: TensorRT needs a plugin for it.")
