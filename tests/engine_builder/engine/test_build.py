"""The parts of a build that need no TensorRT."""

import json

import pytest

from engine_builder.engine import Builder, build_engine
from engine_builder.engine.build import explain_failure
from engine_builder.engine.builder.kernels import is_weighted, layers_by_inspector
from quantrt import InputError, MachineError
from quantrt.runtime.children import ChildResult
from quantrt.runtime.tensorrt.engines import engine_key
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import pretend_gpu

TENSORRT = Builder(flavour="tensorrt", version="10.3.0")
NO_DRIVER = "[ERROR] Cuda Runtime (cudaError 35: CUDA driver version is insufficient)\n"
DYNAMIC = [{"Format/Datatype": "N/A due to dynamic shapes"}]


@pytest.fixture
def fake_tensorrt(tmp_path, monkeypatch):
    pretend_gpu(tmp_path, "10.3")
    monkeypatch.syspath_prepend(next(tmp_path.glob("*/tensorrt.py")).parent)


def test_a_build_that_never_ends_is_stopped(fake_tensorrt, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "build_serialized_network:hang")
    monkeypatch.setenv("FAKE_TENSORRT_PID_FILE", str(tmp_path / "pid"))
    with pytest.raises(MachineError, match=r"(?s)did not finish within 0\.01 minutes.*--timeout"):
        build_engine(make_bundle(tmp_path / "b"), TENSORRT, tmp_path / "engines", timeout_s=0.6)


def test_a_full_temporary_folder_is_named(fake_tensorrt, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_TENSORRT_FAULT", "build_serialized_network:full")
    with pytest.raises(MachineError, match=r"no space left in the temporary folder '/.*TMPDIR"):
        build_engine(make_bundle(tmp_path / "b"), TENSORRT, tmp_path / "engines")


def test_a_plan_is_removed_if_its_record_cannot_be_written(fake_tensorrt, tmp_path):
    bundle = make_bundle(tmp_path / "b")
    obstacle = tmp_path / "engines" / f"{engine_key(bundle.manifest, TENSORRT)}.json"
    obstacle.mkdir(parents=True)
    with pytest.raises(InputError, match="Cannot write"):
        build_engine(bundle, TENSORRT, obstacle.parent)
    assert list(obstacle.parent.iterdir()) == [obstacle]


@pytest.mark.parametrize(
    ("flavour", "log", "words"),
    [
        ("rtx", f"{NO_DRIVER}[ERROR] the cause\n", "First error: the cause"),
        ("tensorrt", f"{NO_DRIVER}[ERROR] a consequence\n", "First error: Cuda Runtime"),
        ("tensorrt", "[ERROR] vague\n[E] Invalid Node\n    the cause\n[!] no\n", "Invalid Node the cause\n"),
        ("tensorrt", "[ERROR] Error Code 2: OutOfMemory (no further information)\n", "add swap"),
        ("tensorrt", "[ERROR] dealt with\n[NEW ATTEMPT]\n[ERROR] the cause\n", "First error: the cause"),
        ("tensorrt", "Traceback:\n  File x\nTypeError: returned nullptr\n", "First error: TypeError"),
    ],
)
def test_the_first_real_error_is_quoted(flavour, log, words):
    assert words in explain_failure(Builder(flavour=flavour, version="1"), ChildResult(1, "", log), 60)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"LayerType": "CaskConvolution", "Inputs": [{"Format/Datatype": "Four wide Int8 format"}]}, [True]),
        (
            {"LayerType": "CaskGemmConvolution", "Name": "Int8", "Inputs": [{"Format/Datatype": "Half"}]},
            [False],
        ),
        ({"LayerType": "gemm", "Inputs": [{"Datatype": "Int8"}]}, [True]),
        ({"LayerType": "correlation", "Inputs": [{"Datatype": "UInt8"}]}, [False]),
        ({"LayerType": "CaskConvolution", "Inputs": DYNAMIC, "Weights": {"Type": "Int8"}}, [True]),
        ({"LayerType": "CaskConvolution", "Inputs": DYNAMIC, "Weights": {"Type": "Half"}}, [False]),
        ({"LayerType": "Reformat", "Inputs": [{"Format/Datatype": "Int8"}]}, []),
        ("only a name", []),
    ],
)
def test_inspector_layers_are_counted_by_type_and_first_input(layer, expected):
    layers = layers_by_inspector(json.dumps({"Layers": [layer]}))
    assert [one.precision == "int8" for one in layers if is_weighted(one)] == expected
