"""The implementation of `quantrt build`: convert an ONNX file to a bundle."""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from engine_builder.engine import EngineRecord, build_engine, choose_builder
from engine_builder.engine.legacy.folder import parse_targets, write_target
from engine_builder.engine.serving_graph.stored import write_facts
from engine_builder.evaluate.report.images import source_examples
from engine_builder.evaluate.report.page import render_report
from engine_builder.ir.plugins import had_nms_plugin
from engine_builder.ir.run import Runner
from engine_builder.ir.sqnr import sqnr_db
from engine_builder.pipeline.alternatives import write_alternatives
from engine_builder.pipeline.convert import Conversion, convert
from engine_builder.pipeline.options import BuildOptions
from engine_builder.pipeline.prepare import PreparedModel, prepare
from engine_builder.pipeline.write import package_versions, write_cache, write_graphs, write_probe
from engine_builder.quantize.caches.scales import warn_of_gaps
from engine_builder.quantize.cost.summary import predicted_cost
from engine_builder.quantize.coverage import coverage
from engine_builder.quantize.steps import record_plan
from quantrt.bundle import (
    ENGINES,
    MANIFEST,
    MODEL,
    REPORT,
    SPEC,
    Bundle,
    check_replaceable,
    is_bundle,
    staged_bundle,
)
from quantrt.bundle.manifest import Calibration, Manifest
from quantrt.console import note, warn, working
from quantrt.errors import InputError, VerdictError, describe_invalid
from quantrt.files import sha256_of
from quantrt.options import Precision
from quantrt.tensors import Tensors

__all__ = ["BuildOptions", "BuildResult", "build_bundle"]

_SUSPECT_DB = 15


@dataclass(frozen=True)
class BuildResult:
    bundle: Bundle
    engine: EngineRecord | None


def build_bundle(options: BuildOptions) -> BuildResult:
    """Build and write a bundle, and its engine if there is a builder.

    A bundle that fails the accuracy gate is written too, without an engine. It never replaces a bundle that
    did not fail.
    """
    _check_paths(options)
    parse_targets(options.folder_targets)  # Report a misspelled target before the slow calibration.
    builder = choose_builder(options.engine)
    prepared = prepare(options)
    conversion = convert(prepared, options)
    failed = conversion.accuracy.verdict == "fail"
    out = _failure_folder(options.out) if failed else options.out
    if out != options.out:
        _refuse_to_lose_spec(out)
    with staged_bundle(out) as folder:
        with working("Measuring the changes and writing the bundle"):
            manifest = _write(folder, prepared, conversion, options)
            report = _report(Bundle(out, manifest), prepared, conversion, options)
            (folder / REPORT).write_text(report, encoding="utf-8")
            _write_spec(folder, prepared, options)
            write_facts(Bundle(folder, manifest))
        engine = (
            build_engine(Bundle(folder, manifest), builder, folder / ENGINES)
            if builder and not failed
            else None
        )
    if prepared.found_spec:
        note(f"The spec that was found is saved as {out / SPEC}. To change it, edit it and pass --config.")
    if manifest.accuracy.verdict == "unverified":
        _warn_if_suspect(manifest)
    return BuildResult(Bundle(out, manifest), engine)


def build_from_keywords(keywords: Mapping[str, Any]) -> Bundle:
    """Implement `quantrt.build`, whose keywords are named after the command's flags."""
    fields = dict(keywords)
    for name in ("target", "keep_float", "threshold"):
        fields[name] = [fields[name]] if isinstance(fields[name], str) else fields[name]
    renamed = {"target": "targets", "threshold": "thresholds", "min_sqnr": "min_sqnr_db"}
    try:
        options = TypeAdapter(BuildOptions).validate_python({renamed.get(k, k): v for k, v in fields.items()})
    except ValidationError as error:
        raise InputError(f"Cannot build: {describe_invalid(error)}.") from error
    bundle = build_bundle(options).bundle
    if bundle.manifest.accuracy.verdict == "fail":
        raise VerdictError(
            f"The accuracy gate failed. {bundle.manifest.accuracy.reason} See {bundle.path / REPORT}."
        )
    return bundle


def _report(bundle: Bundle, prepared: PreparedModel, conversion: Conversion, options: BuildOptions) -> str:
    worst, examples = conversion.worst if options.probe else None, []
    if options.probe and prepared.calibration and prepared.pipeline:
        examples = source_examples(prepared.calibration, prepared.pipeline, Runner(prepared.reference))
    return render_report(bundle.manifest, conversion.solution, worst, bundle.name, examples)


def _warn_if_suspect(manifest: Manifest) -> None:
    if manifest.accuracy.advice:
        warn(" ".join([manifest.accuracy.reason, *manifest.accuracy.advice]))
    elif (manifest.output_sqnr_db or _SUSPECT_DB) < _SUSPECT_DB:
        warn(
            f"On {manifest.measured_on}, the outputs are only {manifest.output_sqnr_db:.0f} dB from the "
            "source's. Check this bundle: give --calib with a spec or --min-sqnr, or run quantrt eval."
        )


