"""Small graphs written as ONNX text, and ways to run and convert them."""

import numpy as np
import onnx
import onnxruntime
import pytest

from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.export import serialize
from engine_builder.ir.load import to_graph
from engine_builder.normalize.steps import normalize
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.quantize.placement import place
from engine_builder.quantize.plan import make_plan
from engine_builder.quantize.portable import portable_graph
from quantrt.options import EngineChoice, Method


def model_of(text, opset=17, **constants):
    """Keyword arguments become initializers. A bare float is float32."""
    ir_version = 8 if opset <= 18 else 10
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    for name, values in constants.items():
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    return model


def graph_of(text, opset=17, **constants):
    return to_graph(model_of(text, opset, **constants))


def as_model(graph):
    return graph if isinstance(graph, onnx.ModelProto) else onnx.load_from_string(serialize(graph))


def normal(*shape, seed=0, spread=1.0):
    return (spread * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(np.float32)


def codes(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min + 1, limits.max + 1, shape).astype(dtype)


def feeds_for(graph, seed=0):
    model, feeds = as_model(graph), {}
    constants = {tensor.name for tensor in model.graph.initializer}
    for position, info in enumerate(info for info in model.graph.input if info.name not in constants):
        shape = [dim.dim_value or 1 for dim in info.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        own = 100 * seed + position + 1
        floats = dtype.kind in "fb"
        feeds[info.name] = (
            normal(*shape, seed=own).astype(dtype) if floats else codes(*shape, dtype=dtype, seed=own)
        )
    return feeds


def run(graph, feeds=None):
    """All outputs as one flat array, from plain ONNX Runtime with no optimization."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(as_model(graph).SerializeToString(), options)
    outputs = session.run(None, feeds or feeds_for(graph))
    return np.concatenate([np.ravel(output).astype(np.float64) for output in outputs])


def sqnr(wanted, found):
    return 10 * np.log10(wanted.var() / max(np.mean((wanted - found) ** 2), 1e-30))


def ops(graph):
    return [node.op_type for node in as_model(graph).graph.node]


def lifted(model, **options):
    return normalize(to_graph(model), ChangeLog(), **options).model


def converted(model):
    """The portable form of a model that needs no data, checked."""
    float_model = lifted(model)
    plan = make_plan(float_model, place(float_model, can_measure=False), None, Method.MINMAX)
    return checked(as_model(portable_graph(float_model, plan)))


def built(model, folder, samples=16, **options):
    """(model.onnx, manifest) of a whole build, with `samples` of noise as its data: a count or the feeds."""
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "source.onnx")
    if samples:
        feeds = [feeds_for(model, seed) for seed in range(samples)] if isinstance(samples, int) else samples
        np.savez(folder / "data.npz", **{name: np.stack([each[name] for each in feeds]) for name in feeds[0]})
        options["calib"] = folder / "data.npz"
    result = build_bundle(
        BuildOptions(model=folder / "source.onnx", out=folder / "bundle", engine=EngineChoice.NONE, **options)
    )
    return checked(onnx.load(result.bundle.model_path)), result.bundle.manifest


def checked(model):
    """Asserts the portable form, apart from the product's own check of it."""
    onnx.checker.check_model(model, full_check=True)
    assert [(entry.domain, 13 <= entry.version <= 17) for entry in model.opset_import] == [("", True)]
    constants = constants_of(model)
    for node in model.graph.node:
        assert not any(word in node.op_type for word in ("QLinear", "Integer", "Dynamic"))
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = constants[node.input[1]], constants[node.input[2]]
            assert scale.dtype == np.float32 and np.isfinite(scale).all() and (scale > 0).all()
            assert zero.dtype == np.int8 and zero.shape == scale.shape and not zero.any()
            assert scale.ndim == 0 or [attribute.name for attribute in node.attribute] == ["axis"]
    return model


def constants_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def scales_at(model, node_name):
    """The scale behind each input of a node, or None where it is not dequantized."""
    constants, makers = constants_of(model), {node.output[0]: node for node in model.graph.node}
    (node,) = (node for node in model.graph.node if node.name == node_name)
    sources = [makers.get(name) for name in node.input]
    return [constants[n.input[1]] if n and n.op_type == "DequantizeLinear" else None for n in sources]


def int8_layers(model):
    layers = [node.name for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    return [name for name in layers if all(scale is not None for scale in scales_at(model, name)[:2])]


def change_names(manifest):
    return [change.name for change in manifest.changes]


# ONNX Runtime 1.23, the last for Python 3.10, truncates instead.
ROUNDS_FP16 = bool(
    run(
        model_of(
            "g (float16[1] x) => (int8[1] y) { y = QuantizeLinear(x, s, z) }",
            19,
            s=np.float16(1),
            z=np.int8(0),
        ),
        {"x": np.float16([0.9])},
    )[0]
)
needs_fp16_rounding = pytest.mark.skipif(not ROUNDS_FP16, reason="this ONNX Runtime truncates FP16 in Q")
