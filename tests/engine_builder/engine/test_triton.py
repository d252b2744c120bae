"""`quantrt triton`. Each config.pbtxt is parsed with Triton's own definition of it."""

import functools
import importlib.util
import json
import runpy
import shutil
from pathlib import Path

import pytest
from google.protobuf import text_format
from typer.testing import CliRunner

from engine_builder.engine.triton.config import config_text
from engine_builder.engine.triton.models import TritonModel, onnx_model
from quantrt.bundle import MANIFEST, Bundle
from quantrt.cli.app import app
from quantrt.errors import InputError, MachineError, VerdictError
from quantrt.options import Precision
from quantrt.tensors import TensorSpec
from tests.commands import quantrt
from tests.doubles.bundles import UNKNOWN_OPERATOR, WITH_NMS, make_bundle
from tests.doubles.fixtures import root  # noqa: F401
from tests.doubles.machines import pretend_gpu, require, require_binding

CLASSIFIER = Path(__file__).parents[2] / "fixtures/format1/bundle"


@functools.cache
def definitions():
    """Read as a file, since importing its package would need gRPC."""
    client = importlib.util.find_spec("tritonclient")
    require(client, "needs tritonclient: pip install '.[dev]'")
    return runpy.run_path(str(Path(client.origin).parent / "grpc/model_config_pb2.py"))


def parse(text):
    return text_format.Parse(text, definitions()["ModelConfig"]())


def tensors(config):
    name_of = definitions()["DataType"].Name
    return {one.name: (name_of(one.data_type), list(one.dims)) for one in (*config.input, *config.output)}


def export(bundle, repository, *flags):
    arguments = ["triton", bundle, "--out", repository, "--json", *flags]
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return parse(Path(json.loads(done.stdout)["path"], "config.pbtxt").read_text())


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*.*")
        if path.is_file()
    }


def test_a_classifier_gets_its_model_labels_and_int8_on_tensorrt(tmp_path):
    config = export(CLASSIFIER, tmp_path / "my models", "--name", "digits")
    files = files_in(tmp_path / "my models/digits")
    (accelerator,) = config.optimization.execution_accelerators.gpu_execution_accelerator

    assert (config.backend, config.max_batch_size) == ("onnxruntime", 0)
    # The file calls both of the output's sizes free, and Triton goes by ONNX Runtime's.
    assert list(tensors(config).values()) == [("TYPE_FP32", [1, 3, 32, 32]), ("TYPE_FP32", [1, 10])]
    assert (accelerator.name, dict(accelerator.parameters)) == ("tensorrt", {"precision_mode": "INT8"})
    assert config.optimization.graph.level == 2
    assert files["1/model.onnx"] == (CLASSIFIER / "model.onnx").read_bytes()
    assert files[config.output[0].label_filename].decode().splitlines()[-1] == "neuf, 九"
    assert json.loads(files["quantrt.json"])["spec"]["preprocess"]["height"] == 32


def test_only_an_int8_model_is_told_of_fp32_layers_and_loses_the_rewrites(tmp_path):
    half = make_bundle(tmp_path / "b", WITH_NMS, "fp16")

    assert "will run in FP32" in onnx_model(Bundle.open(CLASSIFIER), None).notes[0]
    assert not onnx_model(half, None).notes
    assert not export(half.path, tmp_path / "r").optimization.HasField("graph")


def test_with_max_batch_the_first_size_is_left_to_triton(tmp_path):
    text = """g (float[N,4] x) => (float[N,4] y, int64[N] best)
        { y = Relu(x)  best = ArgMax<axis=1, keepdims=0>(x) }"""
    bundle = make_bundle(tmp_path / "b", text).path
    plain, joined = (export(bundle, tmp_path / "r", *flags) for flags in ([], ["--max-batch", 4]))

    assert tensors(plain)["x"] == ("TYPE_FP32", [-1, 4]) and not plain.HasField("dynamic_batching")
    assert tensors(joined) == {"x": ("TYPE_FP32", [4]), "y": ("TYPE_FP32", [4]), "best": ("TYPE_INT64", [1])}
    assert joined.max_batch_size == 4 and joined.HasField("dynamic_batching")
    assert [one.HasField("reshape") for one in joined.output] == [False, True]


