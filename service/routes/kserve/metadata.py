"""Server and model metadata, configuration and statistics."""

from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from quantrt import __version__
from quantrt.tensors import TensorSpec
from service.context import ServerContext
from service.errors import RequestError
from service.http.replies import json_reply
from service.http.schemas import ERROR_REPLIES, model_paths
from service.models.repository import ModelRepository
from service.models.served import ServedModel
from service.routes.kserve.protocol import datatype_of

EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "model_repository", "statistics")
SERVER_METADATA = {"name": "quantrt", "version": __version__, "extensions": list(EXTENSIONS)}


def metadata_routes(context: ServerContext) -> APIRouter:
    router, repository = APIRouter(tags=["KServe v2"], responses=ERROR_REPLIES), context.repository

    @router.get("/v2")
    async def server_metadata() -> Response:
        return json_reply(SERVER_METADATA)

    @router.get("/v2/models/stats")  # Before /v2/models/{name}, which would match it.
    async def all_statistics() -> Response:
        return json_reply(describe_usage(repository, None, None))

    def add(suffix: str, title: str, answer: Callable[[str, str | None], Response]) -> None:
        async def endpoint(request: Request) -> Response:
            return answer(request.path_params["name"], request.path_params.get("version"))

        for path, described in model_paths("/v2", suffix):
            router.get(path, name=title, openapi_extra=described)(endpoint)

    def ready(name: str, version: str | None) -> Response:
        try:
            healthy = repository.find(name, version).model.healthy
        except RequestError as error:
            return json_reply({"name": name, "ready": False, "error": str(error)}, 400)  # As Triton does.
        return json_reply({"name": name, "ready": healthy}, 200 if healthy else 400)

    add("", "model_metadata", lambda *target: json_reply(describe_model(repository, *target)))
    add("/ready", "model_ready", ready)
    add("/config", "model_config", lambda *target: json_reply(describe_config(repository.find(*target))))
    add("/stats", "model_statistics", lambda *target: json_reply(describe_usage(repository, *target)))
    return router


def _platform(served: ServedModel) -> str:
    return "onnxruntime_onnx" if served.model.backend.on_cpu else "tensorrt_plan"


def describe_model(repository: ModelRepository, name: str, version: str | None) -> dict[str, Any]:
    def described(tensors: Sequence[TensorSpec]) -> list[dict[str, Any]]:
        return [
            {"name": one.name, "datatype": datatype_of(one.dtype), "shape": [*one.shape]} for one in tensors
        ]

    served = repository.find(name, version)
    manifest, versions = served.model.bundle.manifest, [served] if version else repository.versions(name)
    return {
        "name": served.name,
        "versions": [each.location.number for each in versions],
        "platform": _platform(served),
        "inputs": described(manifest.inputs),
        "outputs": described(manifest.outputs),
    }


def describe_config(served: ServedModel) -> dict[str, Any]:
    """As in Triton, `dims` leaves the batch out where `max_batch_size` is above 0."""
    manifest, batched = served.model.bundle.manifest, served.joins_tensors
    layout = manifest.spec.preprocess.layout if manifest.spec else None

    def described(tensor: TensorSpec) -> dict[str, Any]:
        dims = tensor.shape[1:] if batched else tensor.shape
        return {"name": tensor.name, "data_type": f"TYPE_{datatype_of(tensor.dtype)}", "dims": list(dims)}

    form = {"format": f"FORMAT_{layout if layout and batched else 'NONE'}", "optional": False}
    return {
        "name": served.name,
        "platform": _platform(served),
        "backend": served.model.backend.name,
        "max_batch_size": served.scheduler.capacity.max_batch if batched else 0,
        "input": [described(one) | form | {"is_shape_tensor": False} for one in manifest.inputs],
        "output": [described(one) | {"is_shape_tensor": False} for one in manifest.outputs],
        **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batched else {}),
    }


def describe_usage(repository: ModelRepository, name: str | None, version: str | None) -> dict[str, Any]:
    """Return the statistics of one version, of all versions of a model, or of all models."""
    models = list(repository)
    if name is not None:
        served = repository.find(name, version)
        models = [served] if version else repository.versions(name)
    return {
        "model_stats": [
            {"name": each.name, "version": each.location.number, **each.scheduler.usage.to_dict()}
            for each in models
        ]
    }
