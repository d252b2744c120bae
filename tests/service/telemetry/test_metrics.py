import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import service
from service.errors import Cause
from service.http.replies import HttpError
from service.telemetry.gpu import _GAUGES
from service.telemetry.metrics import STAGES, WINDOW, Metrics
from tests.service.images import JPEG


def samples(text, name):
    """{label values, in the order of their names: value}"""
    return {
        tuple(value for _, value in sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name
    }


def test_percentiles_cover_the_latest_requests_only_and_counts_cover_all():
    metrics = Metrics()
    for ms in [9000] * 500 + list(range(WINDOW)):
        metrics.record_success("m", [dict.fromkeys(STAGES, 1) | {"inference": ms}])
    summary = metrics.summary("m")
    assert (summary["requests"], summary["samples"]) == (500 + WINDOW, WINDOW)
    expected = {"p50": 0.5 * WINDOW, "p95": 0.95 * WINDOW, "p99": 0.99 * WINDOW}
    assert summary["latency_ms"]["inference"] == pytest.approx(expected, abs=1)
    assert summary["latency_ms"]["decode"] == {"p50": 1, "p95": 1, "p99": 1}


def test_a_name_stays_one_label():
    name, metrics = 'a"} 1\nfake{b="\\', Metrics()
    metrics.record_error(name, HttpError(Cause.BAD_IMAGE, ""), is_inference=True)
    assert samples(metrics.exposition({}).decode(), "quantrt_requests_total") == {(name, "400"): 1}


def test_requests_show_in_stats_and_metrics_and_unknown_names_add_no_labels(client):
    timing_ms = client.post("/v1/models/detector/detect", content=JPEG).json()["timing_ms"]
    client.post("/v1/models/detector/detect", content=b"hello")
    client.post("/v1/models/detector/detect?iou_threshold=2", content=JPEG)
    for name in ("cat", "dog"):
        client.post(f"/v1/models/{name}/detect", content=JPEG)
        client.get(f"/{name}")

    detector, segmenter = client.get("/v1/stats").json()["models"]
    text = client.get("/metrics").text

    assert (detector["requests"], detector["errors"], detector["backend"]) == (3, 2, "onnxruntime")
    assert {stage: figures["p99"] for stage, figures in detector["latency_ms"].items()} == timing_ms
    assert (segmenter["requests"], segmenter["latency_ms"]) == (0, {})
    assert samples(text, "quantrt_requests_total") == {
        ("detector", "200"): 1,
        ("detector", "400"): 1,
        ("detector", "422"): 1,
        ("", "404"): 2,
    }
    assert samples(text, "quantrt_errors_total") == {
        ("bad_picture", "detector"): 1,
        ("bad_parameter", "detector"): 1,
        ("not_found", ""): 4,
    }
    assert samples(text, "quantrt_batch_size_sum") == {("detector",): 1}
    seconds = {("detector", stage): ms / 1000 for stage, ms in timing_ms.items()}
    assert samples(text, "quantrt_stage_duration_seconds_sum") == pytest.approx(seconds)


def test_the_dashboard_asks_only_for_metrics_that_exist():
    metrics = Metrics()
    metrics.record_success("m", [dict.fromkeys(STAGES, 1)])
    metrics.record_error("m", HttpError(Cause.DEADLINE, ""), is_inference=True)
    metrics.record_batch("m", 2)
    metrics.record_dropped_frame("m")
    offered = set(re.findall(r"^quantrt_\w+", metrics.exposition({"m": 0}).decode(), re.MULTILINE))
    panels = json.loads(Path(service.__file__).with_name("grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set() < set(re.findall(r"quantrt_\w+", queries)) <= offered | {f"quantrt_gpu_{n}" for n in _GAUGES}
