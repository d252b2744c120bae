"""The accuracy gate: does a bundle do its task as the source model does?"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from engine_builder.accuracy.boxes import BoxAgreement
from engine_builder.accuracy.classes import ClassAgreement
from engine_builder.accuracy.instances import InstanceAgreement
from engine_builder.accuracy.masks import MaskAgreement
from engine_builder.data.samples import Sample
from engine_builder.ir.sqnr import IDENTICAL_DB, Sqnr
from quantrt.bundle.manifest import Accuracy, Measure
from quantrt.console import count
from quantrt.errors import InputError
from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Tensors
from quantrt.vision.decoders import BoxDecoder
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.decoders.prototypes import WithMasks
from quantrt.vision.preprocess import frame
from quantrt.vision.results import Detections, Segmentation, label_of

MIN_SAMPLES = 8
SQNR = "sqnr_db"
# Set between what sound and broken conversions measure: see docs/accuracy.md.
DEFAULT_LIMITS = {
    "detection": {
        "matched_boxes": 0.9,
        "confirmed_boxes": 0.85,
        "recall": 0.8,
        "box_iou": 0.88,
        "score_drift": 0.08,
        "mask_iou": 0.8,  # Only where boxes have masks.
    },
    "segmentation": {"pixel_agreement": 0.9, "class_iou": 0.75, "foreground_iou": 0.72},
    "classification": {"top1_agreement": 0.9, "top_score_error": 0.2},
}
_UPPER_LIMITS = ("score_drift", "top_score_error")
_WORST_KEPT = 4

Result = Detections | Segmentation


@dataclass(frozen=True, eq=False)
class Comparison:
    """Both models' results on one sample, as they would be served."""

    sample: Sample
    source: Result
    bundle: Result
    difference: float


def gate_limits(
    task: str | None, overrides: Iterable[str] = (), min_sqnr_db: float | None = None
) -> dict[str, float]:
    """The task's limits, changed by `--threshold NAME=VALUE` and `--min-sqnr`."""
    limits = dict(DEFAULT_LIMITS.get(task or "", {}))
    for text in overrides:
        name, _, value = (part.strip() for part in text.partition("="))
        if name not in limits:
            known = (
                f"This task has: {', '.join(limits)}." if limits else "Plain tensors have only --min-sqnr."
            )
            raise InputError(f"--threshold '{text}' names no measure. {known}")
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
    def __init__(self, pipeline: Pipeline | None, limits: Mapping[str, float]) -> None:
        self._pipeline, self._limits = pipeline if pipeline and pipeline.spec.decoder else None, limits
        self._samples, self._sqnr = 0, Sqnr()
        self._decoder = decoder = self._pipeline.decoder() if self._pipeline else None
        self._agreement: BoxAgreement | MaskAgreement | ClassAgreement | None = None
        if isinstance(decoder, BoxDecoder):
            kind = InstanceAgreement if isinstance(decoder, WithMasks) else BoxAgreement
            self._agreement = kind(decoder.score_threshold)
            self._decoder = decoder.model_copy(
                update={
                    "score_threshold": self._agreement.floor,
                    "max_detections": 3 * decoder.max_detections,
                }
            )
        elif decoder is not None:
            self._agreement = ClassAgreement() if isinstance(decoder, Classify) else MaskAgreement()
        self.worst: list[Comparison] = []

    def compare(
        self,
        samples: Iterable[Sample],
        source: Callable[[Tensors], Tensors],
        bundle: Callable[[Tensors], Tensors],
    ) -> Accuracy:
        for sample in samples:
            self.add(sample, source(sample.feeds), bundle(sample.feeds))
        return self.verdict()

    def add(self, sample: Sample, source_outputs: Tensors, bundle_outputs: Tensors) -> None:
        self._samples += 1
        self._sqnr.add(source_outputs, bundle_outputs)
        pipeline, agreement = self._pipeline, self._agreement
        if pipeline is None:
            return
        if isinstance(agreement, ClassAgreement):
            assert isinstance(self._decoder, Classify)
            both = (pipeline.real_outputs(out) for out in (source_outputs, bundle_outputs))
            agreement.add(*map(self._decoder.scores, both))
            return
        framing = sample.framing or frame(pipeline.spec.preprocess.size_hw, pipeline.spec.preprocess)
        source, bundle = (
            pipeline.decode(out, framing, self._decoder) for out in (source_outputs, bundle_outputs)
        )
        if isinstance(agreement, BoxAgreement):
            assert isinstance(source, Detections) and isinstance(bundle, Detections)
            difference = agreement.add(source, bundle)
            source, bundle = (boxes[boxes.scores > agreement.threshold] for boxes in (source, bundle))
        else:
            assert agreement and isinstance(source, Segmentation) and isinstance(bundle, Segmentation)
            difference = agreement.add(source, bundle)
        ranked = sorted(
            [*self.worst, Comparison(sample, source, bundle, difference)], key=lambda c: -c.difference
        )
        self.worst = ranked[:_WORST_KEPT]

    def verdict(self) -> Accuracy:
        doubt = self._agreement.too_little() if self._agreement else None
        decibels = self._sqnr.decibels()
        values = self._agreement.measures() if self._agreement and not doubt else {}
        measures = [self._held_to_limit(name, value) for name, value in values.items()]
        if self._samples and (decibels is not None or SQNR in self._limits):
            measures.append(self._held_to_limit(SQNR, -IDENTICAL_DB if decibels is None else decibels))
        samples, failed = count(self._samples, "sample"), [m for m in measures if not m.passed]
        accuracy = Accuracy(samples=self._samples, measures=measures, class_agreement=self._by_label(doubt))
        # A few samples can show that a model is broken, but not that it is sound.
        if failed:
            accuracy.verdict, accuracy.reason = (
                "fail",
                f"On {samples}, {'; '.join(map(describe_miss, failed))}.",
            )
        elif not self._limits:
            accuracy.reason = "Plain tensors are held to no limit. Give --min-sqnr, or a spec with a decoder."
        elif self._samples < MIN_SAMPLES:
            accuracy.reason = f"The check needs {MIN_SAMPLES} samples of its own, and had {self._samples}."
        elif doubt:
            accuracy.reason = f"{samples} prove nothing: {doubt}."
            accuracy.advice = [
                "Check that the preset is this model's, then its pre-processing (channel order, mean, std, "
                "resize) and the pictures."
            ]
        else:
            accuracy.verdict, accuracy.reason = "pass", f"It agrees with the source on {samples}."
        return accuracy

    def _held_to_limit(self, name: str, value: float) -> Measure:
        limit, value = self._limits.get(name), round(value, 4)
        if name in _UPPER_LIMITS:
            return Measure(name=name, value=value, maximum=limit, passed=limit is None or value <= limit)
        return Measure(name=name, value=value, minimum=limit, passed=limit is None or value >= limit)

    def _by_label(self, doubt: str | None) -> dict[str, float]:
        if doubt or self._pipeline is None or not isinstance(self._agreement, MaskAgreement):
            return {}
        labels = self._pipeline.spec.labels
        return {
            label_of(class_id, labels): round(iou, 4) for class_id, iou in self._agreement.by_class().items()
        }


def describe_miss(measure: Measure) -> str:
    limit = f"under {measure.minimum:g}" if measure.minimum is not None else f"over {measure.maximum:g}"
    return f"{measure.name} is {measure.value:.3g}, {limit}"
