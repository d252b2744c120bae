"""Every release opens the bundles of earlier ones, and refuses those of later ones."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import quantrt as api
from engine_builder.engine import build_engine, choose_builder
from engine_builder.inspection.report import inspect_model
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.quantize.caches.formats import read_cache
from quantrt.bundle import CALIBRATION_CACHE, FLOAT_MODEL, MANIFEST, PROBE, Bundle, check_replaceable
from quantrt.bundle.manifest import FORMAT_VERSION
from quantrt.errors import InputError
from quantrt.options import EngineChoice
from tests.commands import quantrt
from tests.doubles.machines import require_rtx

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def fixture(request):
    """Raising FORMAT_VERSION fails these tests until a bundle of the new format is committed."""
    return FIXTURES / f"format{request.param}"


def assert_holds(found, written):
    """A release may add fields, but not lose or change one."""
    if isinstance(written, dict):
        for name, value in written.items():
            assert_holds(found[name], value)
    elif isinstance(written, list):
        for one, value in zip(found, written, strict=True):
            assert_holds(one, value)
    else:
        assert found == written


def test_every_field_of_the_manifest_is_read_and_every_file_is_known(fixture):
    bundle = Bundle.open(fixture / "bundle")

    assert_holds(bundle.manifest.model_dump(mode="json"), json.loads((bundle.path / MANIFEST).read_bytes()))
    check_replaceable(bundle.path)
    assert inspect_model(bundle.path).verdict == "ok"


def test_it_predicts_what_it_did_when_it_was_built(fixture):
    recorded = json.loads((fixture / "prediction.json").read_bytes())
    with api.load(fixture / "bundle", backend="onnxruntime") as model:
        found = model.predict(fixture / "picture.png").to_dict()

    assert found["image"] == recorded["image"]
    assert found["classes"] == [pytest.approx(one, abs=0.005) for one in recorded["classes"]]


def test_its_probe_float_graph_and_cache_still_fit_the_model(fixture):
    bundle = Bundle.open(fixture / "bundle")
    (source,), (result,) = bundle.manifest.inputs, bundle.manifest.outputs
    graph = load_graph(bundle.path / FLOAT_MODEL)
    with np.load(bundle.path / PROBE) as probe, api.load(bundle.path, backend="onnxruntime") as model:
        feeds, wanted = {source.name: probe[f"0/input/{source.name}"]}, probe[f"0/output/{result.name}"]
        np.testing.assert_allclose(model.run(feeds)[result.name], wanted, atol=0.02)

    np.testing.assert_allclose(Runner(graph)(feeds)[result.name], wanted, atol=0.05 * np.abs(wanted).max())
    assert source.name in read_cache(bundle.path / CALIBRATION_CACHE).scales.keys() <= graph.tensors().keys()


def test_it_builds_into_an_int8_engine(fixture, tmp_path):
    require_rtx()
    record = build_engine(Bundle.open(fixture / "bundle"), choose_builder(EngineChoice.RTX), tmp_path)

    assert record.int8_kernels >= 4


def test_a_newer_format_is_refused_as_such_whatever_else_has_changed(tmp_path):
    bundle = shutil.copytree(FIXTURES / "format1" / "bundle", tmp_path / "newer")
    (bundle / MANIFEST).write_text(
        json.dumps({"format": "quantrt-bundle", "format_version": FORMAT_VERSION + 1})
    )
    (bundle / "model.onnx").unlink()
    words = f"has bundle format {FORMAT_VERSION + 1}, and this quantrt reads up to {FORMAT_VERSION}. Upgrade"

    with pytest.raises(InputError, match=words):
        api.load(bundle)
    assert words in quantrt("serve", bundle, "--port", 0, status=2).stderr
