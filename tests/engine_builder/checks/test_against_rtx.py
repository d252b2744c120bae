"""Verdicts held against TensorRT-RTX: a few real builds, and the record of many."""

import json
import subprocess
import sys

import pytest

from benchmarks.inspect_agreement import Built, build_with_rtx, contradiction, imprecision
from engine_builder.checks.targets import Target
from engine_builder.inspection.explain import explain_log
from engine_builder.inspection.report import inspect_model
from tests.doubles.machines import require_rtx
from tests.engine_builder.inspection.graphs import behind_dq, conv, inspected, pair, saved


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (behind_dq("MaxPool<kernel_shape=[2,2]>(d)"), "ok"),
        (conv(pair("a", "x", "s_list, z_list")), "runs_in_float"),
        (conv(pair("a", "x", "s, u")), "silently_wrong"),
        (conv(pair("a", "x", "s, z5")), "blocked"),
        (f"t = ReduceMax<keepdims=0>(x) {conv(pair('a', 'x', 't, z'))}", "blocked"),
    ],
    ids=["pooled", "list scale", "uint8", "asymmetric", "run-time scale"],
)
def test_a_real_build_goes_as_foretold(tmp_path, body, verdict):
    require_rtx()
    report, rtx = inspected(tmp_path, body), build_with_rtx(saved(tmp_path, body))

    assert report.verdict == verdict
    assert rtx.relabelled == (verdict == "silently_wrong")
    assert (contradiction(report, rtx), imprecision(report, rtx)) == (None, None)


def test_the_benchmark_notices_a_wrong_verdict(tmp_path):
    fine, blocked = inspected(tmp_path, conv()), inspected(tmp_path, conv(pair("a", "x", "s, z5")))

    assert "fails" in contradiction(fine, Built(False, 0, 0, False, ""))
    assert "float kernels" in contradiction(fine, Built(True, 0, 1, False, ""))
    assert "runs it in INT8" in contradiction(blocked, Built(True, 1, 0, False, ""))


def test_verdicts_and_explanations_fit_the_recorded_builds(shared, tmp_path):
    experiments = shared / "tensorrt" / "experiments"
    subprocess.run([sys.executable, experiments / "make_cases.py", tmp_path], check=True, capture_output=True)
    records = list(map(json.loads, (experiments / "results-rtx-1.7.1.jsonl").read_text().splitlines()))
    assert len(records) == 131

    for record in records:
        report = inspect_model(tmp_path / f"{record['case']}.onnx", Target.RTX, preview=False)
        kernels = record["weighted_layers"]
        assert (report.verdict == "blocked") == (not record.get("build")), record["case"]
        if report.verdict == "ok" and report.dialects != ["float"]:
            assert kernels == {"Int8": report.coverage.int8_layers}, record["case"]
        if report.verdict == "blocked":
            log = tmp_path / "log"
            log.write_text("\n".join(record.get(key, "") for key in ("error", "parser_error", "signal")))
            assert explain_log(log).messages, record["case"]
