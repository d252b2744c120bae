"""Inspect one model for one TensorRT target."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from pydantic import BaseModel

from engine_builder.checks import rules
from engine_builder.checks.dialect import name_dialects
from engine_builder.checks.findings import (
    BUILD,
    WITH_DATA,
    Finding,
    Hit,
    Rule,
    Severity,
    Verdict,
    gather,
    verdict_of,
)
from engine_builder.checks.layers import Layer, check_layers, judge_layers
from engine_builder.checks.portable import portable_form_problems
from engine_builder.checks.structure import check_graph, check_unused, require_complete_nodes
from engine_builder.checks.survey import Survey
from engine_builder.checks.targets import Target
from engine_builder.data.samples import Samples, open_samples
from engine_builder.engine.serving_graph.tail import tail_nodes
from engine_builder.engine.serving_graph.unequalize import remove_equalization
from engine_builder.inspection.preview import preview_build
from engine_builder.inspection.trial import check_by_running
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph, read_model, to_graph
from engine_builder.ir.run import noise_feeds
from engine_builder.quantize.cost.summary import predicted_cost
from engine_builder.quantize.coverage import multiply_adds
from engine_builder.specs.fit import fit_spec
from engine_builder.specs.size import apply_spec_size
from quantrt.bundle import FLOAT_MODEL, Bundle
from quantrt.bundle.manifest import Change, Coverage, PredictedCost
from quantrt.errors import InputError
from quantrt.spec.file import SpecDraft
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Shape, Tensors, TensorSpec

_TRIAL_SAMPLES = 16


class BuildOutlook(BaseModel):
    changes: list[Change] = []
    needs_data: str | None = None
    refusal: str | None = None
    predicted_cost: PredictedCost | None = None  # Before recovery, which needs data.


class Report(BaseModel):
    model: str
    target: Target
    evidence: str
    verdict: Verdict
    dialects: list[str]
    opset: int
    inputs: list[TensorSpec]
    findings: list[Finding]
    # Unlike a manifest's, this counts ConvTranspose and the layers inside If and Loop.
    coverage: Coverage
    build: BuildOutlook | None = None
    # Of the file as it is. None unless it builds as written and has INT8 layers.
    predicted_cost: PredictedCost | None = None


def inspect_model(
    path: Path,
    target: Target = Target.PORTABLE,
    *,
    data: Path | None = None,
    draft: SpecDraft | None = None,
    preview: bool = True,
) -> Report:
    """Inspect an ONNX file or a bundle. A bundle uses its own spec, and gets no build preview."""
    bundle = Bundle.open(path) if path.is_dir() else None
    model = read_model(bundle.model_path if bundle else path)
    graph = to_graph(model)
    require_complete_nodes(graph)
    if draft and not bundle:
        apply_spec_size(graph, draft.spec.preprocess)
    samples = _open_data(graph, data, draft, bundle)
    survey = Survey(graph, target)
    layers = judge_layers(survey)
    hits = [*check_graph(survey), *check_layers(survey, layers), *check_unused(model, survey)]
    if bundle and target not in (Target.JETPACK_4_4, Target.JETPACK_4_6):  # Those build the whole graph.
        hits = _excuse_tail(hits, tail_nodes(graph))
    trial = list(check_by_running(survey, samples))
    runs = not any(hit.rule in (rules.DOES_NOT_RUN, rules.SHAPE_MISMATCH) for hit in trial)
    hits += _unexplained(trial, hits)
    source = bundle.manifest.source.path if bundle else str(path)
    feeds = next(iter(samples)) if samples else noise_feeds(graph)
    shapes = {name: values.shape for name, values in feeds.items()}
    outlook, remaining = (
        _outlook(model, target, shapes, runs=runs) if preview and not bundle else (None, set())
    )
    hits = [_without_false_advice(hit, remaining, refused=bool(outlook and outlook.refusal)) for hit in hits]
    calib = WITH_DATA if outlook and outlook.needs_data else ""
    findings = gather(hits, f"quantrt build {shlex.quote(source)} --out BUNDLE{calib}")
    predicts = runs and verdict_of(findings) == Verdict.OK and any(layer.int8 for layer in layers)
    return Report(
        model=str(path),
        target=target,
        evidence=survey.limits.evidence,
        verdict=verdict_of(findings),
        dialects=name_dialects(graph),
        opset=graph.opset,
        inputs=[tensor_spec(tensor) for tensor in graph.inputs],
        findings=findings,
        coverage=_coverage(survey, layers, feeds),
        build=outlook,
        predicted_cost=_predicted_cost(graph, bundle, target, shapes) if predicts else None,
    )


def _predicted_cost(
    graph: gs.Graph, bundle: Bundle | None, target: Target, shapes: dict[str, Shape]
) -> PredictedCost:
    if bundle is None:
        return predicted_cost(graph, target, shapes)
    stored, plain = bundle.manifest.predicted_cost, bundle.path / FLOAT_MODEL
    if stored is not None and stored.target == target:
        return stored
    baseline = load_graph(plain) if plain.is_file() else None
    if baseline is not None:
        remove_equalization(baseline)
    return predicted_cost(graph, target, bundle.manifest.sample_shapes or shapes, baseline)


def _open_data(
    graph: gs.Graph, data: Path | None, draft: SpecDraft | None, bundle: Bundle | None
) -> Samples | None:
    pipeline = fit_spec(draft, graph) if draft else None
    if pipeline is None and bundle and bundle.manifest.spec:
        pipeline = Pipeline(bundle.manifest.spec, bundle.manifest.inputs[0], bundle.manifest.outputs)
    inputs = [tensor_spec(tensor) for tensor in graph.inputs]
    return open_samples(data, inputs, pipeline, _TRIAL_SAMPLES) if data else None


def _excuse_tail(hits: Sequence[Hit], tail: set[str]) -> list[Hit]:
    """Turn unsupported operators into warnings where they never reach TensorRT."""
    unsupported = (rules.UNSUPPORTED, rules.UNSUPPORTED_SETTING, rules.NOT_EVERYWHERE)
    return [
        hit._replace(rule=rules.AFTER_ENGINE, severity=Severity.WARNING)
        if hit.rule in unsupported and hit.node in tail
        else hit
        for hit in hits
    ]


def _unexplained(trial: Sequence[Hit], found: Sequence[Hit]) -> list[Hit]:
    """Drop ONNX Runtime's error if a static check has already found its cause."""
    causes = (
        rules.SCALE_REDUCTION,
        rules.ZERO_POINT_COUNT,
        rules.MIXED_FLOATS,
        rules.FAKE_QUANT,
        rules.HALF_RANGE,
    )
    told = any(hit.rule in causes for hit in found)
    return [hit for hit in trial if not (told and hit.rule == rules.DOES_NOT_RUN)]


