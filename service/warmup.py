"""Running a model before its first request, and finding out whether requests may share a batch."""

from collections.abc import Callable, Sequence

import numpy as np

from quantrt.errors import MachineError, QuantrtError
from quantrt.runtime.model import Model
from quantrt.tensors import FREE, Array, Tensors

_SAMPLES = 3
# A GPU may choose other kernels for a batch. Rows that are mixed up are off by far more than this.
_TOLERANCE = 0.05

_Infer = Callable[[Sequence[Tensors]], list[Tensors]]


def warm_up(model: Model, max_batch: int) -> int:
    """Return the largest batch that is safe: 1 unless rows of a batch equal the same inputs run alone."""
    if model.task is None:
        return _warm_up_tensors(model, max_batch)
    prepared = [model.prepare(picture) for picture in _pictures()]
    samples = [feeds for feeds, _ in prepared]
    model.finish(model.infer(samples[:1])[0], prepared[0][1])
    return max_batch if max_batch > 1 and _rows_agree(model.infer, samples[:max_batch]) else 1


def takes_any_batch(model: Model) -> bool:
    manifest = model.bundle.manifest
    return all(tensor.shape[:1] == (FREE,) for tensor in (*manifest.inputs, *manifest.outputs))


def run_joined(model: Model, batch: Sequence[Tensors]) -> list[Tensors]:
    """Run the tensors of several requests as one, along the first axis."""
    if len(batch) == 1:
        return [model.run(batch[0])]
    ends = np.cumsum([len(next(iter(feeds.values()))) for feeds in batch])
    outputs = model.run({name: np.concatenate([feeds[name] for feeds in batch]) for name in batch[0]})
    if any(values.shape[:1] != (ends[-1],) for values in outputs.values()):
        raise MachineError("The model's outputs do not have the batch on their first axis.")
    parts = {name: np.split(values, ends[:-1]) for name, values in outputs.items()}
    return [{name: parts[name][index] for name in parts} for index in range(len(batch))]


def _warm_up_tensors(model: Model, max_batch: int) -> int:
    samples = [_tensors(model, np.random.default_rng(seed)) for seed in range(_SAMPLES)]
    try:
        model.run(samples[0])
    except QuantrtError:
        if not model.healthy:
            raise
        return 1  # Made-up values may be no valid input, as for a tensor that holds a shape.
    if max_batch == 1 or not takes_any_batch(model):
        return 1
    return max_batch if _rows_agree(lambda batch: run_joined(model, batch), samples[:max_batch]) else 1


def _pictures() -> list[Array]:
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    return [noise, noise // 8, np.sort(noise, axis=1) | 128]


def _tensors(model: Model, rng: np.random.Generator) -> Tensors:
    manifest, feeds = model.bundle.manifest, {}
    for tensor in manifest.inputs:
        shape = list(manifest.sample_shapes.get(tensor.name) or map(abs, tensor.shape))
        if takes_any_batch(model):
            shape[0] = 1
        feeds[tensor.name] = np.asarray(rng.uniform(0, 2, shape)).astype(tensor.dtype)
    return feeds


def _rows_agree(infer: _Infer, samples: Sequence[Tensors]) -> bool:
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
