"""Specs and label files as people write and save them."""

import json
import random
from pathlib import Path

import pytest

from quantrt.errors import InputError
from quantrt.spec import Spec
from quantrt.spec.file import preset_names, read_spec

TEXT = """\
preset = "yolox"  # the family
labels = ["chat", "œuf"]

[preprocess]
mean = [1, 2, 3.5]

[decoder]
score_threshold = 0.4
"""
SAVED_AS = [
    ("utf-8", "\n"),
    ("utf-8-sig", "\r\n"),
    ("utf-16", "\r\n"),
    ("utf-8", "\r"),
]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", preset=None):
        (tmp_path / "model.toml").write_bytes(text.encode(encoding))
        return read_spec(tmp_path / "model.toml", preset).spec

    return read


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_own_keys_lie_over_the_presets(read, encoding, newline):
    spec = read(TEXT.replace("\n", newline), encoding)
    assert spec.labels == ["chat", "œuf"]
    assert (spec.preprocess.mean, spec.preprocess.channel_order) == ((1, 2, 3.5), "BGR")
    assert (spec.decoder.type, spec.decoder.score_threshold, spec.task) == ("yolox", 0.4, "detection")


@pytest.mark.parametrize(("encoding", "newline"), SAVED_AS)
def test_a_label_file_is_found_beside_the_spec(read, tmp_path, encoding, newline):
    lines = ["", " traffic light ", "œuf", "", ""]
    (tmp_path / "my classes.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read('labels = "my classes.txt"').labels == ["traffic light", "œuf"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b" \n", "is empty"), ("a\ncafé".encode("cp1252"), "Line 2 .* not UTF-8"), (b"a\x1b[2J", "one line")],
)
def test_a_bad_label_file_is_refused(read, tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read('labels = "labels.txt"')


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [("coco80", 80, "toothbrush"), ("coco90", 90, "toothbrush"), ("voc21", 21, "tvmonitor")],
)
def test_named_label_sets(read, name, count, last):
    labels = read(f'labels = "{name}"').labels
    assert (len(labels), labels[-1]) == (count, last)


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_survives_the_manifest_and_keeps_its_labels_apart(name):
    draft = read_spec(preset=name)
    assert Spec.model_validate(json.loads(draft.spec.model_dump_json())) == draft.spec
    assert draft.spec.task and draft.usual_size_hw
    assert draft.usual_labels or draft.spec.task != "detection"
    assert draft.spec.labels == []


def test_the_benchmark_specs_are_valid():
    paths = list((Path(__file__).parents[3] / "benchmarks" / "models").glob("*.toml"))
    assert paths and all(read_spec(path).spec.labels for path in paths)


def test_another_decoder_type_inherits_no_decoder_keys(read):
    spec = read('[decoder]\ntype = "yolov8"', preset="yolov3")
    assert (spec.decoder.type, spec.preprocess.std) == ("yolov8", (255, 255, 255))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('lables = ["a"]', "'lables' is unknown. Did you mean 'labels'"),
        ("[preproces]\nstd = 255", "Did you mean 'preprocess'"),
        ("[Decoder]\niou_threshold = 1", "Did you mean 'decoder'"),
        ("[decoder]\nscore_treshold = 0.1", "'decoder.score_treshold' is unknown. Did you mean 'score_thr"),
        ("mean = 3", r"belongs under \[preprocess\]"),
        ('[decoder]\nlabels = ["a"]', "belongs at the top"),
        ("size = [320, 320]", r"Set height and width under \[preprocess\]"),
        ("[preprocess]\nsize = 320", r"Set height and width under \[preprocess\]"),
        ('[decoder]\ntype = "yolo9"', "'yolo9' is unknown.*yolov8"),
        ('[decoder]\ntype = "yolov3"', "'decoder.anchors' is wrong"),
        ('preset = "yolov8"', "Drop one of them"),
        ('labels = "coco8"', "Did you mean 'coco80'"),
        ('labels = "~no such user/labels.txt"', "not found in"),
        (f'labels = "{"a" * 5000}"', "not found in"),
        ("labels = [1, 2]", "'labels.0' is wrong"),
        ("labels = 80", "'labels' is wrong"),
        ('decoder = "yolox"', r"'decoder' is wrong.*\[decoder\]"),
        ("[preprocess]\nheight = 1.5", "'preprocess.height' is wrong.*found 1.5"),
        ("[preprocess]\nheight = true", "'preprocess.height' is wrong"),
        ('[preprocess]\nresize = "fit"', "'letterbox'"),
        ("[preprocess]\nmean = [1, 2]", "one for each of the three"),
        ("[preprocess]\nstd = [0.229, 0.224, 0.225]", "multiply both by 255"),
        ("[decoder]\nscore_threshold = 25", "'decoder.score_threshold' is wrong.*found 25"),
        ("[decoder]\nscore_threshold = nan", "'decoder.score_threshold' is wrong"),
        ("[decoder]\nstrides = [8, true]", "'decoder.strides' is wrong"),
        ("[decoder]\nscore_threshold = 0,4", "not valid TOML.*line 2"),
        ("labels =\xa0'coco80'", r"line 1.*labels =\\xa0"),
        ("labels: coco80", "not valid TOML.*line 1"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_named_with_its_fix(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text, preset="yolox")


@pytest.mark.parametrize(
    ("value", "message"), [('"yoloxx"', "Did you mean 'yolox'"), ('""', "Choose from"), ("0", "Choose from")]
)
def test_an_unknown_preset_is_refused(read, value, message):
    with pytest.raises(InputError, match=message):
        read(f"preset = {value}")


def test_an_empty_spec_is_not_taken_for_the_defaults(read):
    with pytest.raises(InputError, match="is empty"):
        read("# to do\n")


def test_any_value_under_any_key_gives_a_spec_that_survives_json_or_an_input_error(read):
    rng = random.Random(0)
    keys = ["labels", "preset", "preprocess", "decoder"]
    keys += [f"preprocess.{key}" for key in ("height", "layout", "resize", "pad_value", "mean", "std")]
    keys += [f"decoder.{key}" for key in ("type", "anchors", "strides", "iou_threshold", "layout")]
    values = ["0", "-1", "1", "0.5", "255", "1e400", "nan", "true", "1979-05-27", "{}", "{type = 1}", "[]"]
    values += ['""', '"\\u0000"', '"NHWC"', '"semantic"', '"voc21"', '["a"]', "[8, 16]", "[[[1, 2]]]", "[{}]"]
    accepted = 0
    for _ in range(600):
        lines = [f"{key} = {rng.choice(values)}" for key in rng.sample(keys, rng.randint(1, 2))]
        try:
            spec = read("\n".join(lines), preset=rng.choice([None, *preset_names()]))
        except InputError:
            continue
        accepted += 1
        assert Spec.model_validate(json.loads(spec.model_dump_json())) == spec, lines
    assert 10 < accepted < 590


@pytest.mark.parametrize("text", ['[preprocess]\nresize = "stretch"', '[decoder]\ntype = "semantic"'])
def test_a_spec_that_resizes_or_decodes_in_another_way_inherits_no_crop(text, tmp_path):
    (tmp_path / "spec.toml").write_text(f'preset = "imagenet"\n{text}')
    preprocess = read_spec(tmp_path / "spec.toml").spec.preprocess
    assert (preprocess.resize, preprocess.antialias, preprocess.mean[0]) == ("stretch", False, 123.675)
