"""Classification decoder: the top-k classes of an image."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from quantrt.tensors import Array
from quantrt.vision.decoders.base import Activation, Decoder, activate
from quantrt.vision.preprocess import Framing
from quantrt.vision.results import Classification


class Classify(Decoder):
    """The first output is [batch, classes], or [batch, classes, 1, 1] as SqueezeNet gives it."""

    task = "classification"

    type: str = "classify"
    activation: Activation = "softmax"
    top_k: PositiveInt = 5

    def count_classes(self, outputs: Sequence[Array], input_hw: tuple[int, int]) -> int:
        return len(self.scores(outputs))

    def decode(self, outputs: Sequence[Array], framing: Framing) -> Classification:
        scores = self.scores(outputs)
        best = np.argsort(-scores, kind="stable")[: self.top_k]
        return Classification(scores[best], best)

    def scores(self, outputs: Sequence[Array]) -> Array:
        """Return the score of every class."""
        first = outputs[0]
        if first.dtype.kind != "f" or first.ndim < 2 or not first.size or first[0].squeeze().ndim > 1:
            raise self.misfit(outputs, "scores [batch, classes]")
        return np.nan_to_num(activate(first[0].ravel(), self.activation))
