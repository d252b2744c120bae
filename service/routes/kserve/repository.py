"""Triton's model repository extension."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

import orjson
from fastapi import APIRouter, Request, Response

from quantrt.errors import InputError, VerdictError
from service.context import ServerContext
from service.errors import Cause, RequestError
from service.http.replies import json_reply
from service.http.schemas import ERROR_REPLIES
from service.models.discovery import scan
from service.models.repository import LOADING, UNLOADED


def repository_routes(context: ServerContext) -> APIRouter:
    router = APIRouter(prefix="/v2/repository", tags=["KServe v2"], responses=ERROR_REPLIES)

    @router.post("/index")
    async def index(request: Request) -> Response:
        """Every version under the server's paths. The body `{"ready": true}` keeps the loaded ones."""
        only_ready = (await _options(context, request)).get("ready")
        return json_reply(await list_versions(context, only_ready=bool(only_ready)))

    @router.post("/models/{name}/load")
    async def load(request: Request, name: str) -> Response:
        """Load or reload a model from the server's paths. Needs --allow-load."""
        return await _change(context, request, lambda: context.repository.load(name))

    @router.post("/models/{name}/unload")
    async def unload(request: Request, name: str) -> Response:
        """Finish a model's open requests, then unload it. Needs --allow-load."""
        return await _change(context, request, lambda: context.repository.unload(name))

    return router


async def list_versions(context: ServerContext, *, only_ready: bool) -> list[dict[str, str]]:
    entries = await asyncio.to_thread(lambda: list(_index(context)))
    return [each for each in entries if each["state"] == "READY" or not only_ready]


async def _change(context: ServerContext, request: Request, change: Callable[[], None]) -> Response:
    await change_models(context, (await _options(context, request)).get("parameters") or {}, change)
    return Response()


async def change_models(context: ServerContext, parameters: object, change: Callable[[], None]) -> None:
    """Run a load or an unload, if the settings and the request's `parameters` allow it."""
    if not context.settings.allow_load:
        raise RequestError(
            Cause.FORBIDDEN, "Loading and unloading are disabled. Start the server with --allow-load."
        )
    if not isinstance(parameters, dict) or set(parameters) - {"unload_dependents"}:
        raise InputError("A request cannot carry a config or files. Put a bundle under the server's paths.")
    try:
        await asyncio.wrap_future(context.loader.submit(change))
    except VerdictError as error:
        raise InputError(str(error)) from None


async def _options(context: ServerContext, request: Request) -> dict[str, Any]:
    async with context.bodies.read(request) as body:
        try:
            options = orjson.loads(body.strip() or b"{}")
        except orjson.JSONDecodeError:
            options = None
    if not isinstance(options, dict):
        raise InputError("The body must be empty or a JSON object.")
    return options


def _index(context: ServerContext) -> Iterator[dict[str, str]]:
    repository, found = context.repository, scan(context.settings.paths)
    loaded = {(each.name, each.location.number) for each in repository}
    on_disk = {(each.name, each.number) for locations in found.values() for each in locations}
    for name, version in sorted(loaded | on_disk):
        entry = {"name": name, "version": version, "state": "READY"}
        if (name, version) not in loaded:
            reason = repository.reasons().get(name) or UNLOADED
            entry |= {"state": "LOADING" if reason == LOADING else "UNAVAILABLE", "reason": reason}
        if (name + version).isprintable():
            yield entry
