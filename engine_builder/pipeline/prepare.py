"""The first half of a build: read and validate the inputs, and normalize the model."""

import os
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.checks.dialect import name_dialects
from engine_builder.data.samples import Samples, open_samples
from engine_builder.evaluate.classes import ClassSurvey
from engine_builder.evaluate.gate import gate_limits
from engine_builder.ir.changes import ChangeLog
from engine_builder.ir.export import tensor_spec
from engine_builder.ir.float_model import FloatModel
from engine_builder.ir.run import noise_feeds
from engine_builder.normalize.steps import normalize
from engine_builder.pipeline.imported_cache import import_ranges, open_cache
from engine_builder.pipeline.options import BuildOptions
from engine_builder.pipeline.reference import Reference, choose_reference, kernel_fault
from engine_builder.pipeline.verify import check_runs, check_weights, diagnose_invalid_source
from engine_builder.quantize.coverage import multiply_adds
from engine_builder.specs.check import CHECK_OFF, require_sound_spec
from engine_builder.specs.find import FoundSpec, open_with_spec, suggest_presets_on_error
from engine_builder.specs.fit import fit_labels, fit_spec, output_specs
from engine_builder.specs.size import apply_spec_size
from quantrt.bundle.manifest import ImportedCache, Source
from quantrt.console import working
from quantrt.errors import InputError
from quantrt.files import sha256_of
from quantrt.options import Effort, Precision
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors, TensorSpec
from quantrt.vision.tasks.base import WORST_CLASS

_PROBES = 2
_FAST_SAMPLES = 24
_SATURATION_SAMPLES = 8
_HELD_OUT_SHARE, _MAX_HELD_OUT, _MIN_TO_SPLIT = 0.25, 128, 16


@dataclass(frozen=True)
class PreparedModel:
    """A normalized model with its spec, thresholds and data, ready to be quantized."""

    source: Source
    model: FloatModel
    reference: gs.Graph
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    pipeline: Pipeline | None
    limits: dict[str, float]
    calibration: Samples | None
    held_out: Samples | None  # Used only by the accuracy gate.
    log: ChangeLog
    work: dict[str, int]  # Each layer's multiply-adds.
    imported: ImportedCache | None = None
    survey: ClassSurvey | None = None
    pool: Samples | None = None  # All that is not held out. `calibration` may be a part of it.
    original: Reference | None = None  # What the gate runs. `reference` is the same as a graph, for recovery.
    spec_doubt: str | None = None  # Why no verdict may be a pass.
    found_spec: str | None = None  # The text of a spec that the search chose.


def prepare(options: BuildOptions) -> PreparedModel:
    """Load the model, spec and data, hold out samples for the gate, and normalize the model."""
    graph, draft = open_with_spec(
        options.model, options.config, options.preset, options.calib, check=options.spec_check
    )
    check_weights(graph)
    if draft:
        apply_spec_size(graph, draft.spec.preprocess)
    limits = gate_limits(draft.spec.task if draft else None, options.thresholds, options.min_sqnr_db)
    path = options.model.resolve()
    source = Source(
        path=os.fsencode(path).decode(errors="replace"), sha256=sha256_of(path), dialects=name_dialects(graph)
    )
    inputs = [tensor_spec(tensor) for tensor in graph.inputs]
    pipeline = fit_spec(draft, graph) if draft else None
    # A manifest lists the image first, wherever the model has it.
    inputs.sort(key=lambda one: pipeline is not None and one.name in pipeline.spec.inputs)
    cache = open_cache(options, graph)
    samples = open_samples(options.calib, inputs, pipeline, options.max_samples) if options.calib else None
    if options.min_sqnr_db is not None and options.gate and samples is None:
        raise InputError("--min-sqnr needs inputs to measure on. Pass --calib.")
    everything, held_out = samples, None
    if samples and limits and options.gate and len(samples) >= _MIN_TO_SPLIT:
        count = np.clip(len(samples) * _HELD_OUT_SHARE, _MIN_TO_SPLIT // 2, _MAX_HELD_OUT)
        samples, held_out = samples.split(int(count))
    most = _FAST_SAMPLES if options.effort is Effort.FAST else options.max_samples
    pool, samples = samples, samples and samples.spread(most)
    log = ChangeLog(_probes(graph, pipeline, samples))
    with working("Normalizing"), diagnose_invalid_source(options.model, log.probes[0]):
        few = samples.spread(_SATURATION_SAMPLES) if samples else None
        fault = kernel_fault(graph)
        normalized = normalize(graph, log, few, keep_placement=options.keep_placement)
        model, outputs = normalized.model, output_specs(normalized.model)
        results = check_runs(model.graph, log.probes[0], required=bool(samples or pipeline))
        work = multiply_adds(model.graph, log.probes[0])
    if draft and pipeline and results:
        with suggest_presets_on_error(model.graph):
            pipeline = fit_labels(draft, replace(pipeline, outputs=outputs), results)
    found, doubt = draft.text if isinstance(draft, FoundSpec) else None, None
    if pipeline and pipeline.spec.decoder and not found:
        doubt = require_sound_spec(pipeline, model.graph, everything) if options.spec_check else CHECK_OFF
    original = choose_reference(options.model, normalized, log.probes[0], fault)
    imported = import_ranges(model, cache, can_measure=bool(samples)) if cache else None
    survey = None
    gates_classes = WORST_CLASS in limits and options.precision is not Precision.FP16
    if everything and pool and held_out and few and pipeline and gates_classes:
        survey = ClassSurvey.of(everything, pipeline, original.open())
        pool, held_out = survey.stratify(pool, held_out, used=few.items)
        samples = pool.spread(most)
    return PreparedModel(
        source,
        model,
        normalized.reference,
        inputs,
        outputs,
        pipeline,
        limits,
        samples,
        held_out,
        log,
        work,
        imported,
        survey,
        pool,
        original,
        doubt,
        found,
    )


def _probes(graph: gs.Graph, pipeline: Pipeline | None, samples: Samples | None) -> list[Tensors]:
    """Choose the inputs on which each change is measured."""
    if samples:
        return list(samples.spread(_PROBES))
    if pipeline is None:
        return [noise_feeds(graph)]
    noise = np.random.default_rng(0).integers(0, 256, (*pipeline.spec.preprocess.size_hw, 3), np.uint8)
    return [pipeline.prepare(noise)[0]]
