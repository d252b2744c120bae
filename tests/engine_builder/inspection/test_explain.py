import codecs
import random
import textwrap

import pytest

from engine_builder.inspection.explain import explain_log
from engine_builder.inspection.render import render_explanation

NOISE = "[E] Error Code 1: Cuda Runtime (cudaError 35: CUDA driver version is insufficient for CUDA runtime)"
RUN_TIME_SCALE = """While parsing node number 8 [QuantizeLinear]:
ERROR: builtin_op_importers.cpp:2220 In function importQuantizeLinear:
[6] Assertion failed: inputs.at(1).is_weights()"""
SAMPLES = {
    "runtime_scale": RUN_TIME_SCALE,
    "asymmetric": "[E] Assertion failed: shiftIsAllZeros(zeroPoint): Non-zero zero point is not supported.",
    "bad_scale": "[E] Assertion failed: scaleAllPositive: Scale coefficients must all be positive",
    "int32_bias": "[E] [TRT] bias_dq: only activation types allowed as input to this layer.",
    "uint8_tensor": "[ERROR] legalUINT8: TensorRT does not support UINT8 types for intermediate tensors.",
    "integer_operator": '[E] node number 2 [QGemm -> "y"]: creator && "Plugin not found, are the plugin name',
    "cache_header": "[E] [TRT] Calibration table does not match calibrator algorithm type.",
    "crash": "Segmentation fault (core dumped)",
}


def explained(tmp_path, content):
    path = tmp_path / "build.log"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return explain_log(path)


def codes(explanation):
    return [message.code for message in explanation.messages]


def test_the_scale_assertion_of_tensorrt_7_gets_its_line_node_and_fix(tmp_path):
    (message,) = explained(tmp_path, f"[I] Loading\n{RUN_TIME_SCALE}\n").messages

    assert (message.code, message.line, message.node) == ("runtime_scale", 4, "QuantizeLinear")
    assert message.fix.endswith("quantrt build MODEL --out BUNDLE --calib DATA")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (RUN_TIME_SCALE.replace("QuantizeLinear", "TopK"), "input_not_constant"),
        (SAMPLES["integer_operator"].replace("QGemm", "DCNv2"), "unsupported_operator"),
        (SAMPLES["integer_operator"].replace("QGemm", "ConvInteger"), "dynamic_quantization"),
    ],
)
def test_the_same_words_at_another_operator_have_another_cause(tmp_path, text, code):
    assert codes(explained(tmp_path, text)) == [code]


def test_errors_come_in_order_and_once_and_before_warnings(tmp_path):
    lines = ["[W] Defaulting to INT8 instead.", NOISE, *[SAMPLES["bad_scale"], SAMPLES["asymmetric"]] * 2]

    explanation = explained(tmp_path, "\n".join(lines))

    assert codes(explanation) == ["bad_scale", "asymmetric", "uint8_codes"]
    assert explanation.first_error is None


@pytest.mark.parametrize("content", ["", NOISE, bytes(range(256))])
def test_a_log_without_errors_is_said_to_hold_nothing_known(tmp_path, content):
    explanation = explained(tmp_path, content)

    assert (explanation.messages, explanation.first_error) == ([], None)
    assert "No known TensorRT message" in render_explanation(explanation)


def test_an_unknown_first_error_is_quoted_beside_later_known_ones(tmp_path):
    lines = [NOISE, "[E] Something new", *["[V] tactic"] * 100, SAMPLES["crash"]]

    explanation = explained(tmp_path, "\n".join(lines))

    assert codes(explanation) == ["crash"]
    assert "not recognized: [E] Something new" in render_explanation(explanation)


def as_saved(text, rng):
    width, lines = rng.randint(20, 120), []
    for line in text.split("\n"):
        hard = [line[start : start + width] for start in range(0, len(line), width)]
        lines += rng.choice([[line], hard, textwrap.wrap(line, width, subsequent_indent="  ")])
    stamp = rng.choice(["", "[12/25/2026-07:19:34] ", "2026-12-25T07:19:34.120Z ", "Dec 25 07:19:34 "])
    colour = rng.choice(["{}", "\x1b[1;31m{}\x1b[0m", "\x1b[K{}"])
    text = rng.choice(["\n", "\r\n", "\r"]).join(stamp + colour.format(line) for line in lines)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
    data = bytearray(text.encode(encoding))
    if encoding == "utf-16-be" and rng.random() < 0.5:
        return codecs.BOM_UTF16_BE + data
    for _ in range(0 if colour != "{}" or encoding == "utf-16" else 3):
        data.insert(rng.randrange(3, len(data)), rng.choice(b"\x00\x07\x9b\xe9\xff"))
    return bytes(data)


def test_how_a_log_was_saved_does_not_change_its_explanation(tmp_path):
    for seed in range(300):
        rng = random.Random(seed)
        wanted = rng.sample(sorted(SAMPLES), 3)
        text = f"\n{NOISE}\n".join(SAMPLES[code] for code in wanted)

        assert codes(explained(tmp_path, as_saved(text, rng))) == wanted, seed
