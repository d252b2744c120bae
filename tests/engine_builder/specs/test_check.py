"""The check of a given spec, and the search for a missing one, on the trained sample models."""

import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

import quantrt
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.pipeline.evaluate import EvalOptions, evaluate
from engine_builder.specs.check import check_spec
from engine_builder.specs.fit import fit_spec
from quantrt.errors import InputError
from quantrt.options import BackendChoice
from quantrt.spec.file import read_spec
from tests.commands import SAMPLES
from tests.commands import quantrt as command
from tests.graphs import model_of, normal

SIDE, COLOURS = 64, [(230, 30, 30), (30, 230, 30), (30, 30, 230)]


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Dark images, each with a bright square of 16 pixels."""
    folder, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for index in range(48):
        rgb, (x, y) = rng.integers(0, 40, (SIDE, SIDE, 3), np.uint8), 8 * rng.integers(1, 6, 2)
        rgb[y : y + 16, x : x + 16] = COLOURS[index % 3]
        Image.fromarray(rgb).save(folder / f"{index:02}.png")
    return folder


def square_finder(metadata=None):
    """A YOLOX with one stride that works: BGR from 0 to 255, with the classes red, green and blue.

    Each cell looks at the 16 pixels from its corner on. Too bright an input switches it off.
    """
    look, head = np.zeros((3, 3, 16, 16)), np.zeros((8, 3, 1, 1))
    look[range(3), range(3)] = 1 / 256
    head[4], head[[5, 6, 7], [2, 1, 0]] = 0.1, 0.1
    model = model_of(
        f"""g (float[1,3,{SIDE},{SIDE}] x) => (float[1,84,8] y) {{
            mean = Conv<strides=[8,8], pads=[0,0,8,8]>(x, look)
            logits = Conv(mean, head, bias)
            scores = Sigmoid(logits)
            cells = Mul(scores, keep)
            placed = Add(cells, box)
            flat = Reshape(placed, shape)
            fine = Transpose<perm=[0,2,1]>(flat)
            y = Concat<axis=1>(fine, coarse)
        }}""",
        look=look,
        head=head,
        bias=np.float32([0, 0, 0, 0, -25, -12, -12, -12]),
        keep=np.float32([0, 0, 0, 0, 1, 1, 1, 1]).reshape(8, 1, 1),
        box=np.float32([1, 1, np.log(2), np.log(2), 0, 0, 0, 0]).reshape(8, 1, 1),
        shape=np.array([1, 8, 64]),
        coarse=np.zeros((1, 20, 8)),
    )
    onnx.helper.set_model_props(model, metadata or {})
    return model


def constant(values, metadata=None):
    nodes = "m = ReduceMax<keepdims=0>(x) z = Mul(m, o) y = Add(z, v)"
    text = f"g (float[1,3,64,64] x) => (float{list(np.shape(values))} y) {{ {nodes} }}"
    model = model_of(text, o=0.0, v=np.float32(values))
    onnx.helper.set_model_props(model, metadata or {})
    return model


def classifier(last="Identity"):
    nodes = f"p = GlobalAveragePool(x) f = Flatten(p) l = Gemm(f, w, b) y = {last}(l)"
    text = f"g (float[1,3,64,64] x) => (float[1,3] y) {{ {nodes} }}"
    return model_of(text, w=100 * np.eye(3) - 33, b=np.zeros(3))


@pytest.fixture
def build(tmp_path):
    def build(model, spec=None, **options):
        onnx.save(model, tmp_path / "m.onnx")
        if spec:
            options["config"] = tmp_path / "s.toml"
            options["config"].write_text(spec)
        return quantrt.build(tmp_path / "m.onnx", tmp_path / "b", engine="none", precision="fp32", **options)

    return build


def test_a_decoder_that_only_fits_the_shapes_is_refused_and_the_right_one_named(build, squares, tmp_path):
    with pytest.raises(InputError, match=r"cannot be right(.|\n)*--preset yolox,"):
        build(square_finder(), preset="yolox-decoded", calib=squares)
    assert not (tmp_path / "b").exists()
    assert build(square_finder(), preset="yolox", calib=squares).manifest.accuracy.verdict == "pass"


def test_the_override_builds_but_never_passes_and_eval_checks_again(build, squares):
    bundle = build(square_finder(), preset="yolox-decoded", calib=squares, spec_check=False)
    options = {"bundle": bundle.path, "data": squares, "backend": BackendChoice.ONNXRUNTIME}
    for accuracy in (bundle.manifest.accuracy, evaluate(EvalOptions(**options, spec_check=False)).accuracy):
        assert accuracy.verdict == "unverified" and "--spec-check is off" in accuracy.reason
    with pytest.raises(InputError, match="--preset yolox,"):
        evaluate(EvalOptions(**options))


def test_ci_refuses_a_finished_bundle_that_passed_with_a_wrong_spec(build, tmp_path):
    bundle = build(classifier(), preset="yolo-cls", spec_check=False)
    manifest = bundle.manifest.model_dump(mode="json")
    (bundle.path / "manifest.json").write_text(json.dumps(manifest | {"accuracy": {"verdict": "pass"}}))
    done = command("ci", bundle.path, "--engine", "none", status=2, cwd=tmp_path)
    assert "outside 0 to 1" in done.stderr
    unchecked = command("ci", bundle.path, "--engine", "none", "--spec-check", "off", status=1, cwd=tmp_path)
    assert "--spec-check is off" in unchecked.stdout


ROW = [10, 10, 40, 50]
NAMED = 'preset = "yolo-end2end"\n[decoder]\ncolumns = ["box", "score", "class"]'
POSE = {"task": "pose", "names": "{0: 'person'}", "kpt_shape": "[17, 3]"}


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        (classifier(), 'preset = "yolo-cls"', 'outside 0 to 1; logits need activation = "softmax"'),
        (classifier("Softmax"), 'preset = "imagenet"', 'probabilities already, and need activation = "none"'),
        (constant([[[*ROW, 16, 0.55]]]), NAMED, "a score of 16, outside"),
        (constant([[[*ROW, 1, 0.8]]]), NAMED, "reads 0.8 as a class id"),
        (constant([[[0.1, 0.1, 0.6, 0.9, 0.9, 0]]]), NAMED, "a few pixels in its corner"),
        (constant([[[40, 50, 10, 10, 0.9, 0]]]), NAMED, "boxes are empty"),
        (constant(np.full((1, 56, 84), 657)), 'preset = "yolov8"', "a score of 657"),
        (constant(np.full((1, 56, 84), 0.0), POSE), 'preset = "yolov8"', "task 'pose'(.|\n)*yolov8-pose"),
        (
            constant(np.c_[[[30] * 4 + [0.5] * 60] * 84].T[None]),
            'preset = "yolov8-pose"',
            "keypoints lie far",
        ),
    ],
)
def test_what_cannot_be_right_is_refused_even_without_images(build, model, spec, message):
    with pytest.raises(InputError, match=message):
        build(model, spec)


def test_a_refusal_proposes_no_spec_that_the_images_could_not_decide_on(build, squares):
    with pytest.raises(InputError, match=r"logits need(.|\n)*no such fault: imagenet\.") as raised:
        build(classifier(), preset="yolo-cls", calib=squares)
    assert "[preprocess]" not in str(raised.value)


def test_results_that_stay_put_when_the_image_moves_are_unverified(build, squares):
    accuracy = build(constant([[[4, 4, 16, 16, 0.9, 0]]]), NAMED, calib=squares).manifest.accuracy
    assert accuracy.verdict == "unverified" and "follow a flip or a shift" in accuracy.reason


def test_an_object_at_every_position_is_unverified(build, squares):
    cells = np.tile(np.float32([[32], [32], [20], [20], [0.6]]), (1, 1, 1344))
    accuracy = build(constant(cells), 'preset = "yolov8"', calib=squares).manifest.accuracy
    assert accuracy.verdict == "unverified" and "at every position" in accuracy.reason


def test_a_classifier_need_not_ignore_position(build, squares):
    text = "g (float[1,3,64,64] x) => (float[1,3] y) { f = Flatten(x) y = MatMul(f, w) }"
    model = model_of(text, w=normal(3 * 64 * 64, 3, spread=0.1))
    spec = 'preset = "yolo-cls"\n[decoder]\nactivation = "softmax"'
    assert build(model, spec, calib=squares).manifest.accuracy.verdict == "pass"


def test_a_wrong_scaling_is_warned_of_with_the_better_one(build, squares, capsys):
    build(square_finder(), 'preset = "yolox"\n[preprocess]\nstd = 255', calib=squares)
    assert "(BGR, 0 to 255, letterbox_top_left) gives surer" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["detector", "segmenter"])
def test_nothing_speaks_against_the_spec_of_a_trained_model(name, scene_folder):
    graph = load_graph(SAMPLES / f"{name}.onnx")
    pipeline = fit_spec(read_spec(SAMPLES / f"{name}.toml"), graph)
    images = [np.asarray(Image.open(path)) for path in sorted(scene_folder.iterdir())]
    check = check_spec(pipeline, Runner(graph), images)
    assert (check.fault, check.doubt, check.warning) == (None, None, None) and check.evidence.convincing


def test_with_no_spec_the_search_finds_one_and_saves_it_for_editing(build, squares, capsys, tmp_path):
    found = build(square_finder(), calib=squares)
    printed, saved = capsys.readouterr().err, found.path / "spec.toml"
    assert (
        "Found the spec: yolox (BGR, 0 to 255, letterbox_top_left)" in printed
        and "BGR against RGB" in printed
    )
    assert found.manifest.accuracy.verdict == "pass"

    saved.write_text(saved.read_text() + "\n[decoder]\nscore_threshold = 0.6\n")
    with pytest.raises(InputError, match=r"would delete your .*spec\.toml"):
        build(square_finder(), calib=squares)
    again = build(square_finder(), config=saved).manifest.spec
    assert (again.preprocess, again.decoder.score_threshold) == (found.manifest.spec.preprocess, 0.6)
    assert "score_threshold" in saved.read_text()


def test_a_close_call_is_named_and_left_to_the_user(build, squares, tmp_path):
    with pytest.raises(InputError, match=r"Too close to call: (RGB against BGR|BGR against RGB)") as raised:
        build(classifier(), calib=squares)
    assert not (tmp_path / "b").exists()
    assert build(classifier(), str(raised.value).split("--config:")[1]).manifest.spec.task == "classification"


def test_too_few_images_decide_nothing(build, squares, tmp_path):
    with pytest.raises(InputError, match=r"Cannot tell.*1 image(.|\n)*yolox"):
        build(square_finder(), calib=shutil.copy(squares / "00.png", tmp_path))


@pytest.mark.parametrize(
    ("model", "preset"), [("yolox_nano/model.onnx", "yolox"), ("wild/nanodet_m_320.onnx", "nanodet")]
)
@pytest.mark.large
def test_the_search_finds_the_preset_of_a_real_model(shared, model, preset, tmp_path):
    images = shared / "images" / "calib" / "images"
    bundle = quantrt.build(
        shared / "models" / model, tmp_path / "b", calib=images, precision="fp32", engine="none"
    )
    assert read_spec(bundle.path / "spec.toml").spec == read_spec(preset=preset).spec
