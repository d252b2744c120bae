"""Give a model that was exported at a dummy size the size that its spec asks for."""

import onnx_graphsurgeon as gs

from engine_builder.ir.export import tensor_spec
from engine_builder.normalize.passes.input_size import resize_input
from quantrt.console import note
from quantrt.tensors import FREE, show_shape
from quantrt.vision.preprocess import Preprocess


def apply_spec_size(graph: gs.Graph, settings: Preprocess) -> None:
    """If `height` or `width` contradicts the model's only input, change that input. Mutates `graph`."""
    if len(graph.inputs) != 1 or not (settings.height or settings.width):
        return
    own = tensor_spec(graph.inputs[0])
    layout = settings.model_copy(update={"height": None, "width": None}).fitted_to(own, None).layout
    first = 2 if layout == "NCHW" else 1
    sides = own.shape[first : first + 2]
    wanted = (settings.height or sides[0], settings.width or sides[1])
    if FREE in sides or wanted == sides:
        return
    shape = (1, *own.shape[1:first], *wanted, *own.shape[first + 2 :])
    resize_input(graph, shape)
    note(f"The model declares {own}. It is fully convolutional, so it now takes {show_shape(shape)}.")
