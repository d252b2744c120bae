"""Stored facts give the same serving graph as a run does, and the batch size follows the device's memory."""

import shutil

import numpy as np
import pytest

from engine_builder.engine.serving_graph import half
from engine_builder.engine.serving_graph.derive import derive
from engine_builder.engine.serving_graph.facts import GraphFacts
from engine_builder.engine.serving_graph.memory import batch_that_fits, peak_elements
from engine_builder.engine.serving_graph.stored import read_facts, read_probes
from engine_builder.ir import run
from engine_builder.ir.export import graph_digest
from engine_builder.ir.load import load_graph
from quantrt import InputError
from quantrt.bundle import Bundle
from quantrt.runtime.tensorrt.options import EngineOptions, EngineSettings
from tests.engine_builder.engine.serving_graph.graphs import parse


def derived(bundle, model, options, *, stored, memory_gib=None):
    probes = read_probes(bundle, options)[0]
    facts = read_facts(bundle.path / model, options, probes) if stored else GraphFacts()
    serving = derive(load_graph(bundle.path / model), bundle.manifest, options, probes, facts, memory_gib)
    ranges = half.measure_ranges(serving.graph, serving.probes, facts)
    outputs = facts.outputs_on(serving.graph, serving.probes)
    return graph_digest(serving.graph), serving.profile, serving.outputs, ranges.peaks, outputs, serving.notes


@pytest.mark.parametrize("max_batch", [None, 1, 3])
@pytest.mark.parametrize(
    ("model", "form"), [("model.onnx", None), ("model.onnx", "tensors"), ("float.onnx", None)]
)
def test_stored_facts_replace_every_run(segmenter_bundle, monkeypatch, model, form, max_batch):
    bundle = Bundle.open(segmenter_bundle)
    options = EngineOptions.of(bundle.manifest, EngineSettings(max_batch=max_batch), form)
    monkeypatch.setattr(half, "_VALUES_PER_RUN", 500_000)
    measured = derived(bundle, model, options, stored=False)
    monkeypatch.setattr(run, "load_onnxruntime", lambda: pytest.fail("ONNX Runtime was used"))

    np.testing.assert_equal(derived(bundle, model, options, stored=True), measured)


def test_facts_of_another_graph_are_not_used_and_damaged_ones_are_named(segmenter_bundle, tmp_path):
    bundle = Bundle.open(shutil.copytree(segmenter_bundle, tmp_path / "b"))
    options = EngineOptions.of(bundle.manifest)
    probes = read_probes(bundle, options)[0]
    with (bundle.path / "float.onnx").open("ab") as file:
        file.write(b"\x28\x02")  # Another model_version.
    assert read_facts(bundle.path / "float.onnx", options, probes).run_error is None
    assert read_facts(bundle.model_path, options, probes[:1]).run_error is None

    (bundle.path / "serving.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match=r"serving\.npz' is damaged"):
        read_facts(bundle.model_path, options, probes)


def test_the_batch_of_a_150_class_segmenter_follows_the_memory():
    graph = parse(
        """g (float[1,150,128,128] x) => (int64[1,1,512,512] y) <float[4] s = {1, 1, 4, 4}> {
        a = Relu(x)   big = Resize<mode="linear">(a, , s)   y = ArgMax<axis=1>(big) }"""
    )
    values = peak_elements(graph, {})

    assert values == 150 * (128**2 + 512**2)
    assert [batch_that_fits(2 * values, gib, 8) for gib in (2, 4, 8, 16, 62)] == [1, 2, 4, 8, 8]


def test_only_the_default_batch_is_limited(segmenter_bundle):
    bundle, tiny = Bundle.open(segmenter_bundle), {"stored": True, "memory_gib": 0.001}
    _, profile, *_, notes = derived(bundle, "model.onnx", EngineOptions.of(bundle.manifest), **tiny)
    assert profile["pixels"].max[0] == 1 and "limited to 1" in notes[0]

    asked = EngineOptions.of(bundle.manifest, EngineSettings(max_batch=6))
    assert derived(bundle, "model.onnx", asked, **tiny)[1]["pixels"].max[0] == 6
