"""The methods besides inference. Each gives the fields of its REST twin."""

from typing import Any

from service.context import ServerContext
from service.errors import RequestError
from service.routes.kserve.metadata import SERVER_METADATA, describe_config, describe_model, describe_usage
from service.routes.kserve.repository import change_models, list_versions

Fields = dict[str, Any]


async def _server_live(context: ServerContext, request: Any) -> Fields:
    return {"live": context.is_live}


async def _server_ready(context: ServerContext, request: Any) -> Fields:
    return {"ready": context.is_ready}


async def _server_metadata(context: ServerContext, request: Any) -> Fields:
    return SERVER_METADATA


async def _model_ready(context: ServerContext, request: Any) -> Fields:
    try:
        return {"ready": context.repository.find(request.name, request.version or None).model.healthy}
    except RequestError:
        return {"ready": False}


async def _model_metadata(context: ServerContext, request: Any) -> Fields:
    return describe_model(context.repository, request.name, request.version or None)


async def _model_config(context: ServerContext, request: Any) -> Fields:
    return {"config": describe_config(context.repository.find(request.name, request.version or None))}


async def _model_statistics(context: ServerContext, request: Any) -> Fields:
    return describe_usage(context.repository, request.name or None, request.version or None)


async def _index(context: ServerContext, request: Any) -> Fields:
    return {"models": await list_versions(context, only_ready=request.ready)}


async def _load(context: ServerContext, request: Any) -> Fields:
    await change_models(context, _keys(request), lambda: context.repository.load(request.model_name))
    return {}


async def _unload(context: ServerContext, request: Any) -> Fields:
    await change_models(context, _keys(request), lambda: context.repository.unload(request.model_name))
    return {}


def _keys(request: Any) -> dict[str, None]:
    return dict.fromkeys(entry.key for entry in request.parameters)


METHODS = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}
