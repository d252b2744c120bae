"""What only a run can show about a serving graph. A bundle stores it, so the device needs no ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs
from pydantic import BaseModel, Field, SkipValidation

from engine_builder.ir.run import RunError, Runner
from quantrt.errors import InputError
from quantrt.tensors import Tensors, TensorSpec


class GraphFacts(BaseModel, arbitrary_types_allowed=True):
    """Facts about one graph on one set of probes. What is missing is measured on first use."""

    run_error: str | None = None  # Empty if ONNX Runtime runs the graph.
    tensors: dict[str, TensorSpec] = {}
    batches: bool | None = None
    peaks: dict[str, float] | None = None
    outputs: SkipValidation[list[Tensors] | None] = Field(default=None, exclude=True)

    def why_not_runnable(self, graph: gs.Graph, feeds: Tensors) -> str:
        if self.run_error is None:
            try:
                self.specs(graph, [tensor.name for tensor in graph.outputs], feeds)
                self.run_error = ""
            except RunError as error:
                self.run_error = str(error).splitlines()[0]
        return self.run_error

    def specs(self, graph: gs.Graph, names: Sequence[str], feeds: Tensors) -> dict[str, TensorSpec]:
        """Return the types and shapes that the named tensors have on `feeds`."""
        if missing := [name for name in names if name not in self.tensors]:
            for name, array in Runner(graph, missing)(feeds).items():
                if not isinstance(array, np.ndarray):
                    raise InputError(f"'{name}' is a sequence, which no engine can give. Export without it.")
                self.tensors[name] = TensorSpec(name=name, dtype=array.dtype.name, shape=array.shape)
        return {name: self.tensors[name] for name in names}

    def outputs_on(self, graph: gs.Graph, probes: Sequence[Tensors]) -> list[Tensors]:
        """Return the finished serving graph's outputs, which an engine must reproduce."""
        if self.outputs is None:
            self.outputs = list(map(Runner(graph), probes))
        return self.outputs
