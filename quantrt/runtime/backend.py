"""The interface between `Model` and whatever runs the network."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from quantrt.spec.pipeline import Pipeline
from quantrt.tensors import Array, Tensors


@runtime_checkable
class Backend(Protocol):
    """A loaded network. Subclass it to inherit the defaults.

    Any thread may call `run`. A backend whose state belongs to one thread must own that thread.
    """

    # Its name in replies, such as "tensorrt".
    name: str = "custom"
    # The library, its version and the device, in one line.
    description: str = "A custom backend"
    # Whether `run` competes with image decoding for the CPU.
    on_cpu: bool = False
    # The number of `run` calls that can usefully overlap.
    concurrency: int = 1
    # The largest batch that `run` takes, where the model's batch size is dynamic.
    max_batch: int = 1
    # False once the device has failed permanently, so that only a restart helps.
    healthy: bool = True

    @property
    def image_backend(self) -> "Backend":
        """The backend that runs images. It may have an engine of its own, with normalization inside."""
        return self

    def image_pipeline(self, pipeline: Pipeline) -> Pipeline:
        """Return the pre- and post-processing for `image_backend`, given the bundle's own `pipeline`."""
        return pipeline

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        """Run on `feeds` and return arrays that the caller owns. Raise InputError before any device work."""

    def close(self) -> None:
        """Free the device. Safe to call twice."""


class _MinimalBackend(Backend):
    def __init__(self, inner: Backend) -> None:
        self._inner, self.name, self.description = inner, inner.name, inner.description

    @property
    def healthy(self) -> bool:  # type: ignore[override]
        return bool(getattr(self._inner, "healthy", True))

    def run(self, feeds: Mapping[str, Array]) -> Tensors:
        return self._inner.run(feeds)

    def close(self) -> None:
        self._inner.close()


def with_defaults(backend: Backend) -> Backend:
    """Complete a backend written for release 0.1, which required only name, description, run and close."""
    return backend if isinstance(backend, Backend) else _MinimalBackend(backend)
