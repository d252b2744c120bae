"""Compare outputs whose rows are ranked by a score. The least noise reorders them."""

from collections.abc import Collection, Mapping

import numpy as np

from quantrt.tensors import Array, Tensors

_MAX_COMPARED_ROWS, _MAX_MATCHED_COLUMNS = 300, 128
# The rank of the top five classes is a result, and not an accident.
_MIN_ROWS = 10


def align_rows(
    reference: Mapping[str, Array], candidate: Mapping[str, Array], ranked: Collection[str]
) -> tuple[Tensors, Tensors]:
    """Pair each row of the `ranked` outputs with the candidate's nearest row, over all of them at once.

    Only the better half of the reference's rows is kept: which rows make the last places is chance too.
    """
    wanted, found = dict(reference), dict(candidate)
    # A count of boxes, or the prototypes of masks, have no rows.
    names = [n for n in ranked if n in wanted and wanted[n].ndim <= 3 and wanted[n].size > 1]
    first, second = _as_rows({n: wanted[n] for n in names}), _as_rows({n: found[n] for n in names})
    if not first or not second or any(first[n].shape[1] != second[n].shape[1] for n in names):
        return wanted, found
    ours, theirs = (np.hstack(list(side.values())).astype(np.float64) for side in (first, second))
    if len(ours) == len(theirs) < _MIN_ROWS and ours.shape[1] < 4:
        return wanted, found
    kept = len(ours) if len(ours) < _MIN_ROWS else min(len(ours) // 2, _MAX_COMPARED_ROWS)
    with np.errstate(invalid="ignore", over="ignore"):
        spread = ours.std(axis=0)
        widest = np.argsort(-spread)[:_MAX_MATCHED_COLUMNS]
        # Each output counts alike, whatever its unit.
        units = np.concatenate([np.full(rows.shape[1], rows.std() or 1) for rows in first.values()])
        ours, theirs = (ours / units)[:kept, widest], (theirs / units)[:, widest]
        nearest = [np.abs(theirs - row).sum(axis=1).argmin() for row in ours]
    return wanted | {n: first[n][:kept] for n in names}, found | {n: second[n][nearest] for n in names}


def _as_rows(outputs: Mapping[str, Array]) -> Tensors | None:
    """Reshape each output to [rows, columns], or return None if they have no rows in common."""
    if not outputs or not all(values.size and values.dtype.kind in "fiub" for values in outputs.values()):
        return None
    shapes = [values.shape for values in outputs.values()]
    leading = min(shapes, key=len)
    if all(len(shape) == len(leading) for shape in shapes) and (len(shapes) == 1 or len(set(shapes)) > 1):
        leading = leading[:-1]
    if any(shape[: len(leading)] != leading for shape in shapes):
        return None
    return {name: values.reshape(int(np.prod(leading)), -1) for name, values in outputs.items()}
