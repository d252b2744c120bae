"""The model list, statistics and health probes. None of these waits for a worker thread."""

import time

from fastapi import APIRouter, Response

from service.context import ServerContext
from service.http.replies import json_reply
from service.models.repository import ModelRepository
from service.telemetry.metrics import WINDOW

# The library's own constant changes with its version, and older Prometheus servers refuse the newer one.
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def status_routes(context: ServerContext) -> APIRouter:
    router, started = APIRouter(tags=["status"]), time.monotonic()
    repository, metrics = context.repository, context.metrics

    @router.get("/v1/models")
    async def models() -> Response:
        """The loaded models with their routes, backends, tensors and labels, and any load failures."""
        loaded = list(repository)
        newest = {each.name: each for each in reversed(loaded)}
        faults = [{"name": name, "reason": reason} for name, reason in repository.reasons().items() if reason]
        listed = [each.describe(is_default=each is newest[each.name]) for each in loaded]
        return json_reply({"models": listed, "faults": faults})

    @router.get("/v1/stats")
    async def stats() -> Response:
        """p50, p95 and p99 in milliseconds by model, version and stage, over the last `window` successes."""
        entries = [
            {"name": name, "version": versions[-1].version, "backend": versions[-1].model.backend.name}
            | {"queue_depth": _depth(repository, name), **metrics.summary(name, versions[-1].version)}
            | {
                "versions": [
                    {"version": one.version, **metrics.latency(name, one.version)} for one in versions
                ]
            }
            for name in repository.reasons()
            if (versions := repository.versions(name))
        ]
        uptime_s = round(time.monotonic() - started, 1)
        return json_reply({"uptime_s": uptime_s, "window": WINDOW, "models": entries})

    @router.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        """Latency by model and stage, batches, queues, errors and the GPU, in Prometheus's text format."""
        depths = {name: _depth(repository, name) for name in repository.reasons()}
        return Response(metrics.exposition(depths), media_type=_PROMETHEUS_TEXT)

    return router


def probe_routes(context: ServerContext) -> APIRouter:
    router = APIRouter(tags=["status"], responses={503: {"description": "The check failed."}})

    @router.get("/v2/health/live")
    async def live() -> Response:
        """200 unless a device has failed permanently. It also answers during an engine build."""
        alive = context.is_live
        return json_reply({"live": alive}, 200 if alive else 503)

    @router.get("/v2/health/ready")
    async def ready() -> Response:
        """200 once startup is complete and a model is loaded, until shutdown begins."""
        serving = context.is_ready
        return json_reply({"ready": serving}, 200 if serving else 503)

    return router


def _depth(repository: ModelRepository, name: str) -> int | None:
    versions = repository.versions(name)
    return sum(each.queue_depth for each in versions) if versions else None
