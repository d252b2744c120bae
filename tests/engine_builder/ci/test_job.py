"""`quantrt ci` on a runner with no GPU."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from engine_builder.ci.checks import judge_engine, judge_outputs
from quantrt.bundle import Bundle
from quantrt.errors import InputError
from quantrt.runtime.tensorrt.engines import EngineRecord
from quantrt.runtime.tensorrt.options import EngineOptions
from tests.doubles.bundles import UNKNOWN_OPERATOR, make_bundle
from tests.doubles.fixtures import root  # noqa: F401
from tests.engine_builder.ci.jobs import DATA, MODEL, ROOT, TOO_STRICT, ci, detail, junit_cases, statuses

pytestmark = pytest.mark.usefixtures("project")
OUT = Path("quantrt-ci")
FINISHED = ROOT / "tests/fixtures/format1/bundle"


def test_a_failed_gate_fails_the_job_and_leaves_the_report():
    result = ci(MODEL, *DATA, "--threshold", TOO_STRICT, "--allow-unverified", status=1)

    assert (result["result"], statuses(result)["gate"]) == ("fail", "fail")
    assert junit_cases(OUT / "junit.xml") == {
        "build": "system-out",
        "inspect": "system-out",
        "gate": "failure",
        **dict.fromkeys(("engine", "outputs", "latency"), "skipped"),
    }
    suite = ElementTree.parse(OUT / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["6", "1", "0", "3"]
    assert "| gate | FAIL |" in (OUT / "summary.md").read_text(encoding="utf-8")
    assert (OUT / "bundle/report.html").is_file()


def test_an_unverified_gate_fails_unless_allowed_and_is_never_called_a_pass():
    unmeasured = (MODEL, "--precision", "fp16")

    assert "--allow-unverified" in detail(ci(*unmeasured, status=1), "gate")
    allowed = ci(*unmeasured, "--allow-unverified")
    assert (allowed["cache_hit"], statuses(allowed)["gate"]) == (True, "skipped")
    assert ci(*unmeasured, status=1)["cache_hit"]


def test_a_bundle_that_the_target_cannot_build_fails_inspect():
    make_bundle(Path("b"), "g (float[1,4] x) => (float[1,4] y) { y = Round(x) }", "fp32")
    result = ci("b", "--allow-unverified", "--target", "jetpack4.4", status=1)

    assert statuses(result)["inspect"] == "fail" and "'blocked' for JetPack 4.4" in detail(result, "inspect")
    assert statuses(ci("b", "--allow-unverified", "--target", "jetpack6"))["inspect"] == "pass"


def test_what_needs_missing_software_is_skipped_by_default_and_an_error_when_asked_for(root):  # noqa: F811
    assert "'rtx' extra" in detail(ci(FINISHED, "--engine", "auto"), "engine")
    for flags in (["--engine", "rtx"], ["--engine", "tensorrt"], ["--engine", "auto", "--max-latency-ms", 9]):
        assert statuses(ci(FINISHED, *flags, status=3))["engine"] == "error"


def test_an_engine_with_no_int8_layer_or_no_comparison_does_not_pass():
    manifest = Bundle.open(FINISHED).manifest
    fields = {
        "flavour": "rtx",
        "version": "1",
        "key": "",
        "model_sha256": "",
        "plan_sha256": "",
        "kernels": 4,
    }
    record = EngineRecord(
        **fields, options=EngineOptions.of(manifest), float_precision="fp16", int8_kernels=0
    )

    assert judge_engine(record, manifest).status == "fail"
    assert judge_engine(record.model_copy(update={"lacks_int8": True}), manifest).status == "pass"
    assert [judge_outputs(record, allowed).status for allowed in (False, True)] == ["fail", "skipped"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.onnx"], "Cannot read the model"),
        (["labels.txt"], "is not an ONNX model"),
        (["my pictures"], "is not a bundle"),
        ([MODEL, "--calib", "absent"], "does not exist"),
        ([MODEL, "--preset", "imagnet"], "Did you mean 'imagenet'"),
        ([MODEL, *DATA, "--threshold", "speed=1"], "is not a known measure"),
        ([MODEL, *DATA, "--cache-dir", "labels.txt/cache"], "Choose another --cache-dir"),
        ([MODEL, "--max-latency-ms", "nan"], "over 0"),
        ([MODEL, "--max-latency-ms", 5], "no engine to time"),
        ([MODEL, "--tune"], "no engine to time"),
        ([MODEL, "--tune-data", "images"], "Add --tune"),
        ([FINISHED, "--min-sqnr", 90], "finished bundle"),
    ],
)
def test_bad_input_is_reported_and_no_earlier_bundle_is_left_to_be_shipped(arguments, words):
    ci(FINISHED)
    result = ci(*arguments, status=2)

    assert words in detail(result, "build")
    assert junit_cases(OUT / "junit.xml")["build"] == "error"
    assert sorted(path.name for path in OUT.iterdir()) == ["junit.xml", "result.json", "summary.md"]
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("out", [".", "my pictures", "labels.txt", "cache", "reports", "given/inside"])
def test_a_users_files_are_never_replaced(out):
    shutil.copytree(FINISHED, "given")
    Path("reports").mkdir()
    Path("reports/result.json").write_text("{}")
    before = sorted(Path().rglob("*"))

    with pytest.raises(InputError, match="Choose"):
        ci("given", "--out", out)
    assert sorted(Path().rglob("*")) == before


def test_names_stay_text_in_every_report():
    name = "<b>[a](b) & `c` | @d\n# e\x1b\uffff\udcff"
    make_bundle(Path(name), UNKNOWN_OPERATOR.replace("custom.", ""))
    result = ci(name, status=1)
    summary = (OUT / "summary.md").read_text(encoding="utf-8")

    assert summary.startswith(r"# quantrt, &lt;b&gt;\[a\](b) &amp; \`c\` \| \@d \# e\\x1b")
    assert ElementTree.parse(OUT / "junit.xml").find(".//testcase").get("classname") == result["source"]
    assert json.loads((OUT / "result.json").read_bytes()) == result
