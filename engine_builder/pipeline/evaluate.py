"""The implementation of `quantrt eval`: compare a bundle with its source, and summarize the result."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engine_builder.data.samples import Samples
from engine_builder.evaluate.gate import Gate, gate_limits, ranked_raw_outputs
from engine_builder.evaluate.labels.data import image_paths, open_data
from engine_builder.evaluate.labels.limits import ScoreLimits
from engine_builder.evaluate.labels.scoring import Scorer, find_ground_truth
from engine_builder.evaluate.result import Evaluation
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner, noise_feeds
from engine_builder.normalize.steps import normalize
from engine_builder.pipeline.reference import Reference, choose_reference, kernel_fault
from engine_builder.pipeline.summary import describe_accuracy
from engine_builder.specs.check import CHECK_OFF, require_sound_spec, withhold_pass
from engine_builder.specs.fit import output_specs
from engine_builder.specs.size import apply_spec_size
from quantrt.bundle import FLOAT_MODEL, MODEL, Bundle
from quantrt.bundle.manifest import Manifest
from quantrt.console import track
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import BackendChoice, Precision
from quantrt.runtime.model import open_model
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, Tensors, TensorSpec

_CLASSES_SHOWN = 8


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The flags of `quantrt eval`."""

    bundle: Path
    data: Path
    labels: Path | None = None
    source: Path | None = None
    thresholds: Sequence[str] = ()
    min_sqnr_db: float | None = None
    max_samples: int | None = None
    backend: BackendChoice = BackendChoice.AUTO
    threads: int | None = None
    engine_dir: Path | None = None
    min_score: float | None = None
    max_drop: float | None = None
    against_simulation: bool = False
    needs_labels: bool = False
    spec_check: bool = True


def evaluate(options: EvalOptions) -> Evaluation:
    """Compare a bundle with its source model, and score both if there are labels.

    Input files are validated first, since opening the bundle may build an engine.
    """
    notes: list[str] = []
    bundle = Bundle.open(options.bundle)
    manifest, spec = bundle.manifest, bundle.manifest.spec
    pipeline = Pipeline(spec, manifest.inputs[0], manifest.outputs) if spec else None
    thresholds = gate_limits(spec.task if spec else None, options.thresholds, options.min_sqnr_db)
    gate = Gate(pipeline, thresholds, ranked_raw_outputs(bundle))
    limits = ScoreLimits(options.min_score, options.max_drop)
    needs_labels = options.needs_labels or limits != ScoreLimits()
    source_path = _find_reference(options, manifest, notes)
    samples = open_data(options.data, manifest.inputs, pipeline, options.labels, options.max_samples, notes)
    subsampled = len(samples) + len(samples.skipped) == options.max_samples
    images = image_paths(samples)
    truth = find_ground_truth(pipeline, options.data, images, options.labels, notes, subsampled=subsampled)
    if needs_labels and truth is None:
        raise _no_labels(notes if images and pipeline else [])
    scorer = Scorer(pipeline, truth) if pipeline and truth else None
    is_own_graph = not options.source and source_path in (
        options.bundle / MODEL,
        options.bundle / FLOAT_MODEL,
    )
    original = None
    if is_own_graph:
        source = _open_own_graph(source_path)
    else:
        source, original = _open_source(source_path, manifest, next(iter(samples)))
    doubt = None
    if pipeline and pipeline.spec.decoder and not options.against_simulation:
        doubt = check_bundle_spec(options.bundle, pipeline, samples) if options.spec_check else CHECK_OFF
    with open_model(
        options.bundle,
        backend=options.backend,
        threads=options.threads,
        engine_dir=options.engine_dir,
        allow_failed=True,
    ) as model:
        backend = model.backend.name
        if options.against_simulation and backend == "onnxruntime":
            raise InputError(
                "On the CPU, --against-simulation would compare the simulation with itself. "
                "Run it on the device, with --backend tensorrt."
            )
        for sample in track(samples.in_full(), "Comparing with the source", len(samples)):
            outputs = source(sample.feeds), model.run(sample.feeds)
            gate.add(sample, *outputs)
            if scorer:
                scorer.add(sample, *outputs)
    accuracy = gate.verdict()
    if backend == "onnxruntime" and manifest.precision is Precision.FP16 and accuracy.verdict == "pass":
        accuracy.verdict = "unverified"
        accuracy.reason = "FP16 exists only in the engine, and the CPU ran FP32. Use --backend tensorrt."
    if backend == "onnxruntime" and manifest.precision is Precision.FP32 and is_own_graph:
        accuracy.verdict = "unverified"
        accuracy.reason = f"On the CPU, an FP32 bundle is the same graph as its {FLOAT_MODEL}. Give --source."
    if backend == "onnxruntime" and manifest.precision is Precision.INT8:
        notes.append("INT8 was simulated on the CPU.")
    labelled = scorer.scores(notes) if scorer else None
    if labelled:
        limits.apply(accuracy, labelled)
    elif needs_labels:
        raise _no_labels(notes)
    withhold_pass(accuracy, doubt)
    if original:
        original.record(accuracy)
    return Evaluation(
        bundle=str(options.bundle),
        source=str(source_path),
        backend=backend,
        accuracy=accuracy,
        labels=labelled,
        skipped=samples.skipped,
        notes=notes,
    )


def check_bundle_spec(bundle: Path, pipeline: Pipeline, samples: Samples | None) -> str | None:
    """Refuse a finished bundle whose spec cannot be right. Return the reason to doubt the spec, if any."""
    path = bundle / FLOAT_MODEL if (bundle / FLOAT_MODEL).is_file() else bundle / MODEL
    return require_sound_spec(pipeline, load_graph(path), samples)