def _coverage(survey: Survey, layers: Sequence[Layer], feeds: Tensors) -> Coverage:
    of_scalars = any(survey.shape(tensor) == () for layer in layers for tensor in layer.node.inputs[:2])
    known = {} if of_scalars else multiply_adds(survey.graph, feeds)
    work = [known.get(layer.node.name) or _work_by_input(survey, layer.node) for layer in layers]
    in_int8 = sum(amount for amount, layer in zip(work, layers, strict=True) if layer.int8)
    return Coverage(
        layers=len(layers),
        int8_layers=sum(layer.int8 for layer in layers),
        int8_multiply_add_share=round(in_int8 / max(sum(work), 1), 4),
        float_layers={
            layer.node.name: layer.fault.rule.code if layer.fault else "not_quantized"
            for layer in layers
            if not layer.int8
        },
    )


def _work_by_input(survey: Survey, node: gs.Node) -> int:
    """Estimate a layer's multiply-adds.

    Exact for ConvTranspose; inside If or Loop each weight counts once.
    """
    data, weights = (survey.shape(tensor) or () for tensor in node.inputs[:2])
    return abs(math.prod((*data, *weights[1:]) if node.op == "ConvTranspose" else weights))


def _without_false_advice(hit: Hit, remaining: set[Rule], *, refused: bool) -> Hit:
    """Keep a fix that names the build only if the build removes the problem."""
    if BUILD in hit.rule.fix and (refused or hit.rule in remaining):
        return hit._replace(rule=replace(hit.rule, fix=rules.BEYOND_BUILD))
    return hit


def _outlook(
    model: onnx.ModelProto, target: Target, shapes: dict[str, Shape], *, runs: bool
) -> tuple[BuildOutlook, set[Rule]]:
    """Return what a build would do, and the rules that would still block its result."""
    try:
        preview = preview_build(to_graph(model), target, shapes)
    except InputError as error:
        return BuildOutlook(refusal=str(error)), set()
    except (ValueError, LookupError, AttributeError):
        if runs:
            raise
        # The passes repair the known kinds of invalid file, and can trip over any other.
        return BuildOutlook(refusal="The file is not valid ONNX. Export the model again."), set()
    remaining = {
        hit.rule for hit in check_graph(Survey(preview.graph, target)) if hit.severity == Severity.BLOCKED
    }
    if problems := portable_form_problems(preview.graph):
        return BuildOutlook(refusal=problems[0]), remaining
    return BuildOutlook(
        changes=preview.changes, needs_data=preview.needs_data, predicted_cost=preview.predicted_cost
    ), remaining
