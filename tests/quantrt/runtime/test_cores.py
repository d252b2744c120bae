"""An Orin with cores offline, where importing ONNX Runtime aborts the process."""

import json

import pytest

from tests.commands import quantrt
from tests.doubles.bundles import make_bundle
from tests.doubles.machines import pretend_gpu, require_pycuda, run_program, with_cores_offline
from tests.quantrt.runtime import programs


@pytest.fixture
def orin(tmp_path):
    require_pycuda()
    return with_cores_offline(pretend_gpu(tmp_path, "10.3"))


def test_a_bundle_builds_verifies_and_serves_its_engine_without_onnx_runtime(orin, segmenter_bundle):
    record = json.loads(run_program(programs.serve_images, segmenter_bundle, env=orin).stdout)

    assert record["batches"] and record["comparison"]["equal_share"] > 0.98


def test_a_step_that_needs_it_names_the_cause(orin, tmp_path):
    without_facts = make_bundle(tmp_path / "b").path
    said = " ".join(quantrt("engine", without_facts, status=3, env=orin).stderr.split())

    assert "needs ONNX Runtime" in said and "only cores 0-7 of 0-11" in said and "TensorRT bug" not in said


def test_doctor_names_the_cause_and_the_power_mode(orin):
    said = " ".join(quantrt("doctor", env=orin).stdout.split())

    assert "only cores 0-7 of 0-11 are online in the power mode MODE_30W" in said and "nvpmodel -m 0" in said
