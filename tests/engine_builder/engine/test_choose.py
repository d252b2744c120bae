"""The choice of builder, and what is refused before any build."""

import pytest

from engine_builder.engine import choose_builder
from quantrt import MachineError
from quantrt.options import EngineChoice
from tests.commands import quantrt
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import RTX_VERSION, pretend_gpu, without


@pytest.mark.parametrize("choice", [EngineChoice.AUTO, EngineChoice.NONE])
def test_a_plain_machine_has_no_builder_and_needs_no_warning(root, capsys, choice):
    assert choose_builder(choice) is None
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("choice", "fix"), [(EngineChoice.TENSORRT, "quantrt engine BUNDLE"), (EngineChoice.RTX, "'.[rtx]'")]
)
def test_a_builder_that_is_asked_for_and_missing_is_an_error(root, choice, fix):
    with pytest.raises(MachineError) as caught:
        choose_builder(choice)
    assert fix in str(caught.value)


def test_a_jetson_without_tensorrt_is_told_the_fix(root, capsys):
    (root / "etc/nv_tegra_release").touch()

    assert choose_builder(EngineChoice.AUTO) is None
    assert "python3-libnvinfer" in capsys.readouterr().err
    with pytest.raises(MachineError, match="python3-libnvinfer"):
        choose_builder(EngineChoice.TENSORRT)


def test_a_gpu_with_only_rtx_builds_with_it_and_says_why(tmp_path):
    done = quantrt("engine", make_bundle(tmp_path / "b").path, env=pretend_gpu(tmp_path, RTX_VERSION))

    assert "TensorRT is not installed" in done.stderr
    assert "engine for RTX cards: 1 of 2" in done.stdout


def test_with_no_builder_the_command_says_how_to_finish_on_the_device(tmp_path):
    env = without(tmp_path, ["tensorrt", "tensorrt_rtx"])
    done = quantrt("engine", make_bundle(tmp_path / "my model").path, status=3, env=env)
    assert "run there: quantrt engine 'my model'" in done.stderr


@pytest.mark.parametrize(("folder", "words"), [("b/engines", "inside the bundle"), ("file/x", "Cannot make")])
def test_a_bad_engine_dir_is_refused_before_the_build(tmp_path, folder, words):
    bundle, env = make_bundle(tmp_path / "b").path, pretend_gpu(tmp_path, "10.3")
    (tmp_path / "file").touch()
    done = quantrt("engine", bundle, "--engine-dir", tmp_path / folder, status=2, env=env)

    assert words in done.stderr
    assert "Building" not in done.stderr
    assert not (bundle / "engines").exists()
