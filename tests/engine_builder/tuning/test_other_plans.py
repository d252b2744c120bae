"""A build gates and stores other plans, and a tuned one serves."""

import json
import re
from dataclasses import replace

import pytest

from engine_builder.pipeline import convert
from engine_builder.pipeline.build import BuildOptions, build_bundle
from engine_builder.pipeline.summary import summarize
from engine_builder.quantize.recovery.search import Alternative
from engine_builder.tuning.result import Trial
from engine_builder.tuning.run import fastest_right
from quantrt.bundle import ALTERNATIVES, REPORT
from quantrt.options import Effort, EngineChoice
from tests.commands import SAMPLES, quantrt
from tests.doubles.machines import pretend_gpu, require_binding


@pytest.fixture(scope="module")
def built(scene_folder, tmp_path_factory):
    """The sample segmenter, whose search is made to offer one good plan and one that clips everything."""
    solve = convert.solve

    def with_alternatives(*arguments):
        solution = solve(*arguments)
        model, plan = solution.model, solution.plan
        last = [edge.node for edge in plan.weights][-1]
        clipping = {edge: replace(own, scale=own.scale / 100) for edge, own in plan.activations.items()}
        good = Alternative("more-accurate", model, plan.only(set(plan.nodes) - {last}))
        bad = Alternative("faster", model, replace(plan, activations=clipping))
        return replace(solution, alternatives=[good, bad])

    options = BuildOptions(
        model=SAMPLES / "segmenter.onnx",
        out=tmp_path_factory.mktemp("tune") / "bundle",
        config=SAMPLES / "segmenter.toml",
        calib=scene_folder,
        engine=EngineChoice.NONE,
        effort=Effort.FAST,
        targets=["trt11"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "solve", with_alternatives)
        return build_bundle(options)


def test_only_a_plan_that_passes_the_gate_is_stored(built):
    manifest = built.bundle.manifest
    (plan,) = manifest.alternatives

    assert (plan.label, plan.accuracy.verdict) == ("more-accurate", "pass")
    assert plan.predicted_cost.int8_layers == manifest.predicted_cost.int8_layers - 1
    assert [path.name for path in (built.bundle.path / ALTERNATIVES).iterdir()] == ["more-accurate.diff.gz"]


def test_the_summary_and_the_report_predict_for_the_target(built):
    ratio = f"{built.bundle.manifest.predicted_cost.byte_ratio:.2f}"

    assert not built.bundle.manifest.targets
    for text in (summarize(built), (built.bundle.path / REPORT).read_text()):
        assert "Predicted cost on TensorRT 11" in text and "not a measurement" in text
        assert ratio in text and "more-accurate" in text and not re.search(r"\bms\b", text)


def test_an_alternative_that_wins_is_also_the_tensor_engine(built, tmp_path):
    require_binding("cuda-python")
    layers = built.bundle.manifest.coverage.int8_layers
    timings = {"float": {"ms": 9}, f"int8:{layers}": {"ms": 5}, f"int8:{layers - 1}": {"ms": 3}}
    env = pretend_gpu(tmp_path, "11.4") | {"FAKE_TENSORRT_SCRIPT": json.dumps(timings)}
    table = quantrt("tune", built.bundle.path, "--runs", 1, "--batch", 1, env=env).stdout
    engine = json.loads(quantrt("engine", built.bundle.path, "--form", "tensors", "--json", env=env).stdout)

    assert "Chose 'more-accurate' (INT8), 3.00 times as fast as FP16" in table and "batch of 1," in table
    assert engine["int8_kernels"] == layers - 1


@pytest.mark.parametrize(("second_ms", "winner"), [(0.98, "first"), (0.96, "second")])
def test_within_the_noise_the_more_accurate_candidate_wins(second_ms, winner):
    rows = [("first", "right", 1), ("second", "right", second_ms), ("third", "unproven", 0.1)]
    trials = [Trial(name=n, description="", precision="int8", status=s, p50_ms=ms) for n, s, ms in rows]

    assert fastest_right(trials) == winner
