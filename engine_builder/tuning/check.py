"""Check a candidate's engine as it would serve: its decoded results go through the accuracy gate."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

import numpy as np

from engine_builder.data.samples import Sample
from engine_builder.engine.alternatives import unpacked
from engine_builder.engine.serving_graph.labels import append_argmax
from engine_builder.engine.serving_graph.pixels import as_pixels
from engine_builder.engine.serving_graph.stored import read_probes
from engine_builder.evaluate.gate import SQNR, Gate, gate_limits, ranked_raw_outputs
from engine_builder.evaluate.labels.data import open_data
from engine_builder.ir.load import load_graph
from engine_builder.ir.run import RunError, Runner
from engine_builder.ir.sqnr import IDENTICAL_DB, Sqnr
from engine_builder.tuning.result import Status
from quantrt.bundle import FLOAT_MODEL, MODEL, Bundle
from quantrt.bundle.manifest import Accuracy, Manifest
from quantrt.console import count, track
from quantrt.options import Form, Precision
from quantrt.runtime.tensorrt.backend import BundleBackend
from quantrt.runtime.tensorrt.engines import EngineRecord, digest_of
from quantrt.runtime.tensorrt.options import EngineOptions
from quantrt.runtime.tuned import Candidate
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.decoders.semantic import Semantic

# The probe is two images. Shifted copies round differently, so one borderline result cannot decide.
_SHIFTS_YX = ((0, 0), (0, 3), (3, 0), (-2, -5), (5, -2), (-5, 6), (7, 7), (-7, -1))
# Two correct INT8 runs differ by about as much as INT8 differs from float. This allows twice that error.
_MARGIN_DB = 6.0
_ENOUGH_DB = 20.0


class Checker:
    """Compares engines with one of the bundle's graphs on ONNX Runtime, on `data` or else on the probe."""

    def __init__(
        self,
        bundle: Bundle,
        options: EngineOptions,
        data: Path | None,
        max_samples: int,
        thresholds: Sequence[str],
        min_sqnr_db: float | None,
    ) -> None:
        manifest, spec = bundle.manifest, bundle.manifest.spec
        self._bundle, self._takes_images = bundle, options.form == Form.IMAGES
        self._pipeline = Pipeline(spec, manifest.inputs[0], manifest.outputs) if spec else None
        self._limits = _limits(manifest, thresholds, min_sqnr_db)
        self._data = open_data(data, manifest.inputs, self._pipeline, None, max_samples, []) if data else None
        self._ranked = ranked_raw_outputs(bundle)
        # A model that was trained with Q/DQ is not the same model without them.
        was_float = manifest.precision is Precision.INT8 and manifest.source.dialects == ["float"]
        self._reference = FLOAT_MODEL if was_float else MODEL
        self._probe, origin = read_probes(bundle, options)
        self.checked_on: Literal["data", "probe", "noise"] = (
            "data" if self._data else "probe" if origin == "data" else "noise"
        )
        self.key = digest_of(self._data and self._data.key, self._limits)

    @property
    def description(self) -> str:
        if self._data:
            samples = count(len(self._data), "sample")
            return f"Results were compared with those of {self._reference}, on {samples} of --data."
        inputs = "the bundle's probe" if self.checked_on == "probe" else "noise, for lack of a probe"
        return f"Results were compared with the CPU's only on {inputs}. Give --data for a full check."

    def check(
        self, engine: BundleBackend, candidate: Candidate, *, needs_proof: bool
    ) -> tuple[Status, str, Accuracy]:
        """Return the status of a candidate, the reason unless it is right, and the gate's measures."""
        try:
            accuracy = self._compare(engine, candidate)
        except RunError as error:
            reason = f"Its results cannot be checked. {str(error).splitlines()[0]}"
            return "unproven", reason, Accuracy(reason=reason)
        if accuracy.verdict == "fail":
            return "wrong", accuracy.reason, accuracy
        if self._data is None:  # The probe is calibration data: it can show a fault, but not prove a pass.
            accuracy.verdict, accuracy.reason = "unverified", "Without --data, it cannot pass."
        if needs_proof and accuracy.verdict != "pass":
            return "unproven", f"It must pass the gate here to be chosen. {accuracy.reason}", accuracy
        return "right", "", accuracy

    def timing_feeds(self, record: EngineRecord, batch: int) -> Tensors:
        """Return the first sample, repeated to fill a batch. An engine that cannot batch takes its own."""
        feeds = self._engine_feeds(record, next(self._samples()).feeds)
        shapes = {
            name: (batch, *one.opt[1:]) if record.batches else one.opt for name, one in record.profile.items()
        }
        return feeds | {name: np.resize(feeds[name], shape) for name, shape in shapes.items()}

    def _compare(self, engine: BundleBackend, candidate: Candidate) -> Accuracy:
        record, pipeline = engine.record, self._pipeline
        if pipeline is not None and self._takes_images:
            pipeline = Pipeline(pipeline.spec, pipeline.image_input, record.outputs)

        def run(feeds: Tensors) -> Tensors:
            return engine.run(self._engine_feeds(record, feeds))

        total = len(self._data) if self._data else None
        samples = track(self._samples(), f"Checking the results of '{candidate.name}'", total)
        accuracy = Gate(pipeline, self._limits, self._ranked).compare(
            samples, self._expected(candidate, record), run
        )
        limited = [one for one in accuracy.measures if one.minimum is not None or one.maximum is not None]
        is_int8 = self._bundle.manifest.precision is Precision.INT8
        # Verification is strict enough for a float engine, unless it was built with --no-verify.
        if limited or (not is_int8 and record.comparison is not None):
            return accuracy
        # Nothing was decoded, as for raw tensors or images without objects. Compare the tensors instead.
        least_db = min(self._quantization_db(record) - _MARGIN_DB, _ENOUGH_DB) if is_int8 else _ENOUGH_DB
        found_db = next((one.value for one in accuracy.measures if one.name == SQNR), -IDENTICAL_DB)
        if found_db < least_db:
            accuracy.verdict = "fail"
            accuracy.reason = f"Its outputs are {found_db:.0f} dB from the CPU's, under {least_db:.0f} dB."
        return accuracy

    def _expected(self, candidate: Candidate, record: EngineRecord) -> Callable[[Tensors], Tensors]:
        """Two probe images cannot judge a Q/DQ plan again, only whether its engine computes that plan."""
        has_pairs = candidate.precision is Precision.INT8 and candidate.settings.quantization == "explicit"
        if self._data or not has_pairs:
            return self._runner(self._bundle.path / self._reference, record)
        with unpacked(candidate.resolve(self._bundle)[0]) as plan:
            return self._runner(plan.model_path, record)

    def _quantization_db(self, record: EngineRecord) -> float:
        """Measure how far the bundle's own plan is from float, on the CPU."""
        ratio, runners = (
            Sqnr(self._ranked),
            [self._runner(self._bundle.path / name, record) for name in (FLOAT_MODEL, MODEL)],
        )
        for sample in self._samples():
            ratio.add(*(run(sample.feeds) for run in runners))
        decibels = ratio.decibels()
        return -IDENTICAL_DB if decibels is None else decibels

    def _runner(self, path: Path, record: EngineRecord) -> Callable[[Tensors], Tensors]:
        """Load a graph of the bundle, with a label map as its output if the engine gives one."""
        graph, pipeline = load_graph(path), self._pipeline
        names = [[one.name for one in side] for side in (record.outputs, self._bundle.manifest.outputs)]
        if pipeline is not None and names[0] != names[1]:
            decoder, feeds = cast(Semantic, pipeline.decoder()), next(self._samples()).feeds
            append_argmax(graph, decoder, pipeline.spec.preprocess.size_hw, feeds)
        run, outputs = Runner(graph, fast=True), [tensor.name for tensor in graph.outputs]

        def as_the_engine(feeds: Tensors) -> Tensors:
            results = run(feeds)
            return {ours: results[theirs] for ours, theirs in zip(names[0], outputs, strict=True)}

        return as_the_engine

    def _engine_feeds(self, record: EngineRecord, feeds: Tensors) -> Tensors:
        if self._pipeline is None or not self._takes_images:
            return feeds
        image, settings = feeds[self._pipeline.image_input.name], self._pipeline.spec.preprocess
        return {record.inputs[0].name: as_pixels(image, settings) if record.takes_pixels else image}

    def _samples(self) -> Iterator[Sample]:
        if self._data:
            yield from self._data.in_full()
            return
        for feeds in self._probe:
            if self._pipeline is None or not self._takes_images:
                yield Sample("probe", feeds)
                continue
            name, layout = self._pipeline.image_input.name, self._pipeline.spec.preprocess.layout
            axes = (2, 3) if layout == "NCHW" else (1, 2)
            for shift in _SHIFTS_YX:
                yield Sample("probe", feeds | {name: np.roll(feeds[name], shift, axes)})


def _limits(manifest: Manifest, thresholds: Sequence[str], min_sqnr_db: float | None) -> dict[str, float]:
    """Return the thresholds that the bundle was built with, overridden by those given now."""
    task = manifest.spec.task if manifest.spec else None
    built = {
        one.name: limit
        for one in manifest.accuracy.measures
        for limit in (one.minimum, one.maximum)
        if limit is not None
    }
    earlier = [f"{name}={built[name]}" for name in gate_limits(task) if name in built]
    return gate_limits(task, [*earlier, *thresholds], built.get(SQNR) if min_sqnr_db is None else min_sqnr_db)
