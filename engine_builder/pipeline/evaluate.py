"""The implementation of `quantrt eval`: compare a bundle with its source, and summarize the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from engine_builder.evaluate.gate import Gate, gate_limits
from engine_builder.evaluate.labels.data import image_paths, open_data
from engine_builder.evaluate.labels.scoring import Scorer, find_ground_truth
from engine_builder.evaluate.result import Evaluation
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import Runner
from engine_builder.normalize.steps import normalize
from engine_builder.pipeline.prepare import output_specs
from engine_builder.pipeline.summary import describe_accuracy
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Manifest
from quantrt.console import track
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import BackendChoice, Precision
from quantrt.runtime.model import open_model
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import FREE, Tensors, TensorSpec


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


def evaluate(options: EvalOptions) -> Evaluation:
    """Compare a bundle with its source model, and score both if there are labels.

    Input files are validated first, since opening the bundle may build an engine.
    """
    notes: list[str] = []
    manifest = Bundle.open(options.bundle).manifest
    spec = manifest.spec
    pipeline = Pipeline(spec, manifest.inputs[0], manifest.outputs) if spec else None
    gate = Gate(pipeline, gate_limits(spec.task if spec else None, options.thresholds, options.min_sqnr_db))
    source_path = find_source(manifest, options.source, notes)
    samples = open_data(options.data, manifest.inputs, pipeline, options.labels, options.max_samples, notes)
    truth = find_ground_truth(pipeline, options.data, image_paths(samples), options.labels, notes)
    scorer = Scorer(pipeline, truth) if pipeline and truth else None
    source = open_source(source_path, manifest)
    with open_model(
        options.bundle,
        backend=options.backend,
        threads=options.threads,
        engine_dir=options.engine_dir,
        allow_failed=True,
    ) as model:
        for sample in track(samples.in_full(), "Comparing with the source", len(samples)):
            outputs = source(sample.feeds), model.run(sample.feeds)
            gate.add(sample, *outputs)
            if scorer:
                scorer.add(sample, *outputs)
        backend = model.backend.name
    accuracy = gate.verdict()
    if backend == "onnxruntime" and manifest.precision is Precision.FP16 and accuracy.verdict == "pass":
        accuracy.verdict = "unverified"
        accuracy.reason = "FP16 exists only in the engine, and the CPU ran FP32. Use --backend tensorrt."
    if backend == "onnxruntime" and manifest.precision is Precision.INT8:
        notes.append("INT8 was simulated on the CPU.")
    labelled = scorer.scores(notes) if scorer else None
    return Evaluation(
        bundle=str(options.bundle),
        source=str(source_path),
        backend=backend,
        accuracy=accuracy,
        labels=labelled,
        skipped=samples.skipped,
        notes=notes,
    )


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
    graph = load_graph(path)
    inputs = _pair(manifest.inputs, [tensor_spec(tensor) for tensor in graph.inputs], path, "takes")
    normalized = normalize(graph, ChangeLog(), keep_placement=True)
    outputs = _pair(manifest.outputs, output_specs(normalized.model), path, "gives")
    runner = Runner(normalized.reference, fast=True)

    def run(feeds: Tensors) -> Tensors:
        results = runner({theirs: feeds[ours] for ours, theirs in inputs.items()})
        return {ours: results[theirs] for ours, theirs in outputs.items()}

    return run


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
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", f"{evaluation.labels.caption()}:"]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if evaluation.notes:
        lines += ["", *(f"Note: {note}" for note in evaluation.notes)]
    return "\n".join(lines)
