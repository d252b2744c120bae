"""One loaded version of a model, with its scheduler and its warm-up."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

import numpy as np

from quantrt.demo.scenes import SHAPES
from quantrt.errors import MachineError, QuantrtError
from quantrt.runtime.batching import checked_batch, rows_agree
from quantrt.runtime.model import Model, open_model
from quantrt.tensors import FREE, Tensors
from quantrt.vision.tasks import Task, task_of
from service.models.discovery import BundleLocation
from service.scheduling.resources import worker_count
from service.scheduling.scheduler import Capacity, Scheduler
from service.settings import ServerSettings
from service.telemetry.metrics import ModelStatistics

SAMPLE_PATH = "/sample.jpg"
_SAMPLES = 3


@dataclass(frozen=True)
class ServedModel:
    location: BundleLocation
    model: Model
    scheduler: Scheduler
    # The same one, unless tensors have an engine of their own: loading that must not hold up images.
    tensor_scheduler: Scheduler

    @classmethod
    def open(
        cls,
        location: BundleLocation,
        settings: ServerSettings,
        pool: Executor,
        on_batch: Callable[[int], None],
    ) -> "ServedModel":
        """Load and warm up, which may build an engine."""
        model = open_model(
            location.path,
            backend=settings.backend,
            threads=settings.threads,
            engine_dir=settings.engine_dir,
            name=location.name,
            allow_failed=settings.allow_failed,
        )
        try:
            max_batch = warm_up(model, min(model.max_batch, settings.max_batch or model.max_batch))
        except BaseException:
            model.close()
            raise
        capacity = Capacity(worker_count(settings), model.concurrency, max_batch, model.backend.on_cpu)
        scheduler = tensor_scheduler = Scheduler(pool, capacity, ModelStatistics(), on_batch)
        if model.image_backend is not model.backend:
            tensor_scheduler = Scheduler(pool, capacity, scheduler.usage, on_batch)
        return cls(location, model, scheduler, tensor_scheduler)

    def close(self) -> None:
        """Finish the accepted requests, then free the device."""
        self.scheduler.drain()
        self.tensor_scheduler.drain()
        self.model.close()

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def version(self) -> str | None:
        return self.location.version

    @cached_property
    def task(self) -> Task:
        return task_of(self.model.pipeline.spec.decoder if self.model.task else None)

    @property
    def route(self) -> str | None:
        """The path of its image route, or None if it takes only tensors."""
        return self._route("")

    @property
    def queue_depth(self) -> int:
        return sum(each.depth for each in {self.scheduler, self.tensor_scheduler})

    @property
    def joins_tensors(self) -> bool:
        return self.scheduler.capacity.max_batch > 1 and takes_any_batch(self.model)

    def describe(self, *, is_default: bool) -> dict[str, Any]:
        manifest = self.model.bundle.manifest
        labels, decoder = (manifest.spec.labels, manifest.spec.decoder) if manifest.spec else ([], None)
        tensor_fields = {"name", "dtype", "shape"}
        return {
            "name": self.name,
            "version": self.version,
            "default": is_default,
            "task": self.model.task,
            "route": self.route
            if is_default
            else self._route(f"/versions/{quote(self.location.number, safe='')}"),
            "backend": self.model.backend.name,
            "backend_description": self.model.backend.description,
            "precision": str(self.model.precision),
            "verdict": manifest.accuracy.verdict,
            "max_batch": self.scheduler.capacity.max_batch,
            "inputs": [tensor.model_dump(include=tensor_fields) for tensor in manifest.inputs],
            "outputs": [tensor.model_dump(include=tensor_fields) for tensor in manifest.outputs],
            "labels": labels,
            "defaults": decoder.model_dump(include=set(self.task.options.model_fields)) if decoder else {},
            # The demo's models know only drawn shapes, so a photograph would tell nothing about them.
            "sample": SAMPLE_PATH if labels[-len(SHAPES) :] == list(SHAPES) else None,
        }

    def _route(self, version: str) -> str | None:
        verb = self.task.verb
        return f"/v1/models/{quote(self.name, safe='')}{version}/{verb}" if verb else None


def warm_up(model: Model, max_batch: int) -> int:
    """Return the largest batch that is safe: 1 unless rows of a batch equal the same inputs run alone."""
    if model.task is None:
        return _warm_up_tensors(model, max_batch)
    return checked_batch(model, max_batch)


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
        return 1  # Random values may be invalid input, as for a tensor that holds a shape.
    if max_batch == 1 or not takes_any_batch(model):
        return 1
    return max_batch if rows_agree(lambda batch: run_joined(model, batch), samples[:max_batch]) else 1


def _tensors(model: Model, rng: np.random.Generator) -> Tensors:
    manifest, feeds = model.bundle.manifest, {}
    for tensor in manifest.inputs:
        shape = list(manifest.sample_shapes.get(tensor.name) or map(abs, tensor.shape))
        if takes_any_batch(model):
            shape[0] = 1
        feeds[tensor.name] = np.asarray(rng.uniform(0, 2, shape)).astype(tensor.dtype)
    return feeds
