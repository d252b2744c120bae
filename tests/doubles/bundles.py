"""Small bundles made straight from ONNX text, for graphs that `quantrt build` would change or refuse."""

import numpy as np
import onnx

from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, MANIFEST, MODEL, Bundle
from quantrt.bundle.manifest import Coverage, Manifest, Source
from quantrt.files import sha256_of
from quantrt.tensors import FREE, TensorSpec

# One Conv in INT8 and one in float, with a free batch and an int64 output.
HALF_QUANTIZED = """g (float[N,16,8,8] x) => (float[N,16,8,8] y, int64[N,8,8] best)
    <float s = {0.03}, int8 z = {0}> {
    xq = QuantizeLinear(x, s, z)   xd = DequantizeLinear(xq, s, z)
    wq = QuantizeLinear(w, s, z)   wd = DequantizeLinear(wq, s, z)
    a = Conv<pads=[1,1,1,1]>(xd, wd)   b = Relu(a)   y = Conv<pads=[1,1,1,1]>(b, w)
    best = ArgMax<axis=1, keepdims=0>(x) }"""
FLOAT_CONV = "g (float[1,16,8,8] x) => (float[1,16,8,8] y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
UNKNOWN_OPERATOR = "g (float[1,4] x) => (float[1,4] y) { y = custom.Frobnicate(x) }"
WITH_NMS = """g (float[1,6,4] x, float[1,1,6] p) => (int64[K,3] kept, float[1,1,6] scores)
    <int64[1] most = {6}, float[1] iou = {0.5}, float[1] least = {0.6}> {
    boxes = Abs(x)   scores = Sigmoid(p)   kept = NonMaxSuppression(boxes, scores, most, iou, least) }"""
SAMPLE_SIZE = 4


def make_bundle(folder, text=HALF_QUANTIZED, precision="int8", *, sample_shapes=None):
    """`w`, where the graph uses it, is a seeded 3x3 weight. Free dimensions are sampled at SAMPLE_SIZE."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17, "custom": 1]> {text}')
    if any("w" in node.input for node in model.graph.node):
        weight = np.random.default_rng(0).normal(0, 0.3, (16, 16, 3, 3)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    for node in model.graph.node:
        node.name = node.output[0]
    folder.mkdir(parents=True)
    onnx.save(model, folder / MODEL)
    inputs = [_spec(value) for value in model.graph.input]
    sampled = {one.name: [SAMPLE_SIZE if size == FREE else size for size in one.shape] for one in inputs}
    manifest = Manifest(
        source=Source(path="model.onnx", sha256=""),
        model_sha256=sha256_of(folder / MODEL),
        precision=precision,
        inputs=inputs,
        outputs=[_spec(value) for value in model.graph.output],
        sample_shapes=sampled if sample_shapes is None else sample_shapes,
        coverage=Coverage(layers=0, int8_layers=0, int8_multiply_add_share=0),
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json())
    return Bundle.open(folder)


def make_implicit_bundle(folder):
    """An INT8 bundle with its float graph, and a cache that covers the first Conv only."""
    bundle = make_bundle(folder)
    make_bundle(folder.with_name("float"), HALF_QUANTIZED.replace("(xd, wd)", "(x, w)"))
    (folder.with_name("float") / MODEL).rename(folder / FLOAT_MODEL)
    (folder / CALIBRATION_CACHE).write_text("TRT-7103-EntropyCalibration2\nx: 3cf5c28f\nb: 3e000000\n")
    return bundle


def _spec(value):
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    return TensorSpec(
        name=value.name, dtype=dtype, shape=[size.dim_value or FREE for size in tensor.shape.dim]
    )
