"""The accuracy gate: check that a bundle's results agree with its source model's."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from engine_builder.data.samples import Sample
from engine_builder.ir.sqnr import IDENTICAL_DB, Sqnr
from quantrt.bundle.manifest import Accuracy, Measure
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.preprocess import frame
from quantrt.vision.results import Result, label_of
from quantrt.vision.tasks import TASKS, task_of

MIN_SAMPLES = 8
SQNR = "sqnr_db"
NO_THRESHOLDS = (
    "No accuracy threshold applies to raw tensors. Give --min-sqnr, or a spec with a decoder of a known task."
)
DEFAULT_LIMITS = {task.name: dict(task.limits) for task in TASKS}
_WORST_KEPT = 4


@dataclass(frozen=True, eq=False)
class Comparison:
    """Both models' results on one sample, as they would be served."""

    sample: Sample
    source: Result
    bundle: Result
    difference: float
    description: str | None = None  # The difference in words, if it has a unit.


def gate_limits(
    task: str | None, overrides: Iterable[str] = (), min_sqnr_db: float | None = None
) -> dict[str, float]:
    """Return the task's thresholds, overridden by `--threshold NAME=VALUE` and `--min-sqnr`."""
    limits = dict(DEFAULT_LIMITS.get(task or "", {}))
    for text in overrides:
        name, _, value = (part.strip() for part in text.partition("="))
        if name not in limits:
            known = f"This task has: {', '.join(limits)}." if limits else "For raw tensors, use --min-sqnr."
            raise InputError(f"--threshold '{text}' is not a known measure. {known}")
        try:
            limits[name] = float(value)
        except ValueError:
            limits[name] = math.nan
        if not 0 <= limits[name] <= 1:
            raise InputError(f"--threshold '{text}' needs a number from 0 to 1, as in {name}=0.9.")
    if min_sqnr_db is not None:
        if not math.isfinite(min_sqnr_db):
            raise InputError("--min-sqnr needs a number of decibels, such as 30.")
        limits[SQNR] = min_sqnr_db
    return limits


class Gate:
    """Accumulates the agreement of two models, sample by sample. `worst` keeps the largest differences."""

    def __init__(self, pipeline: Pipeline | None, limits: Mapping[str, float]) -> None:
        self._pipeline, self._limits = pipeline if pipeline and pipeline.spec.decoder else None, limits
        self._samples, self._sqnr = 0, Sqnr()
        decoder = pipeline.spec.decoder if pipeline else None
        self._task = task_of(decoder)
        self._agreement = self._task.agreement(decoder) if decoder else None
        self.worst: list[Comparison] = []

    def compare(
        self,
        samples: Iterable[Sample],
        source: Callable[[Tensors], Tensors],
        bundle: Callable[[Tensors], Tensors],
    ) -> Accuracy:
        """Run both models on every sample and return the verdict."""
        for sample in samples:
            self.add(sample, source(sample.feeds), bundle(sample.feeds))
        return self.verdict()

    def add(self, sample: Sample, source_outputs: Tensors, bundle_outputs: Tensors) -> None:
        self._samples += 1
        self._sqnr.add(source_outputs, bundle_outputs)
        pipeline, task = self._pipeline, self._task
        if pipeline is None or self._agreement is None:
            return
        decoder, preprocess = pipeline.decoder(), pipeline.spec.preprocess
        framing = sample.framing or frame(preprocess.size_hw, preprocess)
        decoded = [
            task.decode_for_gate(decoder, pipeline.real_outputs(outputs), framing)
            for outputs in (source_outputs, bundle_outputs)
        ]
        difference = self._agreement.add(*decoded)
        if difference is None:
            return
        source, bundle = (task.as_served(decoder, each) for each in decoded)
        comparison = Comparison(sample, source, bundle, difference, task.describe_difference(difference))
        self.worst = sorted([*self.worst, comparison], key=lambda each: -each.difference)[:_WORST_KEPT]

    def verdict(self) -> Accuracy:
        """Apply the thresholds to the samples added so far: pass, fail or unverified."""
        doubt = self._agreement.too_little() if self._agreement else None
        decibels = self._sqnr.decibels()
        values = self._agreement.measures() if self._agreement and not doubt else {}
        measures = [self._measure(name, value) for name, value in values.items()]
        if self._samples and (decibels is not None or SQNR in self._limits):
            measures.append(self._measure(SQNR, -IDENTICAL_DB if decibels is None else decibels))
        samples, failed = count(self._samples, "sample"), [m for m in measures if not m.passed]
        accuracy = Accuracy(samples=self._samples, measures=measures, class_agreement=self._by_label(doubt))
        # A few samples can show that a model is broken, but not that it is accurate.
        if failed:
            accuracy.verdict, accuracy.reason = (
                "fail",
                f"On {samples}, {'; '.join(map(describe_failure, failed))}.",
            )
        elif not self._limits:
            accuracy.reason = NO_THRESHOLDS
        elif self._samples < MIN_SAMPLES:
            accuracy.reason = f"The gate needs {MIN_SAMPLES} held-out samples, and had {self._samples}."
        elif doubt:
            accuracy.reason = f"{samples} prove nothing: {doubt}."
            accuracy.advice = [
                "Check that the preset matches the model, then the pre-processing (channel order, mean, std, "
                "resize) and the images."
            ]
        else:
            accuracy.verdict, accuracy.reason = "pass", f"It agrees with the source on {samples}."
        return accuracy

    def _measure(self, name: str, value: float) -> Measure:
        limit, value = self._limits.get(name), round(value, 4)
        if name in self._task.upper_limits:
            return Measure(name=name, value=value, maximum=limit, passed=limit is None or value <= limit)
        return Measure(name=name, value=value, minimum=limit, passed=limit is None or value >= limit)

    def _by_label(self, doubt: str | None) -> dict[str, float]:
        if doubt or self._pipeline is None or self._agreement is None:
            return {}
        labels = self._pipeline.spec.labels
        return {
            label_of(class_id, labels): round(iou, 4) for class_id, iou in self._agreement.by_class().items()
        }


def describe_failure(measure: Measure) -> str:
    """Format a failed measure with its threshold."""
    limit = f"under {measure.minimum:g}" if measure.minimum is not None else f"over {measure.maximum:g}"
    return f"{measure.name} is {measure.value:.3g}, {limit}"
