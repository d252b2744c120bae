"""The image graph equals `model.onnx` plus the steps that the CPU would take."""

import numpy as np
import pytest

from engine_builder.engine.serving_graph.derive import derive
from engine_builder.engine.serving_graph.labels import append_argmax
from engine_builder.engine.serving_graph.pixels import as_pixels, prepend_preprocessing
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from quantrt.bundle import Bundle
from quantrt.demo.scenes import make_scene
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.spec.pipeline import Pipeline
from quantrt.vision.decoders.semantic import Semantic
from quantrt.vision.preprocess import Preprocess, frame, preprocess
from tests.engine_builder.engine.serving_graph.graphs import normal, parse, run

ONNX_TYPES = {"float32": "float", "float16": "float16", "uint8": "uint8", "int8": "int8"}


def pixel_settings(settings):
    return settings.model_copy(
        update={"layout": "NHWC", "channel_order": settings.channel_order.replace("BGR", "RGB")}
    )


@pytest.mark.parametrize("order", ["RGB", "BGR", "GRAY"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ONNX_TYPES)
def test_normalization_in_the_graph_is_exact(dtype, layout, order):
    rng = np.random.default_rng([len(dtype), len(order), ord(layout[1])])
    mean, std = rng.uniform(0, 200, 3).tolist(), rng.uniform(1, 80, 3).tolist()
    settings = Preprocess(height=6, width=10, layout=layout, channel_order=order, mean=mean, std=std)
    picture = rng.integers(0, 256, (9, 7, 3), np.uint8)
    tensor, pixels = (
        preprocess(picture, settings, dtype)[0],
        preprocess(picture, pixel_settings(settings), "uint8")[0],
    )
    shape = list(tensor.shape)
    graph = parse(f"g ({ONNX_TYPES[dtype]}{shape} x) => (float{shape} y) {{ f = Cast<to=1>(x)  y = Neg(f) }}")
    wanted = run(graph, {"x": tensor})

    assert prepend_preprocessing(graph, settings)
    assert (tensor_spec(graph.inputs[0]).dtype, tensor_spec(graph.inputs[0]).shape) == ("uint8", pixels.shape)
    assert [node.op for node in graph.inputs[0].outputs] == ["Cast"], "TensorRT takes uint8 only into a Cast"
    np.testing.assert_equal(run(graph, {graph.inputs[0].name: pixels}), wanted)
    np.testing.assert_array_equal(as_pixels(tensor, settings), pixels)


def test_a_model_that_computes_on_its_codes_keeps_its_input():
    graph = parse("g (uint8[1,3,2,2] x) => (uint8[1,3,2,2] y) { y = Transpose<perm=[0,1,3,2]>(x) }")
    assert not prepend_preprocessing(graph, Preprocess(height=2, width=2, layout="NCHW"))
    assert [node.op for node in graph.nodes] == ["Transpose"]


@pytest.mark.parametrize(
    ("shape", "kind", "body", "label_type"),
    [
        ([1, 5, 12, 16], "float", "y = Neg(x)", np.uint8),
        ([1, 5, 3, 4], "float", "y = Neg(x)", np.uint8),
        ([1, 6, 8, 5], "float", "y = Neg(x)", np.uint8),
        ([1, 300, 12, 16], "float", "y = Neg(x)", np.int32),
        ([1, 5, 12, 16], "int64", "y = ArgMax<axis=1>(x)", np.uint8),
    ],
    ids=["logits", "small logits", "NHWC", "300 classes", "own argmax"],
)
def test_the_label_map_is_the_decoder_s(shape, kind, body, label_type):
    graph = parse(f"g (float{shape} x) => ({kind}[A,B,C,D] y, float{shape} aux) {{ {body}  aux = Abs(x) }}")
    feeds, framing = {"x": normal(*shape)}, frame((30, 20), Preprocess(height=12, width=16))
    wanted = Semantic().decode(list(run(graph, feeds).values()), framing)

    assert append_argmax(graph, Semantic(), (12, 16), feeds)
    (labels,) = run(graph, feeds).values()
    assert labels.dtype == label_type
    np.testing.assert_equal(vars(Semantic().decode([labels], framing)), vars(wanted))


@pytest.mark.parametrize("name", ["detector", "segmenter"])
def test_the_samples_give_the_same_results_in_a_batch_of_pixels(request, name):
    bundle = Bundle.open(request.getfixturevalue(f"{name}_bundle"))
    manifest, graph = bundle.manifest, load_graph(bundle.model_path)
    plain, run_plain = Pipeline(manifest.spec, manifest.inputs[0], manifest.outputs), Runner(graph.copy())
    prepared = [plain.prepare(make_scene(np.random.default_rng(seed)).rgb) for seed in (7, 8, 9)]

    serving = derive(graph, manifest, EngineOptions.of(manifest), [prepared[0][0]])

    (image,) = serving.graph.inputs
    pixels = [as_pixels(*feeds.values(), manifest.spec.preprocess) for feeds, _ in prepared]
    outputs = run(serving.graph, {image.name: np.concatenate(pixels)})
    assert serving.batches and serving.profile[image.name].max[0] == 8
    for row, (feeds, framing) in enumerate(prepared):
        own = {key: values[row : row + 1] for key, values in outputs.items()}
        found = Pipeline(manifest.spec, tensor_spec(image), serving.outputs).decode(own, framing)
        np.testing.assert_equal(vars(found), vars(plain.decode(run_plain(feeds), framing)))
