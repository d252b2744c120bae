"""Where a build finds its spec, and what it says when there is none."""

import random

import numpy as np
import onnx
import pytest

from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt.errors import InputError
from quantrt.options import EngineChoice, Precision
from quantrt.spec.ultralytics import drafts_from_metadata
from tests.graphs import model_of, normal

NAMES = "{0: 'cat', 1: \"dog's <b>\"}"
V8 = {"task": "detect", "names": NAMES, "imgsz": "[64, 64]", "args": "{'nms': False}", "end2end": "False"}
PROTOTYPES = (1, 4, 16, 16)


@pytest.fixture
def build(tmp_path):
    def build(shapes, metadata=None, **options):
        outputs = ", ".join(f"float{list(shape)} y{i}" for i, shape in enumerate(shapes))
        nodes = " ".join(f"y{i} = Mul(m, c{i})" for i in range(len(shapes)))
        constants = {f"c{i}": normal(*shape) for i, shape in enumerate(shapes)}
        model = model_of(
            f"g (float[1,3,64,64] x) => ({outputs}) {{ m = ReduceMean<keepdims=0>(x) {nodes} }}", **constants
        )
        onnx.helper.set_model_props(model, metadata or {})
        onnx.save(model, tmp_path / "m.onnx")
        # The outputs are random numbers, which no spec can be right for.
        fixed = {"engine": EngineChoice.NONE, "precision": Precision.FP32, "spec_check": False}
        return build_bundle(
            BuildOptions(model=tmp_path / "m.onnx", out=tmp_path / "b", **fixed, **options)
        ).bundle.manifest.spec

    return build


@pytest.mark.parametrize(
    ("shapes", "metadata", "decoder"),
    [
        ([(1, 6, 84)], V8, {"type": "yolov8"}),
        ([(1, 300, 6)], V8 | {"end2end": "True"}, {"type": "rows", "box_format": "xyxy"}),
        ([(1, 300, 6)], V8 | {"args": "{'nms': True}"}, {"type": "rows", "box_format": "xyxy"}),
        ([(1, 300, 6)], V8 | {"head": "RTDETRDecoder"}, {"type": "rows", "box_format": "cxcywh"}),
        ([(1, 10, 84), PROTOTYPES], V8 | {"task": "segment"}, {"type": "yolov8-seg"}),
        ([(1, 2)], V8 | {"task": "classify"}, {"type": "classify", "activation": "none"}),
        ([(1, 252, 7)], {"stride": "32", "names": NAMES}, {"type": "yolov5"}),
        ([(1, 252, 11), PROTOTYPES], {"stride": "32", "names": NAMES}, {"type": "yolov5-seg"}),
    ],
)
def test_ultralytics_metadata_gives_the_spec(build, shapes, metadata, decoder):
    spec = build(shapes, metadata)
    assert decoder.items() <= spec.decoder.model_dump().items()
    assert spec.labels == ["cat", "dog's <b>"] and spec.preprocess.std == (255, 255, 255)


@pytest.mark.parametrize(
    ("shape", "metadata"), [((1, 300, 6), V8), ((1, 56, 84), V8 | {"task": "pose"}), ((1, 6, 84), {})]
)
def test_without_a_sure_answer_it_builds_as_plain_tensors(build, shape, metadata, tmp_path):
    np.savez(tmp_path / "d.npz", x=normal(2, 3, 64, 64))
    assert build([shape], metadata, calib=tmp_path / "d.npz") is None


def test_a_named_preset_wins_over_the_spec_beside_the_model_and_that_over_metadata(build, tmp_path):
    (tmp_path / "m.spec.toml").write_text('preset = "rt-detr-ultralytics"')
    metadata = V8 | {"end2end": "True"}
    assert build([(1, 300, 6)], metadata).decoder.box_format == "cxcywh"
    spec = build([(1, 300, 6)], metadata, preset="yolov5", config=None)
    assert spec.decoder.type == "yolov5"
    assert build([(1, 300, 6)], metadata, preset="yolo-end2end").labels[0] == "cat"


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 84, 7), "cannot tell them apart: yolov5, yolov7, yolox, yolox-decoded"),
        ((1, 300, 6), "cannot tell them apart: rt-detr-ultralytics, .*yolo-end2end"),
    ],
)
def test_images_with_no_spec_get_the_presets_that_fit(build, shape, message, scene_folder, tmp_path):
    with pytest.raises(InputError, match=message.replace("apart: ", "apart: .*")):
        build([shape], calib=scene_folder)
    assert not (tmp_path / "b").exists()


def test_a_spec_that_does_not_fit_is_refused_with_both_shapes(build):
    with pytest.raises(
        InputError, match=r"expects \[batch, 84, 5 \+ classes\].*gives \[1, 6, 84\](.|\n)*yolov8"
    ):
        build([(1, 6, 84)], preset="yolox")


def test_any_metadata_gives_drafts_or_none_and_runs_nothing():
    rng, found = random.Random(0), 0
    values = [
        "",
        "1",
        "True",
        "[",
        "[1, -2]",
        "{1: 2}",
        "{0: '\\x1b'}",
        "{[]: 1}",
        "1/0",
        "(" * 500,
        "\0",
        "{0: None}",
    ]
    for _ in range(300):
        changed = {key: rng.choice(values) for key in rng.sample([*V8, "channels", "head", "stride"], 2)}
        for draft in drafts_from_metadata(V8 | changed).values():
            found += 1
            assert min(draft.usual_size_hw) > 0 and all(map(str.isprintable, draft.spec.labels))
    assert 100 < found < 300
