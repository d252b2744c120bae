"""`quantrt bench`. The double's clock is fixed, so nothing here depends on speed."""

import json

import pytest

from quantrt.cli.bench.measure import Measurement, Stage, describe
from tests.commands import quantrt
from tests.doubles.bundles import make_implicit_bundle
from tests.doubles.machines import pretend_gpu, require_pycuda


def timed(precision, gpu_ms, **layers):
    stages = {"gpu": Stage.of([gpu_ms])}
    return Measurement(
        backend="", precision=precision, stages=stages, concurrency=2, requests_per_second=1, **layers
    )


@pytest.mark.parametrize(
    ("int8_ms", "words"), [(1, "INT8 is 2.00 times as fast"), (4, "FP16 wins"), (2.02, "no faster than FP16")]
)
def test_the_verdict_is_plain_and_conversions_get_their_share(int8_ms, words):
    layers = {"layers_ms": {"conv": 3, "copy": 1}, "conversions_ms": {"copy": 1}}
    text = describe([timed("int8", int8_ms, **layers), timed("fp16", 2)])

    assert words in text and "25% of the layer time" in text
    assert ("--precision fp16" in text) == (int8_ms > 1)


def test_on_the_cpu_each_stage_is_timed_and_nothing_is_said_of_a_gpu(detector_bundle):
    text = quantrt("bench", detector_bundle, "--runs", 3, "--warm-up", 1, "--backend", "onnxruntime").stdout

    assert [line.split()[0] for line in text.splitlines()[2:7]] == [
        "decode",
        "preprocess",
        "inference",
        "postprocess",
        "total",
    ]
    assert "These are CPU times" in text


def test_on_a_gpu_an_fp16_engine_is_built_and_timed_beside_int8(tmp_path):
    require_pycuda()
    bundle, env = make_implicit_bundle(tmp_path / "b").path, pretend_gpu(tmp_path, "10.3")
    found = json.loads(quantrt("bench", bundle, "--runs", 3, "--json", env=env).stdout)

    assert [(one["precision"], one["stages"]["gpu"]["p99_ms"]) for one in found["results"]] == [
        ("int8", 1),
        ("fp16", 1),
    ]
    assert list(found["results"][0]["conversions_ms"].items()) == [
        ("Reformatting CopyNode for Input Tensor 0 to y", 2),
        ("Reformatting CopyNode for Input Tensor 0 to a", 1),
    ]
    plans = [json.loads(path.read_bytes()) for path in tmp_path.rglob("*.plan")]
    assert sorted(plan["flags"] for plan in plans) == [["FP16"], ["FP16", "INT8"]]
