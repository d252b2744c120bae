"""Graphs for old parsers, run before and after."""

import numpy as np
import onnx
import pytest

from engine_builder.checks.targets import FIRST_RELEASE, Target
from engine_builder.engine.legacy.graph import graph_for
from engine_builder.ir.load import load_graph
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.quantize.caches.formats import read_cache
from quantrt import InputError
from quantrt.options import Effort, EngineChoice
from tests.commands import SAMPLES
from tests.engine_builder.engine.serving_graph.graphs import normal, parse, run

X = {"x": normal(1, 4, 6, 6)}
CONSTANTS = {
    "one": [1],
    "parts": [1, 3],
    "sizes": [1, 4, 12, 12],
    "flat": [1, 4, 36],
    "twice": [1.0, 1, 2, 2],
}
LINEAR = 'Resize<mode="linear", coordinate_transformation_mode="{}">'
STEPS = [
    "{y} = HardSwish({x})",
    "{y} = Softmax<axis=1>({x})",
    "{y} = LogSoftmax({x})",
    "{y}a = Mul({x}, gain)  {y} = Round({y}a)",
    "{y} = LayerNormalization({x}, gain, gain)",
    "{y}a = ReduceSum({x}, one)  {y} = Sub({x}, {y}a)",
    "{y}a = Unsqueeze({x}, one)  {y} = Squeeze({y}a, one)",
    "{y}a, {y}b = Split<axis=1>({x}, parts)  {y} = Concat<axis=1>({y}b, {y}a)",
    "{y}a = GreaterOrEqual({x}, gain)  {y} = Where({y}a, {x}, gain)",
    "{y}s = Shape({x})  {y}a = Reshape<allowzero=1>({x}, flat)  {y} = Reshape({y}a, {y}s)",
]
RESIZES = [
    "Resize(t4, , twice)",
    "Resize(t4, , , sizes)",
    LINEAR.format("asymmetric") + "(t4, , , sizes)",
    LINEAR.format("align_corners") + "(t4, , twice)",
    LINEAR.format("half_pixel") + "(t4, , , sizes)",
]


def graph_of(body, kinds=("float", "float")):
    constants = {
        name: np.array(v, np.float32 if name == "twice" else np.int64) for name, v in CONSTANTS.items()
    }
    return parse(
        f"g ({kinds[0]}[N,4,6,6] x) => ({kinds[1]}[A,B,C,D] y) {{ {body} }}", 17, gain=(6,), **constants
    )


def assert_fits_tensorrt_7(graph):
    assert graph.opset == 11
    assert {FIRST_RELEASE[node.op] for node in graph.nodes} == {(7, 1)}
    assert {np.dtype(tensor.dtype).name for tensor in (*graph.inputs, *graph.outputs)} == {"float32"}


@pytest.mark.parametrize("seed", range(20))
def test_opset_11_gives_the_same_on_other_inputs(seed):
    steps = [STEPS[seed % 10], *np.random.default_rng(seed).choice(STEPS, 3)]
    body = " ".join(step.format(x=f"t{index}", y=f"t{index + 1}") for index, step in enumerate(steps))
    source = graph_of(f"t0 = Neg(x) {body} y = {RESIZES[seed % 5]}")

    lowered = graph_for(Target.JETPACK_4_4, source, X)

    assert_fits_tensorrt_7(lowered)
    feeds = {"x": normal(1, 4, 6, 6, seed=seed + 1)}
    np.testing.assert_allclose(run(lowered, feeds)["y"], run(source, feeds)["y"], atol=2e-4)


def test_8_bit_inputs_and_outputs_become_floats_of_the_same_values():
    source = graph_of("f = Cast<to=1>(x)  s = Sqrt(f)  r = Round(s)  y = Cast<to=2>(r)", ("uint8", "uint8"))
    codes = np.arange(144, dtype=np.uint8).reshape(1, 4, 6, 6)

    lowered = graph_for(Target.JETPACK_4_4, source, {"x": codes})

    assert_fits_tensorrt_7(lowered)
    np.testing.assert_array_equal(run(lowered, {"x": np.float32(codes)})["y"], run(source, {"x": codes})["y"])
    assert graph_for(Target.JETPACK_5, source, {"x": codes}).inputs[0].dtype == np.uint8


@pytest.mark.parametrize(
    ("body", "words"),
    [("y = Sign(x)", "does not support Sign"), ('y = Resize<mode="cubic">(x, , twice)', "cubic")],
)
def test_what_has_no_old_form_is_named(body, words):
    with pytest.raises(InputError, match=f"TensorRT 7.1.*{words}"):
        graph_for(Target.JETPACK_4_4, graph_of(body), X)


def assert_jetpack_4_4_is_served(out, **options):
    options |= {"engine": EngineChoice.NONE, "effort": Effort.FAST, "gate": False, "max_samples": 8}
    bundle = build_bundle(BuildOptions(out=out, targets=["JetPack 4.4"], **options)).bundle
    folder = out / "targets" / "jetpack4.4"
    assert {path.name for path in folder.iterdir()} - {"labels.txt"} == {
        *("build-engine.sh", "calibration.cache", "float.onnx"),
        *("probe.npz", "run.py", "spec.json"),
    }
    onnx.checker.check_model(folder / "float.onnx", full_check=True)
    graph, cache = load_graph(folder / "float.onnx"), read_cache(folder)
    assert_fits_tensorrt_7(graph)
    assert cache.header == "TRT-7103-EntropyCalibration2"
    assert {node.inputs[0].name for node in graph.nodes if node.op == "Conv"} <= set(cache.scales)
    with np.load(out / "probe.npz") as probe:
        feeds = {spec.name: probe[f"1/input/{spec.name}"] for spec in bundle.manifest.inputs}
    np.testing.assert_equal(run(graph, feeds), run(load_graph(out / "float.onnx"), feeds))


def test_run_time_scales_reach_jetpack_4_4(scene_folder, tmp_path):
    sample = {"model": SAMPLES / "detector.onnx", "config": SAMPLES / "detector.toml"}
    assert_jetpack_4_4_is_served(tmp_path / "b", calib=scene_folder, **sample)


def test_the_first_founding_report_reaches_jetpack_4_4(shared, tmp_path):
    case = shared / "corpus" / "tf23_yolo_runtime_scale"
    assert_jetpack_4_4_is_served(tmp_path / "b", model=case / "model.onnx", calib=case / "calib.npz")


@pytest.mark.large
def test_yolox_nano_reaches_jetpack_4_4(shared, tmp_path):
    model, pictures = shared / "models/yolox_nano/model.onnx", shared / "images/calib/images"
    assert_jetpack_4_4_is_served(tmp_path / "b", model=model, preset="yolox", calib=pictures, recovery=False)
