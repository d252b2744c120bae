"""Compare two models' outputs: by signal-to-quantization-noise ratio (SQNR) and by share of equal values."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from engine_builder.ir.rows import align_rows
from quantrt.tensors import Array

# The SQNR of identical outputs, since JSON has no infinity.
IDENTICAL_DB = 150.0


class Sqnr:
    """Accumulates SQNR, the variance over the mean squared error, one sample at a time.

    The `ranked` outputs are compared without regard to the order of their rows.
    """

    def __init__(self, ranked: Collection[str] = ()) -> None:
        self._ranked = ranked
        self._sums: dict[str, Array] = {}  # count, sum, sum of squares, squared error

    def add(self, reference: Mapping[str, Array], candidate: Mapping[str, Array]) -> None:
        reference, candidate = align_rows(reference, candidate, self._ranked)
        for name, values in reference.items():
            wanted, found = np.asarray(values), np.asarray(candidate[name])
            sums = np.full(4, np.nan)
            if wanted.shape == found.shape and wanted.dtype.kind in "fiub":
                wanted = wanted.astype(np.float64).ravel()
                with np.errstate(invalid="ignore", over="ignore"):
                    error = wanted - found.ravel()
                    sums = np.array([wanted.size, wanted.sum(), wanted @ wanted, error @ error])
            self._sums[name] = self._sums.get(name, 0) + sums

    def decibels(self) -> float | None:
        """Return the worst output's SQNR, or None if outputs differ in shape or are not finite."""
        if not self._sums or not np.isfinite(list(self._sums.values())).all():
            return None
        worst = IDENTICAL_DB
        for count, total, squares, noise in self._sums.values():
            if noise:
                signal = squares - total**2 / count
                worst = min(worst, 10 * np.log10(max(signal if signal > 0 else squares, 1e-300) / noise))
        return round(float(max(worst, -IDENTICAL_DB)), 1)


def sqnr_db(
    reference: Iterable[Mapping[str, Array]],
    candidate: Iterable[Mapping[str, Array]],
    ranked: Collection[str] = (),
) -> float | None:
    """Compute the worst output's SQNR over paired samples, or None if they cannot be compared."""
    ratio = Sqnr(ranked)
    for pair in zip(reference, candidate, strict=True):
        ratio.add(*pair)
    return ratio.decibels()


class Agreement(NamedTuple):
    """How closely one tensor matches its reference."""

    sqnr_db: float
    equal_share: float
    is_integer: bool

    @classmethod
    def of(cls, wanted: Array, found: Array) -> "Agreement":
        is_integer = wanted.dtype.kind != "f"
        if wanted.shape != found.shape:
            return cls(-IDENTICAL_DB, 0.0, is_integer)
        share = float(np.mean(wanted == found)) if wanted.size else 1.0
        finite = np.isfinite(wanted)  # Allow -inf masks in the reference, but not a new NaN.
        ratio = sqnr_db([{"": wanted[finite]}], [{"": found[finite]}])
        return cls(-IDENTICAL_DB if ratio is None else ratio, round(share, 4), is_integer)

    def reaches(self, sqnr_db: float, equal_share: float) -> bool:
        """Check the thresholds. Integers may be class ids, so they also pass if mostly equal."""
        return self.sqnr_db >= sqnr_db or (self.is_integer and self.equal_share >= equal_share)
