"""Move preprocessing into the graph, so that the CPU only resizes and uploads a quarter of the bytes."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from engine_builder.ir.edit import Editor, is_output, tidy, values_of
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.fold import fold_constants
from engine_builder.ir.operators import DEQUANTIZE
from quantrt.spec import Spec
from quantrt.tensors import Array
from quantrt.vision.preprocess import Preprocess

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def fix_size_inputs(graph: gs.Graph, spec: Spec) -> None:
    """Replace the inputs that the spec fills in with their values, which leaves only the image. Exact."""
    if not spec.inputs:
        return
    (image,) = (tensor for tensor in graph.inputs if tensor.name not in spec.inputs)
    sizes, graph.inputs = [tensor for tensor in graph.inputs if tensor is not image], [image]
    for tensor in sizes:
        batch = max(tensor_spec(image).shape[0], 1)
        tensor.to_constant(spec.inputs[tensor.name].values(spec.preprocess.size_hw, batch))
    fold_constants(graph)


def prepend_preprocessing(graph: gs.Graph, settings: Preprocess) -> bool:
    """Replace the input with uint8 NHWC pixels (RGB or grey) and the spec's normalization. Exact.

    The old input stays as an internal tensor, so that a calibration cache still applies. Returns False and
    changes nothing if the model computes on an 8-bit input without casting it to float.
    """
    (old,) = graph.inputs
    dtype, channels = tensor_spec(old).dtype, 1 if settings.channel_order == "GRAY" else 3
    shape = [old.shape[0], *settings.size_hw, channels]
    if dtype == "uint8" and settings.layout == "NHWC" and settings.channel_order != "BGR":
        old.shape = shape
        return True
    is_code = dtype in ("uint8", "int8")
    if is_output(graph, old) or (is_code and not all(map(_makes_float, old.outputs))):
        return False
    editor = Editor(graph)
    pixels = editor.variable("pixels")
    pixels.dtype, pixels.shape = np.dtype(np.uint8), shape
    result = _normalized(editor, pixels, settings, dtype)
    for reader in old.outputs if is_code else ():
        reader.op, reader.attrs, reader.inputs = "Identity", {}, [old]
    result.inputs[0].outputs[0] = old
    old.dtype = old.shape = None
    graph.inputs = [pixels]
    tidy(graph)
    return True


def _makes_float(node: gs.Node) -> bool:
    if node.op == DEQUANTIZE:
        return [np.ravel(values_of(tensor)).tolist() for tensor in node.inputs[1:]] == [[1], [0]]  # type: ignore[arg-type]
    return bool(node.op == "Cast" and node.attrs["to"] == _FLOAT)


def _normalized(editor: Editor, pixels: gs.Tensor, settings: Preprocess, dtype: str) -> gs.Variable:
    # TensorRT allows uint8 only as the input of a Cast, so that comes before the Transpose.
    x = editor.add("Cast", "pixels/float", [pixels], to=_FLOAT)
    axis, channels = 1 if settings.layout == "NCHW" else 3, pixels.shape[3]
    if settings.layout == "NCHW":
        x = editor.add("Transpose", "pixels/planes", [x], perm=[0, 3, 1, 2])
    if settings.channel_order == "BGR":
        x = editor.add(
            "Gather", "pixels/bgr", [x, editor.constant("pixels/order", [2, 1, 0], np.int64)], axis=axis
        )
    mean, std = _mean_and_std(settings, dtype)
    for op, values, idle in (("Sub", mean, 0), ("Div", std, 1)):
        if (values[:channels] != idle).any():
            shaped = values[:channels].reshape([channels if index == axis else 1 for index in range(4)])
            x = editor.add(op, f"pixels/{op}", [x, editor.constant(f"pixels/{op}/by", shaped)])
    return editor.add("Cast", "pixels/half", [x], to=_HALF) if dtype == "float16" else x


def _mean_and_std(settings: Preprocess, dtype: str) -> tuple[Array, Array]:
    if dtype in ("uint8", "int8"):
        return np.full(3, 128 if dtype == "int8" else 0, np.float32), np.ones(3, np.float32)
    return np.array(settings.mean, np.float32), np.array(settings.std, np.float32)


def as_pixels(tensor: Array, settings: Preprocess) -> Array:
    """Invert the normalization: return the uint8 pixels that gave `tensor`."""
    planes = tensor.transpose(0, 2, 3, 1) if settings.layout == "NCHW" else tensor
    mean, std = (values[: planes.shape[3]] for values in _mean_and_std(settings, tensor.dtype.name))
    pixels = np.rint(planes.astype(np.float32) * std + mean).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(pixels[..., ::-1] if settings.channel_order == "BGR" else pixels)
