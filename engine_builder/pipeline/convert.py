"""The second half of a build: choose a quantization plan, apply it and run the accuracy gate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import onnx_graphsurgeon as gs

from engine_builder.data.samples import Samples
from engine_builder.evaluate.classes import decode_for_gate
from engine_builder.evaluate.gate import MIN_SAMPLES, NO_THRESHOLDS, Comparison, Gate
from engine_builder.ir.operators import WEIGHTED
from engine_builder.ir.plugins import compared_tensors, had_nms_plugin
from engine_builder.ir.run import Runner
from engine_builder.pipeline.options import BuildOptions
from engine_builder.pipeline.prepare import PreparedModel
from engine_builder.pipeline.rare_classes import cover_pinned, pin_classes
from engine_builder.pipeline.reference import Reference
from engine_builder.pipeline.verify import check_portable
from engine_builder.quantize.plan import make_plan
from engine_builder.quantize.portable import portable_graph
from engine_builder.quantize.recovery.search import SearchSettings, Solution, solve
from engine_builder.specs.check import withhold_pass
from quantrt.bundle.manifest import Accuracy
from quantrt.console import count, note, track
from quantrt.errors import InputError
from quantrt.options import Effort, Method, Precision

_BLAMED, _BLAMED_SHARE = 5, 0.02


@dataclass(frozen=True)
class Conversion:
    solution: Solution
    portable: gs.Graph
    accuracy: Accuracy
    worst: Sequence[Comparison] = ()
    lost_classes: Sequence[int] = ()


def convert(job: PreparedModel, options: BuildOptions) -> Conversion:
    """Quantize a prepared model and check its accuracy.

    If a class is lost, tries again with ranges that cover its samples. If the gate fails, tries again with
    accuracy before speed, and last with recovery allowed to change the source's trained scales.
    """
    settings = SearchSettings(
        method=options.method,
        effort=options.effort,
        recover=options.recovery,
        keep_placement=options.keep_placement,
        keep_float=_matching_layers(job.model.graph, options.keep_float),
        aim_db=options.min_sqnr_db,
        target=options.cost_target,
    )
    conversion = _convert(job, options, settings)
    if conversion.lost_classes and conversion.solution.statistics:
        job, conversion = _restore_classes(job, options, settings, conversion)
    plan = conversion.solution.plan
    trained = "trained" in {
        entry.origin for table in (plan.activations, plan.weights) for entry in table.values()
    }
    if conversion.accuracy.verdict == "fail" and conversion.solution.traded_accuracy:
        note("The gate failed. Searching again, with accuracy before speed.")
        settings = replace(settings, accuracy_first=True)
        second = _convert(job, options, settings)
        conversion = second if second.accuracy.verdict == "pass" else conversion
    if conversion.accuracy.verdict == "fail" and trained and options.recovery and not options.keep_placement:
        # Trained scales are changed only as a last resort.
        second = _convert(job, options, replace(settings, touch_trained=True))
        conversion = second if second.accuracy.verdict == "pass" else conversion
    withhold_pass(conversion.accuracy, job.spec_doubt)
    return conversion


def _restore_classes(
    prepared: PreparedModel, options: BuildOptions, settings: SearchSettings, first: Conversion
) -> tuple[PreparedModel, Conversion]:
    """Calibrate again for the classes that `first` lost. Return whichever attempt is better."""
    assert prepared.calibration and prepared.pool and prepared.survey
    samples = pin_classes(prepared.calibration, prepared.pool, prepared.survey, first.lost_classes)
    if not samples.pinned:
        return prepared, first
    note(f"A class was lost. Calibrating again, to cover {count(len(samples.pinned), 'sample')} of it.")
    pinned = replace(prepared, calibration=samples)
    second = _convert(pinned, options, settings)
    before, after = ((each.accuracy.verdict == "fail", len(each.lost_classes)) for each in (first, second))
    return (pinned, second) if after < before else (prepared, first)


def _convert(prepared: PreparedModel, options: BuildOptions, settings: SearchSettings) -> Conversion:
    solution = Solution(prepared.model, options.method)
    if options.precision is Precision.INT8 and prepared.calibration:
        solution = solve(
            prepared.model,
            prepared.reference,
            prepared.calibration,
            prepared.pipeline,
            prepared.work,
            settings,
        )
        solution = cover_pinned(solution, prepared.calibration)
    elif options.precision is Precision.INT8:
        placement = settings.place(prepared.model, can_measure=False)
        solution = replace(solution, plan=make_plan(prepared.model, placement, None, options.method))
    portable = portable_graph(solution.model, solution.plan)
    check_portable(portable)
    # Calibration samples cannot prove a pass, but they can prove a --min-sqnr failure.
    checked = prepared.held_out or (
        prepared.calibration if options.gate and options.min_sqnr_db is not None else None
    )
    if checked is None or options.precision is Precision.FP16:
        return Conversion(solution, portable, Accuracy(reason=_why_unverified(prepared, options)))
    gate = run_gate(prepared, checked, portable, "Comparing with the source")
    accuracy, survey = gate.verdict(), prepared.survey
    if accuracy.verdict == "pass" and prepared.held_out is None:
        accuracy.verdict, accuracy.reason = "unverified", _why_unverified(prepared, options)
    reference_of(prepared).record(accuracy)
    if accuracy.verdict == "fail":
        blamed = _most_harmful(solution)
        accuracy.blamed_layers, accuracy.advice = blamed, _advice(options, blamed)
    return Conversion(solution, portable, accuracy, gate.worst, gate.lost_classes() if survey else ())


def reference_of(prepared: PreparedModel) -> Reference:
    return prepared.original or Reference(Path(prepared.source.path), prepared.reference, "it was not tried")


def run_gate(prepared: PreparedModel, checked: Samples, graph: gs.Graph, progress: str | None = None) -> Gate:
    """Compare `graph` with the source on `checked`, under a progress bar if `progress` names one."""
    survey = prepared.survey
    gate = Gate(prepared.pipeline, prepared.limits, prepared.log.ranked, survey.classes if survey else ())
    decodes = prepared.pipeline is not None and prepared.pipeline.spec.decoder is not None
    names = compared_tensors(graph) if had_nms_plugin(graph) and not decodes else None
    source = Runner(prepared.reference, names, fast=True) if names else reference_of(prepared).open()
    bundle = Runner(graph, names, fast=True)
    if survey and prepared.pool and prepared.pipeline:
        for sample in survey.witnesses(prepared.pool, checked).in_full():
            gate.add_classes(
                *(decode_for_gate(prepared.pipeline, sample, run(sample.feeds)) for run in (source, bundle))
            )
    samples = checked.in_full()
    gate.compare(track(samples, progress, len(checked)) if progress else samples, source, bundle)
    return gate


def _most_harmful(solution: Solution) -> list[str]:
    harms = {name: solution.harms.get(name, 0) for name in solution.plan.nodes}
    notable = [name for name, harm in harms.items() if harm > _BLAMED_SHARE * sum(harms.values())]
    return sorted(notable or harms, key=lambda name: -harms[name])[:_BLAMED]


def _matching_layers(graph: gs.Graph, patterns: Sequence[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for pattern in patterns:
        # A fused source node has become several, named NAME/...
        names = [
            node.name
            for node in graph.nodes
            if pattern in (node.name, node.name.rpartition("/")[0]) or fnmatchcase(node.name, pattern)
        ]
        if not names:
            layers = [node.name for node in graph.nodes if node.op in WEIGHTED]
            raise InputError(
                f"--keep-float '{pattern}' matches no node. It takes a name, with * and ? as wildcards. "
                f"Layers here are named like: {', '.join(dict.fromkeys(layers[:2] + layers[-1:]))}"
            )
        found |= dict.fromkeys(names, "--keep-float names it")
    return found


def _why_unverified(prepared: PreparedModel, options: BuildOptions) -> str:
    if not options.gate:
        return "The gate was off."
    if options.precision is Precision.FP16:
        return "FP16 exists only in the engine. Check it on the device with quantrt eval."
    if not prepared.limits:
        return NO_THRESHOLDS
    if prepared.calibration is None:
        return "There was no data to compare the bundle with its source. Give --calib."
    samples = count(len(prepared.calibration), "distinct sample")
    return f"With {samples}, there are too few to hold some out. Give at least {2 * MIN_SAMPLES}."


def _advice(options: BuildOptions, blamed: list[str]) -> list[str]:
    wanted = [
        (not options.recovery, "Drop --recovery off."),
        (options.method is not Method.AUTO, "Drop --method, so that the method is chosen by measurement."),
        (options.keep_placement, "Drop --keep-placement, so that layers may return to float."),
        (options.effort is not Effort.BEST, "Build with --effort best."),
        (bool(blamed), "Keep the most sensitive layers in float with --keep-float NAME."),
        (
            True,
            "Calibrate on more representative images, and check the spec's pre-processing.",
        ),
        (True, "Or build with --precision fp16."),
    ]
    return [text for applies, text in wanted if applies]
