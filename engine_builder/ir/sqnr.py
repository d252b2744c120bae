"""Signal-to-noise ratio between two models' outputs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from quantrt.tensors import Array

# What equal outputs score, since JSON has no infinity.
IDENTICAL_DB = 150.0


class Sqnr:
    """The worst output's variance over its mean squared error, taken one sample at a time."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}  # count, sum, sum of squares, squared error

    def add(self, reference: Mapping[str, Array], candidate: Mapping[str, Array]) -> None:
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
        """None if the outputs cannot be compared: they differ in shape, or are not finite."""
        if not self._sums or not np.isfinite(list(self._sums.values())).all():
            return None
        worst = IDENTICAL_DB
        for count, total, squares, noise in self._sums.values():
            if noise:
                signal = squares - total**2 / count
                worst = min(worst, 10 * np.log10(max(signal if signal > 0 else squares, 1e-300) / noise))
        return round(float(max(worst, -IDENTICAL_DB)), 1)


def sqnr_db(
    reference: Iterable[Mapping[str, Array]], candidate: Iterable[Mapping[str, Array]]
) -> float | None:
    ratio = Sqnr()
    for pair in zip(reference, candidate, strict=True):
        ratio.add(*pair)
    return ratio.decibels()


class Agreement(NamedTuple):
    sqnr_db: float
    equal_share: float
    is_integer: bool

    @classmethod
    def of(cls, wanted: Array, found: Array) -> "Agreement":
        is_integer = wanted.dtype.kind != "f"
        if wanted.shape != found.shape:
            return cls(-IDENTICAL_DB, 0.0, is_integer)
        share = float(np.mean(wanted == found)) if wanted.size else 1.0
        finite = np.isfinite(wanted)  # A mask of -inf is no fault, and a new NaN is.
        ratio = sqnr_db([{"": wanted[finite]}], [{"": found[finite]}])
        return cls(-IDENTICAL_DB if ratio is None else ratio, round(share, 4), is_integer)

    def reaches(self, sqnr_db: float, equal_share: float) -> bool:
        """Integers may be labels, whose distances mean nothing, so being mostly equal will do for them."""
        return self.sqnr_db >= sqnr_db or (self.is_integer and self.equal_share >= equal_share)
