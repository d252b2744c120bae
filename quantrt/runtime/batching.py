"""Check that a model gives each row of a batch the result that it gives that input alone."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from quantrt.errors import QuantrtError
from quantrt.tensors import Array, Tensors

if TYPE_CHECKING:
    from quantrt.runtime.model import Model

# A GPU may choose other kernels for a batch. Rows that are mixed up are off by far more than this.
_TOLERANCE = 0.05

_Infer = Callable[[Sequence[Tensors]], list[Tensors]]


def checked_batch(model: "Model", max_batch: int) -> int:
    """Run a few images. Return `max_batch` if batching keeps their results, otherwise 1."""
    prepared = [model.prepare(image) for image in _images()]
    samples = [feeds for feeds, _ in prepared]
    model.finish(model.infer(samples[:1])[0], prepared[0][1])
    return max_batch if max_batch > 1 and rows_agree(model.infer, samples[:max_batch]) else 1


def rows_agree(infer: _Infer, samples: Sequence[Tensors]) -> bool:
    try:
        alone = [infer([feeds])[0] for feeds in samples]
        together = infer(samples)
    except (QuantrtError, ValueError, IndexError):
        return False
    for name in alone[0]:
        wanted, found = [each[name] for each in alone], [each[name] for each in together]
        if any(row.shape != wanted[0].shape or row.shape[:1] != (1,) for row in (*wanted, *found)):
            return False
        # Against the differences between samples, since a large constant part would hide an error.
        spread = _distance(wanted, wanted[1:] + wanted[:1])
        if not _distance(wanted, found) <= _TOLERANCE * spread:
            return False
    return True


def _distance(first: Sequence[Array], second: Sequence[Array]) -> float:
    pairs = zip(first, second, strict=True)
    return sum(
        float(np.abs(np.subtract(one, other, dtype=np.float32, casting="unsafe")).sum())
        for one, other in pairs
    )


def _images() -> list[Array]:
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    return [noise, noise // 8, np.sort(noise, axis=1) | 128]
