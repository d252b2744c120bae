"""One loaded version of a model, with its scheduler."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from quantrt.runtime.model import Model, open_model
from service.discovery import Location
from service.machine import worker_count
from service.scheduler import Capacity, Scheduler
from service.settings import Settings
from service.tasks import TASKS
from service.usage import Usage
from service.warmup import takes_any_batch, warm_up


@dataclass(frozen=True)
class ServedModel:
    location: Location
    model: Model
    scheduler: Scheduler
    # The same one, unless tensors have an engine of their own: loading that must not hold up images.
    tensor_scheduler: Scheduler

    @classmethod
    def open(
        cls, location: Location, settings: Settings, pool: Executor, on_batch: Callable[[int], None]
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
        on_cpu = model.backend.name == "onnxruntime"
        capacity = Capacity(worker_count(settings), model.concurrency, max_batch, on_cpu)
        scheduler = tensor_scheduler = Scheduler(pool, capacity, Usage(), on_batch)
        if model.picture_backend is not model.backend:
            tensor_scheduler = Scheduler(pool, capacity, scheduler.usage, on_batch)
        return cls(location, model, scheduler, tensor_scheduler)

    def close(self) -> None:
        """Answer the requests that it has accepted, and then free the device."""
        self.scheduler.drain()
        self.tensor_scheduler.drain()
        self.model.close()

    @property
    def name(self) -> str:
        return self.location.name

    @property
    def version(self) -> str | None:
        return self.location.version

    @property
    def route(self) -> str | None:
        """The path that takes its images. None for a model of plain tensors."""
        return self._route("")

    @property
    def queue_depth(self) -> int:
        return sum(each.depth for each in {self.scheduler, self.tensor_scheduler})

    @property
    def joins_tensors(self) -> bool:
        return self.scheduler.capacity.max_batch > 1 and takes_any_batch(self.model)

    def describe(self, *, is_default: bool) -> dict[str, Any]:
        manifest = self.model.bundle.manifest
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
            "precision": str(manifest.precision),
            "verdict": manifest.accuracy.verdict,
            "max_batch": self.scheduler.capacity.max_batch,
            "inputs": [tensor.model_dump(include=tensor_fields) for tensor in manifest.inputs],
            "outputs": [tensor.model_dump(include=tensor_fields) for tensor in manifest.outputs],
            "labels": manifest.spec.labels if manifest.spec else [],
        }

    def _route(self, version: str) -> str | None:
        task = self.model.task
        return f"/v1/models/{quote(self.name, safe='')}{version}/{TASKS[task].verb}" if task else None
