"""Child process of the self-test: compare a full batch with the same images run one by one."""

import sys
from pathlib import Path

import numpy as np

from quantrt.demo.scenes import make_scene
from quantrt.errors import MachineError, QuantrtError
from quantrt.runtime.model import open_model

# A batch may run other kernels, which round differently. Another image's outputs are far beyond these.
_MAX_RELATIVE_ERROR, _MIN_EQUAL_SHARE = 0.3, 0.95
# The third run of a shape is launched as a CUDA graph.
_RUNS = 3


def compare_batch(bundle: Path, engine_dir: Path) -> str:
    """Return a description of the batch that ran. Raise MachineError if its results differ."""
    rng = np.random.default_rng(1)
    with open_model(bundle, engine_dir=engine_dir) as model:
        feeds = [model.prepare(make_scene(rng).rgb)[0] for _ in range(model.max_batch)]
        if len(feeds) == 1:
            return f"not batched on {model.backend.name}"
        alone = [model.infer([one])[0] for one in feeds]
        batches = [model.infer(feeds) for _ in range(_RUNS)]
    for name in alone[0]:
        wanted, *runs = (np.concatenate([one[name] for one in side]) for side in (alone, *batches))
        for found in runs:
            if wanted.dtype.kind == "f":
                is_right = np.std(found - wanted) <= _MAX_RELATIVE_ERROR * np.std(
                    wanted - wanted.mean(axis=0)
                )
            else:
                is_right = np.mean(found == wanted) >= _MIN_EQUAL_SHARE
            if not is_right:
                raise MachineError(
                    f"In a batch of {len(feeds)}, '{name}' differs from that of each image alone."
                )
    return f"{len(feeds)} images give what each gives alone"


if __name__ == "__main__":
    try:
        print(compare_batch(*map(Path, sys.argv[1:])))
    except QuantrtError as error:
        sys.exit(f"error: {error}")
