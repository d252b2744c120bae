"""Image classification."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, cast

import numpy as np
from pydantic import BaseModel, Field

from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.decoders.classify import Classify
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Classification
from quantrt.vision.tasks.base import BLIND_MARGIN, WORST_CLASS, Agreement, Metric, Task
from quantrt.vision.tasks.findings import ClassFindings, Findings

# A label of a multi-label classifier is on above this score.
_ON = 0.5


class ClassifyOptions(BaseModel):
    top_k: int | None = Field(None, ge=1, description="Number of classes to return.")


class ScoredClass(BaseModel):
    score: float
    class_id: int
    label: str


class ClassifyFields(BaseModel):
    classes: list[ScoredClass] = Field(description="Sorted by score, highest first.")


class ClassificationTask(Task):
    name = "classification"
    result_type = Classification
    decoders = (Classify,)

    verb = "classify"
    summary = "Classify an image"
    options = ClassifyOptions
    reply = ClassifyFields
    outputs_class_scores = True

    # Set between what correct and broken conversions measure: see docs/accuracy.md.
    limits = MappingProxyType(
        {"top1_agreement": 0.9, "top_score_error": 0.2, "label_score_error": 0.15, WORST_CLASS: 0.6}
    )
    upper_limits = ("top_score_error", "label_score_error")

    annotations = "classes"
    score_name = "top1"

    def list_reply(self, reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
        return "the best classes", [(each["label"], f"{each['score']:.2f}") for each in reply["classes"]]

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        return ClassFindings(decoder, outputs, self.decode_for_gate(decoder, outputs, framing))

    def agreement(self, decoder: Decoder) -> Agreement:
        return ClassAgreement()

    def decode_for_gate(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Array:
        """Return the score of every class. Another package's decoder shows only its top classes."""
        if isinstance(decoder, Classify):
            return decoder.scores(outputs)
        top = cast(Classification, decoder.decode(outputs, framing))
        classes = decoder.count_classes(outputs, framing.input_hw) or sum(output.size for output in outputs)
        return np.bincount(top.class_ids, top.scores, classes)

    def as_served(self, decoder: Decoder, decoded: Array) -> Classification:
        best = np.argsort(-decoded, kind="stable")[: decoder.top_k if isinstance(decoder, Classify) else 5]
        return Classification(decoded[best], best)

    def class_evidence(self, decoder: Decoder, source: Array) -> dict[int, float]:
        """Weigh each decision by its margin: a near tie flips with any noise, in the source too."""
        if not _is_multi_label(decoder, source):
            return {int(source.argmax()): min(_lead(source), 1.0)}
        margins = (2 * (source - _ON)).clip(-1, 1).tolist()
        return {each if margin > 0 else ~each: abs(margin) for each, margin in enumerate(margins) if margin}

    def class_recall(self, decoder: Decoder, source: Array, bundle: Array) -> dict[int, float]:
        if not _is_multi_label(decoder, source):
            return {int(source.argmax()): float(source.argmax() == bundle.argmax())}
        on = (bundle > _ON).tolist()
        return {each: float(on[each]) for each in range(len(on))} | {
            ~each: float(not on[each]) for each in range(len(on))
        }

    def score_image(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing, truth: int) -> Any:
        """Return the true class, and how many classes score at least as much as it does."""
        scores = self.decode_for_gate(decoder, outputs, framing)
        if len(scores) == 1:
            return truth, 1 if scores[0] > _ON else np.inf
        return truth, np.sum(scores >= scores[truth]) if truth < len(scores) else np.inf

    def metric(self, images: Sequence[tuple[int, float]]) -> Metric | None:
        return TopK(images) if images else None

    def class_scores(self, metric: Metric) -> dict[int, float]:
        return metric.by_class() if isinstance(metric, TopK) else {}

    def is_blind(self, score: float, class_scores: Mapping[int, float]) -> bool:
        """Answering with one class always can score well, but not on the average over classes."""
        chance = 1 / len(class_scores) if len(class_scores) > 1 else 0
        return bool(np.mean([*class_scores.values()] or [score]) < chance + BLIND_MARGIN)


class TopK:
    """Top-1 accuracy, and top-5 where the labels hold more than five classes."""

    def __init__(self, images: Sequence[tuple[int, float]]) -> None:
        self._classes, self._ranks = (np.array(column) for column in zip(*images, strict=True))

    def __call__(self, weights: Array) -> dict[str, Array]:
        places = (1, 5) if len(set(self._classes.tolist())) > 5 else (1,)
        return {f"top{k}": weights @ (self._ranks <= k) / weights.sum(axis=1) for k in places}

    def by_class(self) -> dict[int, float]:
        return {
            each: float(np.mean(self._ranks[self._classes == each] == 1))
            for each in set(self._classes.tolist())
        }


def _is_multi_label(decoder: Decoder, scores: Array) -> bool:
    """Where the model applies its own activation, only the sum of the scores shows which it is."""
    if not isinstance(decoder, Classify) or decoder.activation == "softmax":
        return False
    in_range = scores.min() >= 0 and scores.max() <= 1
    return decoder.activation == "sigmoid" or bool(
        in_range and (len(scores) == 1 or abs(scores.sum() - 1) > 0.1)
    )


def _lead(scores: Array) -> float:
    ranked = np.sort(scores)
    return float(ranked[-1] - (ranked[-2] if len(ranked) > 1 else 0))


@dataclass
class ClassAgreement(Agreement):
    _best: set[int] = field(default_factory=set)
    # Columns: the source's best score, its lead over the second, the bundle's score there, and agreement.
    _rows: list[tuple[float, float, float, float]] = field(default_factory=list)
    _decisions: set[frozenset[int]] = field(default_factory=set)
    _score_errors: Array | float = 0.0  # Summed for each class.

    def add(self, source_scores: Array, bundle_scores: Array) -> float:
        """Count one image, and return the largest change of a score."""
        best, errors = int(source_scores.argmax()), np.abs(source_scores - bundle_scores)
        # The labels that are on beside the best one, or whether a lone label is on.
        on = np.flatnonzero(source_scores > _ON).tolist()
        self._decisions.add(frozenset(on if len(source_scores) == 1 else [best, *on]))
        self._rows.append(
            (source_scores[best], _lead(source_scores), bundle_scores[best], bundle_scores.argmax() == best)
        )
        self._best.add(best)
        self._score_errors += errors
        return float(errors.max())

    def too_little(self) -> str | None:
        varies = len(self._decisions) > 1 or len(self._best) > 1
        return None if varies else "the source model gives them all one class"

    def measures(self) -> dict[str, float]:
        own, lead, partner, agreed = np.array(self._rows, np.float64).T
        return {
            # Weighted by the lead: a near tie flips with any noise, in the source too.
            "top1_agreement": float(np.average(agreed, weights=lead + 1e-12)),
            "top1_unweighted": float(agreed.mean()),
            "top_score_error": float(np.abs(partner - own).sum() / (np.abs(own).sum() or 1)),
            "label_score_error": float(np.max(self._score_errors) / np.maximum(np.abs(own), 1).sum()),
        }
