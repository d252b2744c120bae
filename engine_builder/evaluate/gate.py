"""The accuracy gate: check that a bundle's results agree with its source model's."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from engine_builder.data.samples import Sample
from engine_builder.evaluate.classes import (
    CLEAR_EVIDENCE,
    ClassTally,
    class_name,
    decode_for_gate,
)
from engine_builder.evaluate.labels.classes import used_classes
from engine_builder.ir.changes import outputs_with_ranked_rows
from engine_builder.ir.load import load_graph
from engine_builder.ir.sqnr import IDENTICAL_DB, Sqnr
from quantrt.bundle import Bundle
from quantrt.bundle.manifest import Accuracy, ClassRecall, Measure
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.results import Result, label_of
from quantrt.vision.tasks import TASKS, task_of
from quantrt.vision.tasks.base import WORST_CLASS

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
    """Accumulates the agreement of two models, sample by sample.

    Args:
        pipeline: Decodes the outputs. Without it, only their SQNR is measured.
        limits: The thresholds, from `gate_limits`.
        ranked: The outputs to compare without regard to row order. By default the decoder decides.
        seen: Classes that the source found in other samples of the same data.

    Attributes:
        worst: The samples with the largest differences.
    """

    def __init__(
        self,
        pipeline: Pipeline | None,
        limits: Mapping[str, float],
        ranked: Collection[str] = (),
        seen: Collection[int] = (),
    ) -> None:
        self._pipeline, self._limits = pipeline if pipeline and pipeline.spec.decoder else None, limits
        decoder = pipeline.spec.decoder if pipeline else None
        if pipeline and decoder and not decoder.rows_line_up:
            ranked = ranked or [output.name for output in pipeline.outputs]
        self._samples, self._sqnr, self._seen = 0, Sqnr(ranked), seen
        self._classes = defaultdict[int, ClassTally](ClassTally)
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
        self._sqnr.add(source_outputs, bundle_outputs)
        pipeline, task = self._pipeline, self._task
        if pipeline is None or self._agreement is None:
            self._samples += 1
            return
        decoded = [decode_for_gate(pipeline, sample, each) for each in (source_outputs, bundle_outputs)]
        difference = self.add_decoded(*decoded)
        if difference is None:
            return
        source, bundle = (task.as_served(pipeline.decoder(), each) for each in decoded)
        comparison = Comparison(sample, source, bundle, difference, task.describe_difference(difference))
        self.worst = sorted([*self.worst, comparison], key=lambda each: -each.difference)[:_WORST_KEPT]

    def add_decoded(self, source: Any, bundle: Any) -> float | None:
        """Add one sample's `decode_for_gate` values, and return how much they differ."""
        assert self._agreement is not None
        self._samples += 1
        self.add_classes(source, bundle)
        return self._agreement.add(source, bundle)

    def add_classes(self, source: Any, bundle: Any) -> None:
        """Count `decode_for_gate` values only towards the recall of their classes."""
        assert self._pipeline is not None
        decoder = self._pipeline.decoder()
        recalls = self._task.class_recall(decoder, source, bundle)
        for class_id, evidence in self._task.class_evidence(decoder, source).items():
            self._classes[class_id].add(evidence, recalls[class_id])

    def lost_classes(self) -> list[int]:
        """Return the clearly shown classes that miss the threshold, unless most do: then all is broken."""
        clear = {each: own for each, own in self._classes.items() if own.evidence >= CLEAR_EVIDENCE}
        lost = [each for each, own in clear.items() if own.recall < self._limits.get(WORST_CLASS, 0)]
        return lost if 2 * len(lost) <= len(clear) else []

    def verdict(self) -> Accuracy:
        """Apply the thresholds to the samples added so far: pass, fail or unverified."""
        doubt = self._agreement.too_little() if self._agreement else None
        decibels = self._sqnr.decibels()
        values = self._agreement.measures() if self._agreement and not doubt else {}
        behind = self._agreement.images_behind() if self._agreement else {}
        measures = [self._measure(name, value, behind.get(name)) for name, value in values.items()]
        recalls = self._class_recalls()
        if recalls and (not doubt or recalls[0].recall < self._limits.get(WORST_CLASS, 0)):
            measures.append(self._measure(WORST_CLASS, recalls[0].recall, recalls[0].images))
            measures[-1].label = recalls[0].label
        if self._samples and (decibels is not None or SQNR in self._limits):
            measures.append(self._measure(SQNR, -IDENTICAL_DB if decibels is None else decibels))
        samples, failed = count(self._samples, "sample"), [m for m in measures if not m.passed]
        accuracy = Accuracy(samples=self._samples, measures=measures, class_agreement=self._by_label(doubt))
        accuracy.class_recalls = recalls
        accuracy.unchecked_classes, accuracy.unseen_classes = self._classes_not_judged()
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

    def _judged_classes(self) -> dict[int, ClassTally]:
        min_recall = self._limits.get(WORST_CLASS, 0)
        return {each: own for each, own in self._classes.items() if own.can_be_judged(min_recall)}

    def _class_recalls(self) -> list[ClassRecall]:
        """List the classes with enough evidence, from the worst."""
        labels = self._pipeline.spec.labels if self._pipeline else ()
        return [
            ClassRecall(label=class_name(class_id, labels), recall=round(own.recall, 4), images=own.images)
            for class_id, own in sorted(self._judged_classes().items(), key=lambda entry: entry[1].recall)
        ]

    def _classes_not_judged(self) -> tuple[list[str], list[str]]:
        """Name the classes that the source found too seldom, and those that it never found."""
        if self._pipeline is None or WORST_CLASS not in self._limits:
            return [], []
        labels, seen = self._pipeline.spec.labels, {*self._seen, *self._classes}
        judged = self._judged_classes().keys()
        background = getattr(self._pipeline.spec.decoder, "background_class", None)  # Never served.
        return (
            [class_name(each, labels) for each in sorted(seen - judged) if each >= 0],
            [labels[each] for each in used_classes(labels) if each not in seen and each != background],
        )

    def _measure(self, name: str, value: float, samples: int | None = None) -> Measure:
        limit, value = self._limits.get(name), round(value, 4)
        measure = Measure(name=name, value=value, samples=self._samples if samples is None else samples)
        if name in self._task.upper_limits:
            measure.maximum, measure.passed = limit, limit is None or value <= limit
        else:
            measure.minimum, measure.passed = limit, limit is None or value >= limit
        return measure

    def _by_label(self, doubt: str | None) -> dict[str, float]:
        if doubt or self._pipeline is None or self._agreement is None:
            return {}
        labels = self._pipeline.spec.labels
        return {
            label_of(class_id, labels): round(iou, 4) for class_id, iou in self._agreement.by_class().items()
        }


def ranked_raw_outputs(bundle: Bundle) -> Collection[str]:
    """Return `Gate`'s `ranked` for a stored bundle. With a decoder, that decides, so no graph is read."""
    spec = bundle.manifest.spec
    return () if spec and spec.decoder else outputs_with_ranked_rows(load_graph(bundle.model_path))


def describe_failure(measure: Measure) -> str:
    """Format a failed measure with its threshold."""
    limit = f"under {measure.minimum:g}" if measure.minimum is not None else f"over {measure.maximum:g}"
    which = f" for '{measure.label}'" if measure.label else ""
    return f"{measure.name} is {measure.value:.3g}{which}, {limit}"
