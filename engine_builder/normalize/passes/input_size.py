"""Change the input size of a fully convolutional model that was exported at a dummy size."""

import onnx_graphsurgeon as gs

from engine_builder.ir.edit import all_nodes, optional_input, values_of
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.run import RunError, Runner, noise_feeds
from quantrt.errors import InputError
from quantrt.tensors import Shape, show_shape


def resize_input(graph: gs.Graph, shape: Shape) -> None:
    """Give the graph's one input another shape. Mutates `graph`, unless it raises InputError.

    The graph must show that it has no size built in: it runs at `shape`, and every output's size follows the
    input's. A model that scales boxes by a constant would otherwise give wrong results in silence.
    """
    own = tensor_spec(graph.inputs[0])

    def refusal(cause: str) -> InputError:
        return InputError(
            f"The model takes {own}, and cannot be changed to {show_shape(shape)}: {cause}\n"
            "Remove 'height' and 'width' from the spec, or export the model at that size."
        )

    for node in all_nodes(graph):
        if node.op == "Resize" and values_of(optional_input(node, 3)) is not None:
            raise refusal(f"Resize '{node.name}' has a fixed size.")
    try:
        old, new = (_output_shapes(graph, each) for each in (own.shape, shape))
    except RunError as error:
        raise refusal(str(error).splitlines()[0]) from error
    for tensor, before, after in zip(graph.outputs, old, new, strict=True):
        if after[:1] != shape[:1] or after[1:] == before[1:]:
            raise refusal(
                f"its output '{tensor.name}' does not follow the input's size, which may be built in."
            )
    graph.inputs[0].shape = list(shape)
    for tensor, after in zip(graph.outputs, new, strict=True):
        tensor.shape = list(after)


def _output_shapes(graph: gs.Graph, shape: Shape) -> list[Shape]:
    trial = graph.copy()
    trial.inputs[0].shape = list(shape)
    for tensor in trial.outputs:
        tensor.shape = None
    return [values.shape for values in Runner(trial)(noise_feeds(trial)).values()]