def _no_labels(notes: list[str]) -> InputError:
    why = notes[-1] if notes else "Labels need image files, and a bundle with a decoder."
    return InputError(f"A score was asked for, but there are no labels to compute it on. {why}")


def _find_reference(options: EvalOptions, manifest: Manifest, notes: list[str]) -> Path:
    """Choose the graph to compare with: the source, or one of the bundle's own. Appends to `notes`."""
    if options.against_simulation:
        if options.source:
            raise InputError("--source and --against-simulation each name what to compare with. Give one.")
        notes.append(
            "The source here is the bundle's own simulation on the CPU, so this checks only the engine."
        )
        return options.bundle / MODEL
    own = options.bundle / FLOAT_MODEL
    if options.source is None and not os.path.isfile(manifest.source.path) and own.is_file():  # noqa: PTH113
        notes.append(
            f"The source model is no longer at '{manifest.source.path}', so the bundle's {FLOAT_MODEL} "
            "stands in for it. That checks quantization but not normalization: for that, give --source."
        )
        return own
    return find_source(manifest, options.source, notes)


def _open_own_graph(path: Path) -> Callable[[Tensors], Tensors]:
    """Load one of the bundle's graphs, which has its tensor names and needs no normalizing."""
    return Runner(load_graph(path), fast=True)


def find_source(manifest: Manifest, given: Path | None, notes: list[str]) -> Path:
    """Locate the source model and check its hash. A mismatch in `given` only appends to `notes`."""
    path = given or Path(manifest.source.path)
    if not path.is_file():
        raise InputError(
            f"The source model '{path}' is not a file. Check the path."
            if given
            else f"The source model is no longer at '{path}'. Say where it is with --source MODEL."
        )
    if sha256_of(path) != manifest.source.sha256:
        if not given:
            raise InputError(
                f"The source model '{path}' has changed since this bundle was built. Rebuild the bundle, "
                "or name the model to compare it with: --source MODEL."
            )
        notes.append(f"The source '{path}' is not the file that this bundle was built from.")
    return path


def open_source(path: Path, manifest: Manifest) -> Callable[[Tensors], Tensors]:
    """Load the source model as a function that uses the bundle's tensor names."""
    return _open_source(path, manifest, None)[0]


def _open_source(
    path: Path, manifest: Manifest, sample: Tensors | None
) -> tuple[Callable[[Tensors], Tensors], Reference]:
    """Also return what runs: the file, unless it fails on `sample`."""
    graph = load_graph(path)
    if manifest.spec:
        with suppress(InputError):  # `_pair` then says what the two models take.
            apply_spec_size(graph, manifest.spec.preprocess)
    inputs = _pair(manifest.inputs, [tensor_spec(tensor) for tensor in graph.inputs], path, "takes")
    probe = {theirs: sample[ours] for ours, theirs in inputs.items()} if sample else noise_feeds(graph)
    fault = kernel_fault(graph)
    normalized = normalize(graph, ChangeLog(), keep_placement=True)
    outputs = _pair(manifest.outputs, output_specs(normalized.model), path, "gives")
    original = choose_reference(path, normalized, probe, fault)
    runner = original.open()

    def run(feeds: Tensors) -> Tensors:
        results = runner({theirs: feeds[ours] for ours, theirs in inputs.items()})
        return {ours: results[theirs] for ours, theirs in outputs.items()}

    return run, original


def _pair(ours: Sequence[TensorSpec], theirs: Sequence[TensorSpec], path: Path, verb: str) -> dict[str, str]:
    """Map the bundle's tensors to the source's: by name if the names match, otherwise by position."""
    named = {spec.name: spec for spec in theirs}
    if named.keys() >= {spec.name for spec in ours} and (verb == "gives" or len(ours) == len(theirs)):
        theirs = [named[spec.name] for spec in ours]
    if len(ours) != len(theirs) or not all(map(_fits, ours, theirs)):
        raise InputError(
            f"'{path}' {verb} {_listed(theirs)}, but the bundle {verb} {_listed(ours)}. "
            "Give a --source with the bundle's inputs and outputs."
        )
    return {own.name: other.name for own, other in zip(ours, theirs, strict=True)}


def _fits(own: TensorSpec, other: TensorSpec) -> bool:
    sizes = zip(own.shape, other.shape, strict=False)
    return (
        (own.dtype, own.scale, own.zero_point) == (other.dtype, other.scale, other.zero_point)
        # An output whose rank was never recorded has no shape at all.
        and (len(own.shape) == len(other.shape) or not own.shape or not other.shape)
        and all(first == second or FREE in (first, second) for first, second in sizes)
    )


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(
        f"{spec} with scale {spec.scale:g} and zero point {spec.zero_point}" if spec.scale else str(spec)
        for spec in specs
    )


def summarize(evaluation: Evaluation) -> str:
    """Format an evaluation for the terminal."""
    lines = [f"{evaluation.bundle} on {evaluation.backend}, against {evaluation.source}", ""]
    lines += describe_accuracy(evaluation.accuracy)
    if evaluation.labels:
        rows = [["", "source", "bundle", "difference"], *(each.cells() for each in evaluation.labels.scores)]
        if classes := evaluation.labels.classes[:_CLASSES_SHOWN]:
            which = "by class" if classes == evaluation.labels.classes else "classes that lose most"
            rows += [[f"{which}:", "", "", ""], *(each.cells() for each in classes)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{evaluation.labels.caption()}:"]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if evaluation.notes:
        lines += ["", *(f"Note: {note}" for note in evaluation.notes)]
    return "\n".join(lines)
