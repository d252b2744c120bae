"""A tuned choice holds only for what was measured."""

import shutil
from pathlib import Path

import pytest

from quantrt.bundle import FLOAT_MODEL, Bundle
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.engines import Builder, Gpu
from quantrt.runtime.tensorrt.options import EngineSettings
from quantrt.runtime.tuned import Candidate, choice_path, save_choice, served_engine

BUILDER = Builder(flavour="tensorrt", version="10.3.0", gpu=Gpu(name="Orin", compute_capability="8.7"))
DEFAULTS = EngineSettings()


@pytest.fixture
def bundle(tmp_path):
    bundle = Bundle.open(
        shutil.copytree(Path(__file__).parents[2] / "fixtures/format1/bundle", tmp_path / "b")
    )
    save_choice(bundle, BUILDER, tmp_path, Candidate(name="fp16", precision="fp16", settings=DEFAULTS))
    return bundle


def served(bundle, builder=BUILDER, settings=DEFAULTS, **given):
    return served_engine(bundle, builder, bundle.path.parent, settings, **given)[1].precision


def test_the_choice_serves_both_forms_unless_a_precision_is_asked_for(bundle):
    assert (served(bundle), served(bundle, form=Form.TENSORS)) == ("fp16", "fp16")
    assert served(bundle, precision=Precision.INT8) == "int8"


@pytest.mark.parametrize("change", [{"version": "10.7.0"}, {"gpu": Gpu(name="T4", compute_capability="7.5")}])
def test_another_machine_does_not_take_the_choice(bundle, change, capsys):
    assert served(bundle, BUILDER.model_copy(update=change)) == "int8"
    assert "another GPU or TensorRT version" in capsys.readouterr().err


def test_other_settings_or_contents_end_the_choice(bundle, capsys):
    assert served(bundle, settings=EngineSettings(max_batch=2)) == "int8"
    assert served(Bundle(bundle.path, bundle.manifest.model_copy(update={"model_sha256": "0"}))) == "int8"
    (bundle.path / FLOAT_MODEL).write_bytes(b"another")
    assert served(bundle) == "int8"
    log = capsys.readouterr().err
    assert "other engine settings" in log and "has changed since it was tuned" in log


def test_a_damaged_choice_is_reported_and_not_used(bundle, tmp_path, capsys):
    choice_path(bundle, BUILDER, tmp_path).write_text("{")

    assert served(bundle) == "int8" and "is damaged" in capsys.readouterr().err