def test_odd_names_scalars_and_dla_parse():
    name = 'a "b" \\ }\n图:0'
    one = [TensorSpec(name=name, dtype="uint8", shape=())]
    model = TritonModel(
        backend="tensorrt",
        file=Path(),
        precision=Precision.INT8,
        inputs=one,
        outputs=[],
        max_batch=0,
        dla_core=1,
    )
    config = parse(config_text(model, None))

    assert tensors(config) == {name: ("TYPE_UINT8", [1])}
    assert config.instance_group[0].secondary_devices[0].device_id == 1


@pytest.mark.parametrize(
    ("text", "flags", "error", "words"),
    [
        (WITH_NMS, ["--max-batch", 2], InputError, "no dynamic batch size"),
        (
            "g (float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }",
            ["--max-batch", 2],
            InputError,
            "batching changes",
        ),
        (UNKNOWN_OPERATOR, [], InputError, "cannot load"),
        (WITH_NMS, ["--name", "../up"], InputError, "cannot name a model"),
        (WITH_NMS, ["--format", "plan"], MachineError, "no NVIDIA GPU"),
    ],
)
def test_a_refusal_writes_nothing(text, flags, error, words, tmp_path, root):  # noqa: F811
    with pytest.raises(error, match=words):
        export(make_bundle(tmp_path / "b", text).path, tmp_path / "r", *flags)
    assert not (tmp_path / "r").exists()


def test_a_failed_gate_is_refused_unless_allowed(tmp_path):
    bundle = shutil.copytree(CLASSIFIER, tmp_path / "b")
    (bundle / MANIFEST).write_bytes((bundle / MANIFEST).read_bytes().replace(b'"pass"', b'"fail"'))

    with pytest.raises(VerdictError, match="--allow-failed"):
        export(bundle, tmp_path / "r")
    export(bundle, tmp_path / "r", "--allow-failed")


def test_only_its_own_folder_is_replaced_and_only_whole(tmp_path, monkeypatch):
    export(CLASSIFIER, tmp_path)
    shutil.copytree(tmp_path / "bundle", tmp_path / "grown")
    shutil.copytree(tmp_path / "bundle/1", tmp_path / "grown/2")
    shutil.copytree(tmp_path / "bundle", tmp_path / "theirs", ignore=lambda *_: ["quantrt.json"])
    before = files_in(tmp_path)

    def disk_full(source, target):
        raise OSError(28, "No space left on device")

    for name, words in (("grown", "also holds '2'"), ("theirs", "not written by quantrt")):
        with pytest.raises(InputError, match=words):
            export(CLASSIFIER, tmp_path, "--name", name)
    monkeypatch.setattr(shutil, "copyfile", disk_full)
    with pytest.raises(MachineError, match="No space"):
        export(CLASSIFIER, tmp_path)
    assert files_in(tmp_path) == before and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("version", "index_type"), [("8.6", "TYPE_INT32"), ("10.3", "TYPE_INT64")])
def test_a_plan_is_the_tensor_engine_of_this_gpu(version, index_type, tmp_path):
    require_binding("cuda-python")
    bundle, env = make_bundle(tmp_path / "b").path, pretend_gpu(tmp_path, version)
    done = quantrt("triton", bundle, "--out", tmp_path / "r", "--format", "plan", "--max-batch", 6, env=env)
    config = parse((tmp_path / "r/b/config.pbtxt").read_text())
    (plan,) = Path(env["XDG_CACHE_HOME"]).rglob("*.plan")

    assert (config.backend, config.max_batch_size) == ("tensorrt", 6)
    assert (tensors(config)["x"], tensors(config)["best"]) == (
        ("TYPE_FP32", [16, 8, 8]),
        (index_type, [8, 8]),
    )
    assert (tmp_path / "r/b/1/model.plan").read_bytes() == plan.read_bytes()
    assert f"TensorRT {version}" in done.stdout


def test_a_plan_that_is_only_part_of_the_model_is_refused(tmp_path):
    require_binding("cuda-python")
    bundle, env = make_bundle(tmp_path / "b", WITH_NMS, "fp32").path, pretend_gpu(tmp_path, "10.3")
    done = quantrt("triton", bundle, "--out", tmp_path / "r", "--format", "plan", env=env, status=2)

    assert "runs on the CPU" in done.stderr and not (tmp_path / "r").exists()
