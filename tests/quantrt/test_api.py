"""The stated Python API, and running beside a user's modules that have our packages' names."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

import quantrt
from quantrt import Detections, InputError, Model, Prediction, VerdictError, build, load
from quantrt.cli.app import COMMANDS, make_app
from quantrt.runtime.children import run_module
from quantrt.runtime.cpu import CpuBackend
from tests.commands import SAMPLES
from tests.commands import quantrt as run

DETECTOR = {"model": SAMPLES / "detector.onnx", "config": str(SAMPLES / "detector.toml"), "engine": "none"}


def test_build_gives_the_bundle_that_the_command_gives(detector_bundle, scene_folder, tmp_path):
    bundle = build(out=str(tmp_path / "b"), calib=scene_folder, **DETECTOR)

    assert bundle.model_path.read_bytes() == (detector_bundle / "model.onnx").read_bytes()
    with load(bundle, backend="onnxruntime") as model:
        prediction = model.predict(scene_folder / "00.jpg")
    assert (type(model), type(prediction), type(prediction.result)) == (Model, Prediction, Detections)


def test_build_raises_on_a_failed_gate_and_keeps_the_report(scene_folder, tmp_path):
    with pytest.raises(VerdictError, match="box_iou"):
        build(out=tmp_path / "b", calib=scene_folder, threshold="box_iou=1", effort="fast", **DETECTOR)
    assert (tmp_path / "b" / "report.html").is_file()


@pytest.mark.parametrize("wrong", [{"precision": "int4"}, {"max_samples": 0}, {"calib": 3}])
def test_build_names_a_wrong_argument(wrong, tmp_path):
    with pytest.raises(InputError, match=next(iter(wrong))):
        build(out=tmp_path / "b", **DETECTOR, **wrong)
    assert not list(tmp_path.iterdir())


def test_build_has_a_keyword_for_every_flag_that_changes_the_bundle():
    command = typer.main.get_command(make_app(["build"])).commands["build"]
    flags = {parameter.name for parameter in command.params} - {"as_json", "markdown"}
    assert flags == set(inspect.signature(build).parameters)


def test_every_public_name_is_in_the_manual_and_documents_its_arguments():
    page = (Path(quantrt.__file__).parents[1] / "docs" / "python-api.md").read_text()
    functions = [build, load, *(f for n, f in vars(Model).items() if inspect.isfunction(f) and n[0] != "_")]
    for name in [*quantrt.__all__, *(function.__name__ for function in functions)]:
        assert re.search(rf"`(\w+\.)?{name}\b", page), name
    for function in functions:
        for argument in inspect.signature(function).parameters.keys() - {"self"}:
            assert f"{argument}: " in function.__doc__, (function.__name__, argument)


def test_a_backend_with_only_the_four_original_members_still_runs(detector_bundle, scene_folder):
    bundle = quantrt.Bundle.open(detector_bundle)
    inner = CpuBackend(bundle)

    class Minimal:
        name, description, run, close = "mine", "Mine", inner.run, inner.close

    with Model(bundle, Minimal()) as model:
        assert len(model.predict(scene_folder / "00.jpg").result) and model.healthy and model.max_batch == 1


@pytest.fixture
def users_folder(tmp_path):
    for name in ("service", "engine_builder"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the user\\'s {name}.py ran')")
    return tmp_path


def test_the_command_ignores_the_users_modules(users_folder):
    assert all(name in run("--help", cwd=users_folder).stdout for name in COMMANDS)


def test_a_script_beside_them_can_build_and_start_children(users_folder):
    script = f"""
import quantrt
from quantrt.runtime.children import run_module
quantrt.build({str(DETECTOR["model"])!r}, "b", precision="fp32", engine="none")
for command in ("engine", "serve"):
    assert run_module("quantrt", [command, "--help"], timeout_s=60).status == 0
"""
    (users_folder / "main.py").write_text(script)
    subprocess.run([sys.executable, "main.py"], cwd=users_folder, check=True)
    assert (users_folder / "b" / "model.onnx").is_file()


def test_a_child_does_not_search_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "typer.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert run_module("quantrt", ["--version"], timeout_s=60).status == 0


@pytest.mark.parametrize(
    ("command", "own"), [("predict", None), ("engine", "engine_builder"), ("serve", "service")]
)
def test_a_command_imports_only_its_own_package(command, own):
    stderr = run(command, "--help", env={"PYTHONVERBOSE": "1"}).stderr
    assert set(re.findall(r"^import '(engine_builder|service)\.", stderr, re.MULTILINE)) == {own} - {None}
