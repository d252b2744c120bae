"""From a cache to Q/DQ and back, and a cache for every activation."""

import json

import numpy as np
import onnx
import pytest

from engine_builder.ir.export import write_model
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.pipeline.summary import summarize
from engine_builder.quantize.caches.formats import format_tensorrt, read_cache
from engine_builder.quantize.caches.scales import complete_scales, layers_without_scales
from quantrt import InputError
from quantrt.options import EngineChoice
from tests.engine_builder.engine.serving_graph.graphs import normal, parse

NETWORK = """g (float[1,4,8,8] x) => (float[1,8,4,4] y) {
    a = Conv(x, w)   r = Relu(a)   b = Conv(r, w)   sum = Add(b, r)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(sum)   c = Conv(p, w)
    score = Sigmoid(c)   y = Concat<axis=1>(c, score) }"""
SCALES = {
    name: float(np.float32(0.01 + 0.003 * index))
    for index, name in enumerate(["x", "a", "r", "b", "sum", "p", "c"])
}


@pytest.fixture
def build(tmp_path):
    write_model(parse(NETWORK, w=(4, 4, 1, 1)), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", normal(8, 4, 8, 8))

    def build_with(scales, model=tmp_path / "model.onnx", **options):
        (tmp_path / "cache").write_text(format_tensorrt(scales or {}, "TRT-8601-EntropyCalibration2"))
        options = {"cache": tmp_path / "cache" if scales else None, "out": tmp_path / "b"} | options
        return build_bundle(BuildOptions(model=model, engine=EngineChoice.NONE, **options))

    return build_with


def test_cache_to_qdq_to_cache_returns_the_same_scales(build):
    result = build(SCALES | {"(Unnamed Layer* 0) [Constant]_output": 1.0})

    graph = onnx.load(result.bundle.model_path).graph
    constants = {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    pairs = [node.input for node in graph.node if node.op_type == "QuantizeLinear"]
    in_graph = {source: float(constants[scale]) for source, scale, _ in pairs if source not in constants}
    assert in_graph == {name: SCALES[name] for name in ("x", "r", "p")}
    assert read_cache(result.bundle.path).scales == SCALES
    assert "covers 3 of the 3 tensors that layers read" in summarize(result)


def test_a_layer_without_a_scale_is_refused_unless_there_is_data(build, tmp_path):
    partial = {name: scale for name, scale in SCALES.items() if name != "r"}
    with pytest.raises(InputError, match=r"covers 2 of the 3 .* no scale for 'r'"):
        build(partial)

    bundle = build(partial, calib=tmp_path / "data.npy").bundle
    assert bundle.manifest.imported_cache.missing == ["r"]
    assert read_cache(bundle.path).scales["x"] == SCALES["x"]


def test_another_model_s_cache_and_a_quantized_model_are_refused(build, tmp_path):
    with pytest.raises(InputError, match=r"another model's cache.*'conv1'"):
        build({"x": 1.0, "conv1": 1.0, "conv2": 1.0})
    with pytest.raises(InputError, match="already quantized"):
        build(SCALES, model=build(SCALES).bundle.model_path, out=tmp_path / "other")


def test_a_bundle_s_cache_fits_only_its_own_float_graph(build, tmp_path):
    first = build(None, calib=tmp_path / "data.npy", out=tmp_path / "first").bundle.path
    change = {"name": "equalize_channels", "description": "", "kind": "exact", "nodes": ["b"]}
    manifest = json.loads((first / "manifest.json").read_text()) | {"changes": [change]}
    (first / "manifest.json").write_text(json.dumps(manifest))
    write_model(parse(NETWORK, w=2 * normal(4, 4, 1, 1)), tmp_path / "model.onnx")

    with pytest.raises(InputError, match=r"float\.onnx"):
        build(None, cache=first)
    assert read_cache(build(None, cache=first, model=first / "float.onnx").bundle.path) == read_cache(first)


def test_a_full_cache_has_every_activation_but_the_decode_tail(build, tmp_path):
    bundle = build(None, calib=tmp_path / "data.npy", full_cache=True).bundle
    assert set(read_cache(bundle.path).scales) == set(SCALES)


def test_without_data_only_what_follows_from_known_scales_is_added():
    graph = parse(NETWORK, w=(4, 4, 1, 1))
    scales = complete_scales(graph, {"x": 1.0, "r": 2.0, "p": 3.0}, None)

    assert scales == {"x": 1.0, "a": 2.0, "r": 2.0, "sum": 3.0, "p": 3.0}
    assert layers_without_scales(graph, scales) == ["b", "c"]
