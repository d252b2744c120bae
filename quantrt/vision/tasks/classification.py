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
from quantrt.vision.tasks.base import Agreement, Task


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

    limits = MappingProxyType({"top1_agreement": 0.9, "top_score_error": 0.2})
    upper_limits = ("top_score_error",)

    def list_reply(self, reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
        return "the best classes", [(each["label"], f"{each['score']:.2f}") for each in reply["classes"]]

    def agreement(self, decoder: Decoder) -> Agreement:
        return ClassAgreement()

    def decode_for_gate(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Array:
        """Return the score of every class. Another package's decoder shows only its top classes."""
        if isinstance(decoder, Classify):
            return decoder.scores(outputs)
        top = cast(Classification, decoder.decode(outputs, framing))
        classes = decoder.count_classes(outputs, framing.input_hw) or sum(output.size for output in outputs)
        return np.bincount(top.class_ids, top.scores, classes)


@dataclass
class ClassAgreement(Agreement):
    _best: list[int] = field(default_factory=list)
    # Columns: the source's best score, its lead over the second, the bundle's score there, and agreement.
    _rows: list[tuple[float, float, float, float]] = field(default_factory=list)

    def add(self, source_scores: Array, bundle_scores: Array) -> None:
        best, ranked = int(source_scores.argmax()), np.sort(source_scores)
        lead = ranked[-1] - (ranked[-2] if len(ranked) > 1 else 0)
        self._best.append(best if len(ranked) > 1 else int(ranked[0] > 0.5))
        self._rows.append((ranked[-1], lead, bundle_scores[best], bundle_scores.argmax() == best))

    def too_little(self) -> str | None:
        return "the source model gives them all one class" if len(set(self._best)) < 2 else None

    def measures(self) -> dict[str, float]:
        own, lead, partner, agreed = np.array(self._rows, np.float64).T
        return {
            # Weighted by the lead: a near tie flips with any noise, in the source too.
            "top1_agreement": float(np.average(agreed, weights=lead + 1e-12)),
            "top_score_error": float(np.abs(partner - own).sum() / (np.abs(own).sum() or 1)),
        }
