"""The models on disk and those that are loaded. Loading never interrupts serving."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from quantrt.errors import MachineError, QuantrtError
from quantrt.vision.buffers import return_free_memory
from service.errors import Cause, RequestError
from service.models.discovery import BundleLocation, check_distinct, scan, version_order
from service.models.served import ServedModel
from service.settings import ServerSettings
from service.telemetry.logs import log

T = TypeVar("T")

MAX_WAITING = 64
_TICK_S = 0.5
LOADING, UNLOADED = "loading", "unloaded"


class ModelRepository:
    """One thread at a time may load or unload; any may read. Leaving its `with` block closes the models."""

    def __init__(
        self, settings: ServerSettings, pool: Executor, on_batch: Callable[[str, int], None]
    ) -> None:
        self.started = False
        self._settings = settings
        self._pool = pool
        self._on_batch = on_batch
        self._lock = threading.RLock()
        self._models: dict[str, list[ServedModel]] = {}  # The oldest version first.
        self._reasons: dict[str, str] = {}

    def start(self, found: dict[str, list[BundleLocation]]) -> list[QuantrtError]:
        """Load what can be loaded, and return the errors of the rest."""
        self._reasons = dict.fromkeys(found, LOADING)
        errors = [error for locations in found.values() for error in self._load(locations)]
        self.started = True
        return errors

    def load(self, name: str) -> None:
        """Load or reload a model's newest versions. What was serving stays if they fail."""
        # A client's text is only ever looked up among what was found. It never becomes a path.
        locations = self._scan().get(name)
        if not locations:
            raise RequestError(Cause.NOT_FOUND, f"There is no bundle for '{name}' under the server's paths.")
        if errors := self._load(locations):
            raise errors[-1]
        log("loaded", model=name, versions=[each.version for each in self.versions(name)])

    def unload(self, name: str) -> None:
        if not self.knows(name):
            raise self._missing(name)
        self._reasons[name] = UNLOADED
        self._replace(name, [])
        log("unloaded", model=name)

    def refresh(self) -> None:
        """Reload every model, load new ones and unload those that have gone."""
        found = self._scan()
        for name in [name for name in self._models if name not in found]:
            self.unload(name)
            del self._reasons[name]
        for name, locations in found.items():
            if self._reasons.get(name) != UNLOADED and not self._load(locations):
                log("loaded", model=name, versions=[each.version for each in self.versions(name)])

    def _scan(self) -> dict[str, list[BundleLocation]]:
        """Find the bundles. A served folder that is still there counts, so that it fails and stays served."""
        found = scan(self._settings.paths)
        for old in (each.location for each in self):
            known = found.get(old.name, [])
            replaced = any(
                each.version == old.version or not (each.version and old.version) for each in known
            )
            if not replaced and os.path.isdir(old.path):  # noqa: PTH112
                found[old.name] = sorted([*known, old], key=version_order)
        return found

    def _load(self, locations: Sequence[BundleLocation]) -> list[QuantrtError]:
        name, opened, errors = locations[0].name, [], []
        try:
            for location in locations[-self._settings.versions :]:
                try:
                    check_distinct(locations)
                    opened.append(self._open(location))
                except QuantrtError as error:
                    errors.append(error)
                    if self.started:
                        log("load_failed", "error", model=name, version=location.version, error=str(error))
        finally:  # Also at a stop, so that what was opened gets closed.
            new = {each.version for each in opened}
            complete = opened and not errors
            kept = [] if complete else [each for each in self.versions(name) if each.version not in new]
            self._reasons[name] = str(errors[-1]) if errors else ""
            self._replace(name, sorted(kept + opened, key=lambda each: version_order(each.location)))
        return errors

    def _open(self, location: BundleLocation) -> ServedModel:
        try:
            return ServedModel.open(
                location, self._settings, self._pool, partial(self._on_batch, location.name)
            )
        except QuantrtError:
            raise
        except Exception as error:  # One model must not take the server down.
            raise MachineError(f"Cannot load '{location.path}': {error!r}. Rebuild the bundle.") from error

    def _replace(self, name: str, versions: list[ServedModel]) -> None:
        with self._lock:
            retired = [old for old in self.versions(name) if all(old is not each for each in versions)]
            self._models = {key: value for key, value in (self._models | {name: versions}).items() if value}
        with ExitStack() as stack:  # One that fails to close must not keep the others open.
            stack.callback(return_free_memory)
            for old in retired:
                stack.callback(old.close)

    @contextmanager
    def holding(self, name: str, version: str | None) -> Iterator[ServedModel]:
        """Keep the model loaded, so that jobs submitted in the block finish. The block must not wait."""
        with self._lock:
            yield self.find(name, version)

    def find(self, name: str, version: str | None = None) -> ServedModel:
        """Return the named version, or the newest one that is loaded."""
        versions = self.versions(name)
        if not versions:
            raise self._missing(name)
        for each in reversed(versions):
            if version in (None, each.location.number):
                return each
        numbers = ", ".join(each.location.number for each in versions)
        raise RequestError(Cause.NOT_FOUND, f"'{name}' has no version '{version}' loaded, only: {numbers}.")

    def _missing(self, name: str) -> RequestError:
        reason = self._reasons.get(name)
        if reason == UNLOADED:
            return RequestError(Cause.NOT_FOUND, f"'{name}' was unloaded. Load it at /v2/repository/models.")
        if reason == LOADING or (reason is None and not self.started):
            return RequestError(
                Cause.UNAVAILABLE, "Models are loading. Wait for /v2/health/ready to answer 200."
            )
        if reason is not None:
            return RequestError(Cause.UNAVAILABLE, f"'{name}' could not be loaded. {reason}")
        names = ", ".join(f"'{other}'" for other in self._models) or "none"
        return RequestError(Cause.NOT_FOUND, f"There is no model '{name}'. This server has: {names}.")

    def versions(self, name: str) -> list[ServedModel]:
        return self._models.get(name, [])

    def knows(self, name: str) -> bool:
        return name in self._reasons

    def reasons(self) -> dict[str, str]:
        """Return why each model is not loaded or its last load failed, or an empty string."""
        return dict(self._reasons)

    def __iter__(self) -> Iterator[ServedModel]:
        return (each for versions in self._models.values() for each in reversed(versions))

    def __enter__(self) -> "ModelRepository":
        return self

    def __exit__(self, *exception: object) -> None:
        with ExitStack() as stack:
            for name in self._models:
                stack.callback(self._replace, name, [])


class MainThreadExecutor(Executor):
    """Runs loads and unloads on the main thread, where a signal can stop an engine build and its child."""

    def __init__(self) -> None:
        # Unlike Queue, this one may be used from a signal handler.
        self._work: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._stopped = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        if self._stopped or self._work.qsize() >= MAX_WAITING:
            future.set_exception(_unavailable())
        else:
            self._work.put((future, partial(fn, *args, **kwargs)))
        return future

    def run(self, going_on: Callable[[], bool]) -> None:
        try:
            while going_on():
                # In ticks, because a signal that lands on another thread does not end this wait.
                with suppress(queue.Empty):
                    _run_one(*self._work.get(timeout=_TICK_S))
        finally:
            self._stopped = True
            while not self._work.empty():
                future, _ = self._work.get()
                if future.set_running_or_notify_cancel():
                    future.set_exception(_unavailable())


def _run_one(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        finally:
            if not future.done():
                future.set_exception(_unavailable())


def _unavailable() -> RequestError:
    return RequestError(Cause.UNAVAILABLE, f"The server is stopping, or has {MAX_WAITING} loads waiting.")
