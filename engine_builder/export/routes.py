"""Choose and run one of PyTorch's two ONNX exporters. Each fails on some models that the other supports."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from engine_builder.export.request import require
from engine_builder.export.symbolics import more_quantized_operators

Exporter = Literal["torchscript", "dynamo"]


def exporters_for(module: Any) -> tuple[Exporter, ...]:
    """Return the exporters that may support `module`, fastest first."""
    parts = list(module.modules())
    if any(is_exported_graph(part) for part in parts):
        return ("dynamo",)
    if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
        return ("torchscript",)
    return ("torchscript", "dynamo")


def is_exported_graph(module: Any) -> bool:
    """Return whether `module` comes from torch.export or PT2E, whose graphs call ATen operators directly."""
    return isinstance(module, torch.fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in module.graph.nodes
    )


def write_onnx(
    module: Any,
    example: tuple[Any, ...],
    path: Path,
    exporter: Exporter,
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> None:
    options: dict[str, Any] = {"dynamo": False, "opset_version": 17}
    if exporter == "dynamo":
        require("onnxscript")
        options = {"dynamo": True, "opset_version": 18, "external_data": False, "verbose": False}
    with more_quantized_operators(), _without_graph_dumps(), torch.no_grad():
        if exporter == "torchscript" and any(map(_is_opaque, module.modules())):
            module = torch.jit.trace(module, example, check_trace=False)
        torch.onnx.export(
            module, example, path, input_names=list(input_names), output_names=list(output_names), **options
        )


def _is_opaque(module: Any) -> bool:
    """Return whether the exporter's tracer fails on `module`: it is scripted or has packed weights."""
    packed = any(isinstance(value, torch.ScriptObject) for value in vars(module).values())
    return packed or isinstance(module, torch.jit.ScriptModule)


@contextlib.contextmanager
def _without_graph_dumps() -> Iterator[None]:
    """Silence file descriptor 1, where PyTorch's C++ prints the whole graph on a failure."""
    kept = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence the exporters' tracing warnings. The output comparison shows whether they mattered."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
