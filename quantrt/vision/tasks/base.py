"""The `Task` interface: everything that depends on what kind of result a model gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel

from quantrt.tensors import Array
from quantrt.vision.decoders import Decoder
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Result
from quantrt.vision.tasks.findings import Findings

# Takes rows of image weights, and returns each score's value for each row. Weights allow bootstrapping.
Metric = Callable[[Array], dict[str, Array]]

# The gate's measure of the class that the bundle keeps least of.
WORST_CLASS = "worst_class_recall"
# A labelled score within this fraction of a blind guess shows a wrong spec or wrong labels.
BLIND_MARGIN = 0.02


# Quantized outputs can overshoot 0 and 1 by a step.
_SCORE_SLACK = 0.05


class Agreement(Protocol):
    """Accumulates the gate's measures of how well a bundle matches its source, without labels."""

    def add(self, source: Any, bundle: Any, /) -> float | None:
        """Add one image's `Task.decode_for_gate` values. Return their difference, to rank images by."""

    def too_little(self) -> str | None:
        """Return the reason why the images so far prove nothing, or None if they are enough."""

    def measures(self) -> dict[str, float]:
        """Return each measure by name."""

    def by_class(self) -> dict[int, float]:
        """Return the agreement of each class id, if the task measures it."""
        return {}

    def images_behind(self) -> dict[str, int]:
        """Return the number of images behind each measure that does not use them all."""
        return {}


@dataclass(frozen=True)
class ReplyFormat:
    """A value of the server's `format` parameter, besides `json` and `overlay`."""

    description: str
    media_type: str
    # Takes a result and the labels. Returns a file, or the fields of a JSON reply.
    encode: Callable[[Any, Sequence[str]], bytes | dict[str, Any]]


class NoFields(BaseModel):
    pass


class Task:
    """A kind of result, with its decoders, JSON, drawing, gate measures and labelled score.

    The defaults describe a task that quantrt does not know: it can predict, but is neither served nor gated.
    """

    # The decoders' `task` attribute.
    name = ""
    # Its `to_dict` gives the JSON, and its `draw` the drawing.
    result_type: type[Result] = Result
    # The built-in decoders, and the base class of any decoder that belongs to this task.
    decoders: Sequence[type[Decoder]] = ()
    decoder_base: type[Any] = Decoder

    # The last part of the route, as in /v1/models/NAME/detect, and the route's summary.
    verb: str | None = None
    summary = ""
    # The decoder settings that a request may override, and the fields that `to_dict` gives.
    options: type[BaseModel] = NoFields
    reply: type[BaseModel] = NoFields
    formats: Mapping[str, ReplyFormat] = MappingProxyType({})
    # Whether the first output has one score for each label, so that Triton can name the classes.
    outputs_class_scores = False

    # Whether results have a position, which moves with the image.
    follows_moves = False
    # Whether the outputs' shapes narrow a model down to a family, whose preset then settles close calls.
    outputs_show_family = False

    # The gate's default thresholds, which are minimums unless they are named in `upper_limits`.
    limits: Mapping[str, float] = MappingProxyType({})
    upper_limits: Sequence[str] = ()
    # Recovery returns layers to float until the outputs reach this signal-to-noise ratio.
    target_sqnr_db = 25.0

    # The kind of label file that `quantrt eval` reads, and the name of the main score.
    annotations: Literal["boxes", "masks", "classes"] | None = None
    score_name = ""

    def list_reply(self, reply: Mapping[str, Any]) -> tuple[str, list[tuple[str, str]]]:
        """Return a heading, and a (label, details) row for each item of a JSON reply."""
        return "a result", []

    def impossible_score(self, result: Result) -> float | None:
        """Return a score of `result` that lies outside 0 to 1, if it has one."""
        scores = getattr(result, "scores", None)
        if not isinstance(scores, np.ndarray) or not scores.size:
            return None
        worst = float(scores.flat[np.abs(scores - 0.5).argmax()])
        return None if -_SCORE_SLACK <= worst <= 1 + _SCORE_SLACK else worst

    def findings(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Findings:
        """Return what the check of a spec, and the search for one, need of an image's outputs."""
        return Findings(decoder.decode(outputs, framing))

    def agreement(self, decoder: Decoder) -> Agreement | None:
        """Return a new accumulator of the gate's measures."""
        return None

    def decode_for_gate(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing) -> Any:
        """Return what `Agreement.add` compares."""
        return decoder.decode(outputs, framing)

    def as_served(self, decoder: Decoder, decoded: Any) -> Result:
        """Convert a `decode_for_gate` value to the result that a client would get."""
        result: Result = decoded
        return result

    def class_evidence(self, decoder: Decoder, source: Any) -> dict[int, float]:
        """Return how clearly the source finds each class in one image, above 0 and up to 1.

        The key `~class_id` stands for a label that is off, where that is a decision of its own.
        """
        return {}

    def class_recall(self, decoder: Decoder, source: Any, bundle: Any) -> dict[int, float]:
        """For each key of `class_evidence`, return the share of the source's result that the bundle has."""
        return {}

    def describe_difference(self, difference: float) -> str | None:
        """Explain a value of `Agreement.add` in the report, if it has a unit."""
        return None

    def score_image(self, decoder: Decoder, outputs: Sequence[Array], framing: Framing, truth: Any) -> Any:
        """Return what `metric` needs of one image's outputs and labels."""
        return truth, decoder.decode(outputs, framing)

    def metric(self, images: Sequence[Any]) -> Metric | None:
        """Return the labelled score over `score_image` values, or None if the labels hold nothing."""
        return None

    def class_scores(self, metric: Metric) -> dict[int, float]:
        """Return the main score, from 0 to 1, of each class that occurs in the labels."""
        return {}

    def is_blind(self, score: float, class_scores: Mapping[int, float]) -> bool:
        """Return whether a model with these scores, from 0 to 1, does no better than a blind guess."""
        return score < BLIND_MARGIN
