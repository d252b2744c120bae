"""Calibration methods: choose a tensor's INT8 range from its statistics."""

import numpy as np

from engine_builder.quantize.calibration.statistics import BINS, Histogram, TensorStatistics
from quantrt.options import Method
from quantrt.tensors import Array

_PERCENTILE = 99.99
_LEVELS = 128


def choose_range(statistics: TensorStatistics, method: Method) -> float:
    """Return the largest magnitude to represent. All methods but min-max ignore outlier samples."""
    histogram = statistics.histogram()
    if method is Method.MINMAX or not histogram.peak:
        return statistics.peak
    choose = {Method.PERCENTILE: _percentile, Method.ENTROPY: _entropy}.get(method, _least_squares)
    return min(choose(histogram), histogram.peak)


def squared_error(histogram: Histogram, ranges: Array) -> Array:
    """Estimate the total squared rounding and clipping error for each of `ranges`."""
    used = np.flatnonzero(histogram.counts)
    values, ranges = histogram.centres[used], ranges[:, None]
    steps = ranges / 127
    errors = np.where(values < steps / 2, values**2, steps**2 / 12) + np.maximum(values - ranges, 0) ** 2
    return np.asarray(errors @ histogram.counts[used])


def _least_squares(histogram: Histogram) -> float:
    ranges = histogram.peak * 2 ** -np.linspace(0, 5, 81)
    return float(ranges[squared_error(histogram, ranges).argmin()])


def _percentile(histogram: Histogram) -> float:
    cumulative = histogram.counts.cumsum()
    return float((np.searchsorted(cumulative, cumulative[-1] * _PERCENTILE / 100) + 1) * histogram.top / BINS)


def _entropy(histogram: Histogram) -> float:
    """Find the range whose 128 levels have the least KL divergence from the clipped distribution."""
    counts = histogram.counts.copy()
    counts[0] = counts[1]  # The zeros behind a ReLU would outweigh all else.
    best = (np.inf, BINS)
    for bins in range(_LEVELS, BINS + 1, 16):
        clipped = counts[:bins].copy()
        clipped[-1] += counts[bins:].sum()
        level, present = np.arange(bins) * _LEVELS // bins, clipped > 0
        spread = (np.bincount(level, counts[:bins]) / np.maximum(np.bincount(level, present), 1))[level][
            present
        ]
        if spread.size and spread.all():
            # Against the whole count, so that clipping away most of a sparse tensor is not free.
            divergence = float(clipped[present] @ np.log(clipped[present] / spread))
            best = min(best, (divergence, bins))
    return best[1] * histogram.top / BINS
