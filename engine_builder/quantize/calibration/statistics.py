"""Collect activation statistics in one streaming pass, with memory independent of the data size."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np
import onnx_graphsurgeon as gs

from engine_builder.ir.run import Runner
from quantrt.errors import InputError
from quantrt.tensors import Array, Tensors

BINS = 2048
_PEAK_BUCKETS_PER_OCTAVE = 8
# A sample is an outlier if its peak is over this many times the 90th percentile of the peaks.
_OUTLIER_FACTOR, _USUAL_SHARE = 2.0, 0.9


@dataclass(frozen=True)
class Histogram:
    """Counts of magnitudes in BINS equal bins from 0 to `top`. The largest magnitude is `peak`."""

    counts: Array
    top: float
    peak: float

    @property
    def centres(self) -> Array:
        return (np.arange(BINS) + 0.5) * self.top / BINS


@dataclass(frozen=True, eq=False)
class TensorStatistics:
    """Statistics of one tensor. Add two to combine their samples; the default is all zeros."""

    samples: int = 0
    channel_peaks: Array = field(default_factory=lambda: np.zeros(1))
    # Two rows, summed over the samples: each channel's peak, and its mean square.
    channel_sums: Array = field(default_factory=lambda: np.zeros((2, 1)))
    # One histogram per power of two of the samples' peaks, so that outliers can be excluded later.
    counts_by_exponent: dict[int, Array] = field(default_factory=dict)
    # Bucket of a sample's peak -> (number of samples, largest peak).
    peaks: dict[int, tuple[int, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Array) -> "TensorStatistics":
        """Compute the statistics of one sample, given as one row per channel."""
        magnitudes = np.abs(rows)
        peaks = magnitudes.max(axis=1).astype(np.float64)
        sums, peak = np.array([peaks, np.einsum("ij,ij->i", rows, rows) / rows.shape[1]]), float(peaks.max())
        if not 1e-30 < peak < math.inf:
            return cls(1, peaks, sums)
        bucket, exponent = math.floor(_PEAK_BUCKETS_PER_OCTAVE * math.log2(peak)), math.frexp(peak)[1]
        counts = cv2.calcHist([magnitudes.reshape(1, -1)], [0], None, [BINS], [0, 2.0**exponent])
        return cls(1, peaks, sums, {exponent: counts.ravel().astype(np.float64)}, {bucket: (1, peak)})

    def __add__(self, other: "TensorStatistics") -> "TensorStatistics":
        if not self.samples or not other.samples:
            return self if self.samples else other
        tops, sums = [self.channel_peaks, other.channel_peaks], [self.channel_sums, other.channel_sums]
        if tops[0].shape != tops[1].shape:  # The channels follow the input's size.
            tops, sums = [t.max(keepdims=True) for t in tops], [s.mean(axis=1, keepdims=True) for s in sums]
        counts, peaks = dict(self.counts_by_exponent), dict(self.peaks)
        for exponent, own in other.counts_by_exponent.items():
            counts[exponent] = counts.get(exponent, 0) + own
        for bucket, (samples, peak) in other.peaks.items():
            before = peaks.get(bucket, (0, 0.0))
            peaks[bucket] = (before[0] + samples, max(before[1], peak))
        return TensorStatistics(
            self.samples + other.samples, np.maximum(*tops), sums[0] + sums[1], counts, peaks
        )

    @property
    def channel_power(self) -> Array:
        """Each channel's mean square."""
        return np.asarray(self.channel_sums[1] / max(self.samples, 1))

    @property
    def channel_steadiness(self) -> Array:
        """Per channel, from 0 if only one sample reached the peak to 1 if all did."""
        others = (self.channel_sums[0] - self.channel_peaks) / max(self.samples, 1)
        return np.asarray(others / np.maximum(self.channel_peaks, 1e-30))

    @property
    def peak(self) -> float:
        return float(self.channel_peaks.max())

    def histogram(self) -> Histogram:
        """Return the histogram of magnitudes, excluding outlier samples."""
        if not self.peaks:
            return Histogram(np.zeros(BINS), 0.0, 0.0)
        samples, peaks = np.array([self.peaks[bucket] for bucket in sorted(self.peaks)]).T
        usual = peaks[np.searchsorted(samples.cumsum(), math.floor(_USUAL_SHARE * samples.sum()))]
        peak = float(peaks[peaks <= _OUTLIER_FACTOR * usual].max())
        top, counts = math.frexp(peak)[1], np.zeros(BINS)
        for exponent, own in sorted(self.counts_by_exponent.items()):
            if exponent <= top:
                counts += np.bincount(np.arange(BINS) >> min(top - exponent, 31), own, BINS)
        return Histogram(counts, 2.0**top, peak)


Statistics = dict[str, TensorStatistics]


def collect_statistics(
    graph: gs.Graph, channel_axes: Mapping[str, int], samples: Iterable[Tensors]
) -> Statistics:
    """Run the samples and collect statistics of the tensors named in `channel_axes`."""
    run = Runner(graph, list(channel_axes), fast=True)
    statistics = {name: TensorStatistics() for name in channel_axes}
    for feeds in samples:
        for name, values in run(feeds).items():
            if values.size:
                statistics[name] += TensorStatistics.of(by_channel(values, channel_axes[name]))
            if not math.isfinite(statistics[name].peak):
                raise InputError(
                    f"The tensor '{name}' becomes NaN or infinite on the data, so it has no range. "
                    "Check the pre-processing (mean, std) and the model's weights."
                )
    return statistics


def by_channel(values: Array, axis: int) -> Array:
    """Reshape to one row per channel."""
    return (
        values.reshape(1, -1)
        if values.ndim < 2
        else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    )