def _check_paths(options: BuildOptions) -> None:
    try:
        check_replaceable(options.out)
        if not _is_saved_spec(options):
            _refuse_to_lose_spec(options.out)
        out = options.out.resolve()
        given = [path for path in (options.model, options.calib, options.config, options.cache) if path]
        given = [path for path in given if not (path is options.config and _is_saved_spec(options))]
        inside = [path for path in given if path.exists() and path.resolve().is_relative_to(out)]
    except (OSError, RuntimeError) as error:  # A name that is too long, or a loop of links.
        raise InputError(f"Cannot use a path: {error}. Check the paths given.") from error
    if inside:
        raise InputError(f"Building into '{options.out}' would delete '{inside[0]}'. Choose another --out.")


def _refuse_to_lose_spec(bundle: Path) -> None:
    """A rebuild may replace a `spec.toml` only if the search wrote it and nobody has edited it."""
    if not (spec := bundle / SPEC).is_file():
        return
    with suppress(InputError):
        if Bundle.open(bundle).manifest.found_spec_sha256 == sha256_of(spec):
            return
    raise InputError(
        f"A rebuild would delete your '{spec}'. Pass it with --config, move it out, or choose another --out."
    )


def _is_saved_spec(options: BuildOptions) -> bool:
    return options.config is not None and options.config.resolve() == options.out.resolve() / SPEC


def _write_spec(folder: Path, prepared: PreparedModel, options: BuildOptions) -> None:
    """Save a spec that was found, or keep the one that the user edited in the old bundle."""
    if prepared.found_spec:
        (folder / SPEC).write_bytes(prepared.found_spec.encode())
    elif _is_saved_spec(options):
        shutil.copyfile(options.out / SPEC, folder / SPEC)


def _failure_folder(out: Path) -> Path:
    """Return `out`, or `out.failed` if `out` holds a bundle that did not fail."""
    while is_bundle(out) and not _has_failed(out):
        out = out.resolve().with_name(f"{out.resolve().name}.failed")
    return out


def _has_failed(bundle: Path) -> bool:
    try:
        return Bundle.open(bundle).manifest.accuracy.verdict == "fail"
    except InputError:
        return False


def _write_graphs(
    folder: Path, prepared: PreparedModel, conversion: Conversion, options: BuildOptions
) -> list[str]:
    """Write the graphs, the calibration cache and the target folders. Returns the target names."""
    solution, targets, scales = conversion.solution, parse_targets(options.folder_targets), {}
    graph = write_graphs(folder, conversion.portable, solution.model)
    if options.precision is Precision.INT8:
        # Equalization rescales tensors, which invalidates the source's ranges.
        grids = {} if solution.equalized else solution.model.grids
        samples = prepared.calibration if options.full_cache or targets else None
        scales = write_cache(folder, graph, solution.plan, grids, samples)
        if options.full_cache or targets:
            warn_of_gaps(graph, scales, solution.plan.float_layers)
    for target in targets:
        write_target(
            folder,
            target,
            options.precision,
            (graph, conversion.portable),
            scales,
            prepared.log.probes[0],
            prepared.pipeline.spec if prepared.pipeline else None,
            prepared.outputs,
            keep_feeds=options.probe,
        )
    return [target.value for target in targets]


def _write(folder: Path, prepared: PreparedModel, conversion: Conversion, options: BuildOptions) -> Manifest:
    solution, log = conversion.solution, prepared.log
    plan = solution.plan if options.precision is Precision.INT8 else None
    description = "Equalized the ranges of the input channels"
    log.step("equalize_channels", description, "exact", list(solution.equalized), solution.model.graph)
    record_plan(log, solution.model, solution.plan)
    original, results = prepared.original, log.run(conversion.portable)
    whole = not had_nms_plugin(conversion.portable)  # Otherwise `results` stop where the plugin was.
    if original and not original.stand_in and whole:
        wanted: list[Tensors] | None = list(map(original.open(fast=False), log.probes))
    else:
        wanted = log.run(prepared.reference)
    targets = _write_graphs(folder, prepared, conversion, options)
    if options.probe and results:
        outputs = results if whole else list(map(Runner(conversion.portable), log.probes))
        write_probe(folder, log.probes, outputs)
    samples, target = prepared.calibration, options.cost_target
    shapes = {name: values.shape for name, values in log.probes[0].items()}
    has_int8 = plan is not None and bool(plan.nodes)
    manifest = Manifest(
        source=prepared.source,
        model_sha256=sha256_of(folder / MODEL),
        precision=options.precision,
        inputs=prepared.inputs,
        outputs=prepared.outputs,
        sample_shapes=shapes,
        spec=prepared.pipeline.spec if prepared.pipeline else None,
        found_spec_sha256=prepared.found_spec and sha256(prepared.found_spec.encode()).hexdigest(),
        changes=log.changes,
        measured_on="data" if samples else "noise",
        output_sqnr_db=sqnr_db(wanted, results, log.ranked) if wanted and results else None,
        calibration=Calibration(samples=len(samples), method=solution.method, skipped=samples.skipped)
        if samples and plan
        else None,
        imported_cache=prepared.imported,
        targets=targets,
        coverage=coverage(prepared.work, plan),
        predicted_cost=predicted_cost(conversion.portable, target, shapes, prepared.model.graph)
        if has_int8
        else None,
        alternatives=write_alternatives(folder, prepared, conversion, target, shapes),
        accuracy=conversion.accuracy,
        versions=package_versions(),
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return manifest
