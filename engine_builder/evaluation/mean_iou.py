"""mIoU under any weighting of the pictures."""

from collections.abc import Sequence

import numpy as np

from engine_builder.evaluate.labels.masks import IGNORED
from quantrt.tensors import Array


def count_pixels(truth: Array, found: Array) -> Array:
    """Three rows with a column for each class: its pixels in the truth, in the result, and in both."""
    valid = truth != IGNORED
    truth, found = truth[valid], found[valid]
    classes = int(max(truth.max(initial=0), found.max(initial=0))) + 1
    return np.array([np.bincount(part, minlength=classes) for part in (truth, found, truth[truth == found])])


class MeanIou:
    """Over the classes that occur in the labels, the background among them."""

    def __init__(self, counts: Sequence[Array]) -> None:
        classes = max(each.shape[1] for each in counts)
        padded = [np.pad(each, ((0, 0), (0, classes - each.shape[1]))) for each in counts]
        self._counts = np.stack(padded, axis=1).astype(np.float64)

    def __call__(self, weights: Array) -> dict[str, Array]:
        """One value for each row of `weights`, which says how often each picture counts."""
        truth, found, both = weights @ self._counts
        ious = both / np.maximum(truth + found - both, 1)
        with np.errstate(invalid="ignore"):
            return {
                "mIoU": ious.sum(axis=1) / (truth > 0).sum(axis=1),
                "pixel_accuracy": both.sum(axis=1) / truth.sum(axis=1),
            }
