"""Bad input gets a cause and a fix, and nothing is lost or half written."""

import numpy as np
import onnx
import pytest

from engine_builder.ir.load import load_graph
from engine_builder.pipeline import build as build_module
from engine_builder.pipeline.build import BuildOptions, build_bundle
from quantrt import bundle as bundle_module
from quantrt.bundle import Bundle
from quantrt.errors import InputError, MachineError
from quantrt.options import EngineChoice, Precision
from tests import networks
from tests.commands import SAMPLES, quantrt
from tests.graphs import built, converted, model_of, run

SEGMENTER = SAMPLES / "segmenter.onnx"
SPEC = ["--config", SAMPLES / "segmenter.toml"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def build(out, model=SEGMENTER):
    return build_bundle(
        BuildOptions(model=model, out=out, precision=Precision.FP32, engine=EngineChoice.NONE)
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (SEGMENTER.read_bytes()[:50_000], "cut off"),
        (b"these are my notes\n", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04rest", "PyTorch checkpoint"),
        (b"\x1c\0\0\0TFL3rest", "tf2onnx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(data, message, tmp_path):
    if data is not None:
        (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        build(tmp_path / "out", tmp_path / "m.onnx")
    assert not (tmp_path / "out").exists()


def test_external_data_is_read_and_its_loss_is_named(tmp_path):
    model, path = onnx.load(SEGMENTER), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    np.testing.assert_array_equal(run(load_graph(path)), run(onnx.load(SEGMENTER)))
    (tmp_path / "weights.bin").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"external data|is damaged"):
        load_graph(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"'weights\.bin', which is missing"):
        load_graph(path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, ghost)", "'ghost', but no node"),
        ("a = Add(x, y)  y = Relu(a)", "cycle"),
        ("y = Relu(x)  y = Neg(x)", "several nodes"),
        ("y = Frobnicate(x)", "Frobnicate"),
        ("t = Transpose(x)  y = MatMul(t, t)", "MatMul"),
    ],
)
def test_a_graph_that_makes_no_sense(body, message, tmp_path):
    onnx.save(model_of(f"g (float[2,3] x) => (float[2,3] y) {{ {body} }}"), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        build(tmp_path / "out", tmp_path / "m.onnx")


def test_damaged_models_convert_or_raise_an_input_error(tmp_path):
    whole = built(networks.make(networks.resnet), tmp_path)[0]
    for tensor in whole.graph.initializer:  # Small, so that most damage lands in the structure.
        if len(tensor.raw_data) > 64:
            tensor.raw_data = bytes(len(tensor.raw_data))
    data, rng, refused = whole.SerializeToString(), np.random.default_rng(0), 0
    structure = np.flatnonzero(np.frombuffer(data, np.uint8))
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.choice(structure)] = rng.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            build_bundle(
                BuildOptions(model=tmp_path / "m.onnx", out=tmp_path / "out", engine=EngineChoice.NONE)
            )
        except InputError:
            refused += 1
    assert 50 < refused < 300
    assert converted(whole)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "never invented"),
        ([*SPEC, "--calib", "empty"], "is empty"),
        ([*SPEC, "--calib", "gone"], "does not exist"),
        (["--calib", "wrong.npy"], "[samples, 3, 128, 128]"),
        (["--config", "typo.toml"], "Did you mean 'mean'?"),
        (["--preset", "yolox", "--precision", "fp32"], "but the model gives [1, 4, 128, 128]"),
        ([*SPEC, "--threshold", "recall=0.5"], "pixel_agreement"),
    ],
)
def test_the_command_exits_2_with_the_cause(arguments, message, tmp_path):
    (tmp_path / "empty").mkdir()
    np.save(tmp_path / "wrong.npy", np.zeros((2, 128, 128, 3), np.float32))
    (tmp_path / "typo.toml").write_text('preset = "deeplab"\n[preprocess]\nmaen = 1\n')
    before = sorted(tmp_path.iterdir())
    done = quantrt("build", SEGMENTER, "--out", "b", "--engine", "none", *arguments, status=2, cwd=tmp_path)
    assert message in done.stderr
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json"])
def test_a_folder_that_is_no_bundle_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text('{"format_version": 1}')
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match="not a bundle"):
            build(out)
    assert contents(tmp_path) == before


def test_a_users_file_inside_a_bundle_stops_the_rebuild(tmp_path):
    build(tmp_path / "b")
    (tmp_path / "b" / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        build(tmp_path / "b")


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), MachineError)],
)
def test_a_bundle_survives_a_build_that_stops_halfway(fault, seen, tmp_path, monkeypatch):
    build(tmp_path / "b")
    before = contents(tmp_path)

    def stop(*arguments):
        raise fault

    monkeypatch.setattr(build_module, "write_probe", stop)
    with pytest.raises(seen):
        build(tmp_path / "b")
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_rebuild_replaces_the_bundle_whole(can_exchange, tmp_path, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(bundle_module, "_exchange", lambda *folders: False)
    build(tmp_path / "b")
    onnx.save(networks.make(networks.vgg), tmp_path / "m.onnx")
    build(tmp_path / "b", tmp_path / "m.onnx")
    assert Bundle.open(tmp_path / "b").manifest.inputs[0].shape == (1, 3, 16, 16)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "m.onnx"]


def test_a_damaged_or_newer_bundle_is_refused(tmp_path):
    manifest = build(tmp_path / "b").bundle.path / "manifest.json"
    (tmp_path / "b" / "model.onnx").write_bytes(b"other")
    with pytest.raises(InputError, match="not the file that was built"):
        Bundle.open(tmp_path / "b")
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Bundle.open(tmp_path / "b")


def test_a_source_inside_the_bundle_and_impossible_paths_are_refused(tmp_path):
    inner = build(tmp_path / "b").bundle.path / "engines" / "m.onnx"
    inner.parent.mkdir()
    inner.write_bytes(SEGMENTER.read_bytes())
    with pytest.raises(InputError, match="would delete"):
        build(tmp_path / "b", inner)
    with pytest.raises(InputError, match="too long"):
        build(tmp_path / ("x" * 300))


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_named(fault, tmp_path):
    model = model_of(
        "g (float[1,2] x) => (float[1,2] y) { y = MatMul(x, w) }", w=np.float32([[1, 2], [3, fault]])
    )
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(InputError, match=r"'w' of MatMul .* NaN or infinite, at 1 of 4"):
        build_bundle(BuildOptions(model=tmp_path / "m.onnx", out=tmp_path / "b", precision=Precision.FP16))


def test_a_model_over_2_gib_is_refused_before_its_weights_are_read(tmp_path):
    model = model_of("g (float[1,30000] x) => (float[1,30000] y) { y = MatMul(x, w) }")
    weights = model.graph.initializer.add(name="w", dims=[30000, 30000], data_type=onnx.TensorProto.FLOAT)
    weights.data_location = onnx.TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="never-written.bin")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"take 3\.4 GiB, and the limit is 2 GiB"):
        build(tmp_path / "out", tmp_path / "m.onnx")
