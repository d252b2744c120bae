"""Infer the types and shapes of intermediate tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.export import skeleton
from quantrt.tensors import FREE, Shape


class TensorType(NamedTuple):
    element: int  # an onnx.TensorProto type
    shape: Shape | None


def infer_types(graph: gs.Graph, input_shapes: Mapping[str, Shape] | None = None) -> dict[str, TensorType]:
    """Run ONNX shape inference. Tensors that it cannot infer are omitted.

    `input_shapes` fixes the dynamic dimensions of the inputs.
    """
    model, _ = skeleton(graph)
    for info in model.graph.input:
        for dim, size in zip(
            info.type.tensor_type.shape.dim, (input_shapes or {}).get(info.name, ()), strict=False
        ):
            dim.dim_value = size
    for info in model.graph.output:  # Exporters often declare these wrongly.
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")
    try:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model.graph.ClearField("value_info")
    types = {t.name: TensorType(t.data_type, tuple(t.dims)) for t in model.graph.initializer}
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        tensor = info.type.tensor_type
        if tensor.elem_type:
            shape = tuple(dim.dim_value if dim.dim_value > 0 else FREE for dim in tensor.shape.dim)
            types[info.name] = TensorType(tensor.elem_type, shape if tensor.HasField("shape") else None)
    return types
