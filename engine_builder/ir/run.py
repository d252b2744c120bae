"""Run a graph on the CPU with ONNX Runtime, optionally returning intermediate tensors."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.export import serialize, skeleton, tensor_spec
from quantrt.errors import InputError
from quantrt.runtime.cpu import cpu_session, load_onnxruntime
from quantrt.tensors import FREE, Array, Shape, Tensors

# Divisible by the strides of the usual backbones.
_GUESSED_SIDE = 224


class RunError(InputError):
    """ONNX Runtime rejected the graph or its input."""

    def __init__(self, action: str, cause: Exception) -> None:
        # Its messages start with C++ file names and signatures.
        text = re.sub(
            r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ [^\n]*?\)( const)? ", "", str(cause)
        )
        super().__init__(
            f"ONNX Runtime cannot {action}: {' '.join(text.split())[:600]}\n"
            "quantrt measures a model by running it on the CPU. Check the export, and the input's size."
        )


class Runner:
    """Runs a graph and returns the tensors named in `outputs` (default: the graph's outputs).

    By default it starts immediately and shares the weights' memory. With `fast`, it copies the weights and
    optimizes the graph, which pays off after a few runs.
    """

    def __init__(self, graph: gs.Graph, outputs: Sequence[str] | None = None, *, fast: bool = False) -> None:
        wanted = (
            [tensor.name for tensor in graph.outputs] if outputs is None else list(dict.fromkeys(outputs))
        )
        inputs = {tensor.name for tensor in graph.inputs}
        self._echoed = [name for name in wanted if name in inputs]
        self._outputs = [name for name in wanted if name not in inputs]
        self._weights: Tensors = {}
        if fast:
            data = serialize(graph, self._outputs)
        else:
            model, self._weights = skeleton(graph, self._outputs)
            data = model.SerializeToString()
        load_onnxruntime()  # A fault of the machine must not be blamed on the graph.
        try:
            self._session = cpu_session(data, optimize=fast)
        except Exception as error:  # ONNX Runtime's exceptions share no base class.
            raise RunError("load the model", error) from error

    def __call__(self, feeds: Mapping[str, Array]) -> Tensors:
        try:
            results = self._session.run(self._outputs, {**self._weights, **feeds}) if self._outputs else []
        except Exception as error:
            raise RunError("run the model", error) from error
        return {
            **{name: feeds[name] for name in self._echoed},
            **dict(zip(self._outputs, results, strict=True)),
        }


def can_load(graph: gs.Graph) -> bool:
    """Check whether ONNX Runtime can load the graph."""
    try:
        Runner(graph)
    except RunError:
        return False
    return True


def guessed_shapes(graph: gs.Graph) -> dict[str, Shape]:
    """Guess input shapes when there is no data: batch 1, and 224 for other dynamic dimensions."""
    return {
        spec.name: tuple(
            n if n != FREE else _GUESSED_SIDE if axis else 1 for axis, n in enumerate(spec.shape)
        )
        for spec in map(tensor_spec, graph.inputs)
    }


def noise_feeds(graph: gs.Graph, seed: int = 0) -> Tensors:
    """Generate seeded random inputs, suitable only for comparing two graphs."""
    rng, shapes, feeds = np.random.default_rng(seed), guessed_shapes(graph), {}
    for spec in map(tensor_spec, graph.inputs):
        dtype, shape = np.dtype(spec.dtype), shapes[spec.name]
        if dtype.kind == "f":
            feeds[spec.name] = np.asarray(rng.random(shape), dtype)
        elif dtype.kind in "iu" and dtype.itemsize == 1:
            feeds[spec.name] = np.asarray(rng.integers(0, 256, shape)).astype(dtype)
        else:
            feeds[spec.name] = np.ones(shape, dtype)
    return feeds
