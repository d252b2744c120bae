import json

import numpy as np
import pytest

from engine_builder.inspection.render import render_report
from engine_builder.inspection.report import inspect_model
from quantrt.errors import InputError
from tests.commands import SAMPLES, quantrt
from tests.engine_builder.inspection.graphs import conv, found, inspected, model, pair, saved
from tests.engine_builder.inspection.test_explain import RUN_TIME_SCALE


def test_run_time_scales_are_blocked_with_a_fix_that_asks_for_data():
    text = quantrt("inspect", SAMPLES / "detector.onnx", "--target", "jetpack4.4", status=1).stdout

    assert "Q/DQ with run-time scales" in text
    assert "Froze run-time" in text
    assert all(line.endswith("BUNDLE --calib DATA") for line in text.split("\n") if "Quantize its" in line)
    assert text.splitlines()[-1].startswith("Verdict: blocked.")


def test_the_bundle_built_from_them_passes_on_pictures_by_its_own_spec(detector_bundle, scene_folder):
    report = json.loads(quantrt("inspect", detector_bundle, "--calib", scene_folder, "--json").stdout)

    assert (report["verdict"], report["findings"], report["build"]) == ("ok", [], None)
    assert report["coverage"]["int8_multiply_add_share"] > 0.9


def test_json_holds_every_node_and_the_explanation_and_nothing_else(tmp_path):
    chain = "".join(pair(f"t{index + 1}", f"t{index}", "s, z5") for index in range(5))
    # Loading FP8 makes graphsurgeon print a warning.
    fp8 = "fp8 = Constant<value=float8e4m3fn {0}>()" + pair("y", "t5", "s, fp8")
    (tmp_path / "log").write_text(RUN_TIME_SCALE)
    path = saved(tmp_path, model(f"t0 = Relu(x) {chain} {fp8}", 21))

    done = quantrt("inspect", path, "--target", "trt10.3", "--explain", tmp_path / "log", "--json", status=1)

    report = json.loads(done.stdout)
    assert (report["target"], report["verdict"]) == ("trt10", "blocked")
    assert len(report["findings"][0]["nodes"]) == 10
    assert str(path) in report["explanation"]["messages"][0]["fix"]


def test_a_log_alone_is_explained(tmp_path):
    (tmp_path / "log").write_text(RUN_TIME_SCALE, encoding="utf-16")

    assert "computed at run time" in quantrt("inspect", "--explain", tmp_path / "log").stdout


def test_names_cannot_steer_the_terminal(tmp_path):
    proto = model(conv(pair("a", "x", "s, u")))
    proto.graph.node[0].name = "[red]\x1b[2J"

    text = quantrt("inspect", saved(tmp_path, proto), status=1).stdout

    assert r"'[red]\x1b[2J'" in text
    assert "Verdict: silently wrong." in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "Name an ONNX file"), (["none.onnx"], "Cannot read the model"), (["--explain", "none"], "the log")],
)
def test_bad_input_exits_with_2(tmp_path, arguments, words):
    assert words in quantrt("inspect", *arguments, status=2, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y = Conv(x)", "has 1 of the 2 inputs"),
        ("y = Cast(x)", "lacks the attribute 'to'"),
        ('y = QuantizeLinear<axis="rows">(x, s4, z4)', "has an attribute 'axis' of the wrong type"),
    ],
)
def test_an_incomplete_node_is_bad_input(tmp_path, body, words):
    with pytest.raises(InputError, match=f"'y' {words}"):
        inspected(tmp_path, body)


@pytest.mark.parametrize("body", ["y = MatMul(one, m)", "a = Clip(x, s4, s8) y = Conv(a, w)"])
def test_an_invalid_file_gets_a_report(tmp_path, body):
    assert found(inspected(tmp_path, body, preview=True)).keys() & {"does_not_run", "shape_mismatch"}


def test_a_folder_must_be_a_bundle(tmp_path):
    with pytest.raises(InputError, match="is not a bundle"):
        inspect_model(tmp_path)


def test_a_float_model_is_ok_and_has_no_int8(tmp_path):
    text = render_report(inspected(tmp_path, "y = Conv(x, w)", preview=True))

    assert "INT8: 0 of 1 layer, 0% of the multiply-adds." in text
    assert "It needs --calib DATA" in text
    assert "Verdict: ok." in text


def test_a_model_that_build_refuses_is_still_inspected(tmp_path):
    body = conv("q = QuantizeLinear<output_dtype=17>(x, s) a = DequantizeLinear(q, s)")

    text = render_report(inspected(tmp_path, model(body, 21), preview=True))

    assert "quantrt build would refuse it: QuantizeLinear 'q'" in text


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        ("n = Neg(x) y = Relu(n)", ["zero_output"]),
        ("n = Neg(x) y = Max(n, one)", ["constant_output"]),
        ("n = Neg(x) y = Sqrt(n)", ["non_finite_output"]),
        ("y = Relu(x)", []),
    ],
)
def test_outputs_are_judged_on_the_data_given_and_never_on_noise(tmp_path, body, codes):
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).random((3, 4, 8, 8), np.float32))

    report = inspected(tmp_path, body, data=tmp_path / "data.npz")

    assert (list(found(report)), report.verdict) == (codes, "ok")
    assert found(inspected(tmp_path, body)) == {}


def test_one_sample_does_not_make_an_output_constant(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((1, 4, 8, 8), np.float32))

    assert found(inspected(tmp_path, "y = Relu(x)", data=tmp_path / "data.npz")) == {}


def test_failing_at_a_guessed_size_blocks_nothing(tmp_path):
    report = inspected(tmp_path, model("y = MatMul(x, m)", inputs="float[1,K] x"))

    assert found(report) == {"does_not_run": "warning"}
    assert "guessed size" in report.findings[0].details[0]
