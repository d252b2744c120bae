"""Detectors that take the image's size as another input, on every path that feeds them."""

import json

import numpy as np
import onnx
import pytest

from engine_builder.engine.serving_graph.derive import derive
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from quantrt import load
from quantrt.errors import InputError
from quantrt.options import EngineChoice, Precision
from quantrt.runtime.tensorrt.options import EngineOptions
from tests.commands import quantrt
from tests.doubles.machines import pretend_gpu, require_pycuda
from tests.graphs import model_of

BOX = np.array([0.25, 0.5, 0.75, 1.0])
IMAGE = "float[N,3,32,64] images"


def detector(inputs, name, order=(0, 1, 0, 1), box=BOX):
    """One box of class 2, as fractions times the size input. Its score follows the image's brightness."""
    text = f"""g ({inputs}) => (int64[N,1] labels, float[N,1,4] boxes, float[N,1] scores) {{
        c = Conv(images, w)  p = GlobalAveragePool(c)  f = Flatten(p)  scores = Sigmoid(f)
        zero = Mul(scores, nothing)  two = Add(zero, class)  labels = Cast<to=7>(two)
        real = Cast<to=1>({name})  sides = Gather<axis=1>(real, order)  flat = Mul(sides, box)
        rows = Add(flat, zero)  boxes = Unsqueeze(rows, axis) }}"""
    constants = {"w": np.ones((1, 3, 1, 1), np.float32), "nothing": 0.0, "class": 2.0}
    return model_of(text, order=np.array(order), box=np.float32(box), axis=np.array([1]), **constants)


def build(model, folder, spec="", **options):
    onnx.save(model, folder / "m.onnx")
    (folder / "s.toml").write_text(f'preset = "rt-detr-final"\n{spec}')
    options = {"engine": EngineChoice.NONE, "precision": Precision.FP32, **options}
    files = {"model": folder / "m.onnx", "config": folder / "s.toml", "out": folder / "b"}
    return build_bundle(BuildOptions(**files, **options)).bundle


@pytest.fixture(scope="module")
def bundle(scene_folder, tmp_path_factory):
    model = detector(f"{IMAGE}, int64[N,2] orig_target_sizes", "orig_target_sizes")
    return build(model, tmp_path_factory.mktemp("sized"), calib=scene_folder, precision=Precision.INT8)


@pytest.mark.parametrize(
    ("inputs", "name", "keys", "spec"),
    [
        (f"{IMAGE}, int64[N,2] orig_target_sizes", "orig_target_sizes", {}, ""),
        (f"{IMAGE}, float[N,2] image_shape", "image_shape", {"order": (1, 0, 1, 0)}, ""),
        (f"{IMAGE}, float[N,2] scale_factor", "scale_factor", {"box": BOX * [64, 32, 64, 32]}, ""),
        (f"{IMAGE}, int32[1,2] own", "own", {}, '[inputs]\nown = "width_height"'),
    ],
)
def test_each_image_of_a_batch_gets_its_box_in_its_own_pixels(inputs, name, keys, spec, tmp_path):
    images = [np.full((*size, 3), 99, np.uint8) for size in ((100, 300), (80, 40), (7, 9))]
    with load(build(detector(inputs, name, **keys), tmp_path, spec).path, backend="onnxruntime") as model:
        feeds, framings = zip(*map(model.prepare, images), strict=True)
        results = [*map(model.finish, model.infer(feeds), framings), model.predict(images[0]).result]

    for image, found in zip([*images, images[0]], results, strict=True):
        np.testing.assert_allclose(found.boxes_xyxy, [BOX * np.tile(image.shape[1::-1], 2)], rtol=1e-5)


def test_images_calibrate_and_gate_it_and_the_model_keeps_both_inputs(bundle, scene_folder):
    manifest = bundle.manifest
    assert [one.name for one in manifest.inputs] == ["images", "orig_target_sizes"]
    assert manifest.accuracy.samples and all(each.passed for each in manifest.accuracy.measures)
    evaluation = evaluate(EvalOptions(bundle=bundle.path, data=scene_folder, backend="onnxruntime"))
    # Its box ignores the image, so the spec check withholds a pass. The measures are still taken.
    passed = {each.name: each.passed for each in evaluation.accuracy.measures}
    assert evaluation.accuracy.samples == 32 and passed["box_iou"] and all(passed.values())


def test_the_image_engine_takes_only_pixels_and_still_batches(bundle):
    graph, rng = load_graph(bundle.model_path), np.random.default_rng(0)
    pixels = rng.integers(0, [[[[40]]], [[[256]]]], (2, 32, 64, 3)).astype(np.uint8)
    feeds = {
        "images": pixels.transpose(0, 3, 1, 2) / np.float32(255),
        "orig_target_sizes": np.array([[64, 32]] * 2),
    }
    wanted = Runner(graph.copy())(feeds)

    serving = derive(graph, bundle.manifest, EngineOptions.of(bundle.manifest), [feeds])

    assert serving.batches and list(serving.profile) == ["pixels"]
    for name, values in Runner(serving.graph)({"pixels": pixels}).items():
        np.testing.assert_allclose(values, wanted[name], rtol=1e-5)


def test_tensorrt_gives_the_same_box(bundle, scene_folder, tmp_path):
    require_pycuda()
    flags = [scene_folder / "00.jpg", "--backend", "tensorrt", "--json"]
    done = quantrt("predict", bundle.path, *flags, env=pretend_gpu(tmp_path, "10.3"))
    (reply,) = json.loads(done.stdout)["results"]
    assert reply["backend"] == "tensorrt"
    assert (
        reply["detections"][0]["box"]
        == (BOX * [reply["image"][side] for side in ("width", "height") * 2]).tolist()
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", r"takes 'images'.*'own' int64 \[\?, 2\].*NAME = \"width_height\""),
        ('[inputs]\nonw = "width_height"', "fills in 'onw', but that is no input of two numbers"),
        ('[inputs]\nimages = "scale"', "fills in 'images', but that is no input of two numbers"),
        ('[inputs]\nown = "size"', "width_height"),
    ],
)
def test_an_input_that_nothing_explains_is_refused_with_the_fix(spec, message, tmp_path):
    with pytest.raises(InputError, match=message):
        build(detector(f"{IMAGE}, int64[N,2] own", "own"), tmp_path, spec)
