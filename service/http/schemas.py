"""Query parameters and OpenAPI schemas. Those of a task are derived from its `Task` object.

Replies are written by orjson, not through these classes. A test checks that the two agree.
"""

from functools import cache
from typing import Any, Literal, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, create_model
from starlette.datastructures import QueryParams

from quantrt.vision import tasks
from quantrt.vision.frames import Colorspace, PixelFormat
from quantrt.vision.images import MAX_SIDE
from quantrt.vision.tasks import Task
from service.errors import Cause, RequestError

JSON = "application/json"


class ImageQuery(BaseModel):
    """The query parameters of every image route. `query_model` adds those of a task."""

    # A misspelled parameter would otherwise be ignored silently.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    format: str = "json"
    timeout_ms: float | None = Field(None, gt=0, description="Time limit, after which the reply is 504.")
    raw: PixelFormat | None = Field(None, description="The body is uncompressed pixels in this format.")
    width: int | None = Field(None, ge=1, le=MAX_SIDE, description="Width of a raw frame.")
    height: int | None = Field(None, ge=1, le=MAX_SIDE, description="Height of a raw frame.")
    colorspace: Colorspace = Field("bt601", description="YUV matrix of an nv12 frame, in limited range.")
    tile: int | None = Field(None, description="Also run on square tiles of this many pixels. 0: no tiles.")
    tile_overlap: float | None = Field(
        None, description="Least overlap of tiles, from 0 to 0.5 of their side."
    )
    roi: str | None = Field(None, description="Look only at this region: x1,y1,x2,y2 in pixels.")

    @classmethod
    def of_query(cls, query: QueryParams) -> "ImageQuery":
        """Validate `query`. FastAPI's own parsing would cost more than all the other HTTP work."""
        if unknown := [key for key in query if key not in cls.model_fields]:
            problem = f"This route has no parameter '{unknown[0][:80]}'."
            raise RequestError(Cause.BAD_PARAMETER, f"{problem} See /docs for its parameters.")
        if 0 < sum(key in query for key in ("raw", "width", "height")) < 3:
            raise RequestError(Cause.BAD_PARAMETER, "A raw frame needs all of raw, width and height.")
        if "colorspace" in query and query.get("raw") != "nv12":
            raise RequestError(Cause.BAD_PARAMETER, "colorspace applies only to raw=nv12. Remove it.")
        lists = _list_fields(cls)
        return cls.model_validate({key: query.getlist(key) if key in lists else query[key] for key in query})

    def decoder_options(self) -> dict[str, Any]:
        """Return the decoder settings that the request overrides."""
        if self.model_fields_set <= _COMMON_FIELDS:
            return {}
        return self.model_dump(exclude=_COMMON_FIELDS, exclude_defaults=True)

    @property
    def timeout_s(self) -> float | None:
        return self.timeout_ms and self.timeout_ms / 1000


_COMMON_FIELDS = set(ImageQuery.model_fields)


@cache
def _list_fields(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(
        name
        for name, field in model.model_fields.items()
        if any(get_origin(each) is list for each in (field.annotation, *get_args(field.annotation)))
    )


def served_tasks() -> dict[str, Task]:
    """Return the task of each route, by verb. Of tasks that share a verb, the first defines the route."""
    by_verb: dict[str, Task] = {}
    for task in tasks.TASKS:
        if task.verb:
            by_verb.setdefault(task.verb, task)
    return by_verb


def parameter_names() -> set[str]:
    """Return the query parameters of all image routes."""
    return {name for task in served_tasks().values() for name in query_model(task).model_fields}


def media_types(task: Task) -> dict[str, str]:
    """Return the media type of each value of the task's `format` parameter."""
    own = {name: each.media_type for name, each in task.formats.items()}
    return {"json": JSON, **own, "overlay": "image/jpeg"}


@cache
def query_model(task: Task) -> type[ImageQuery]:
    own = "".join(f"{name}: {each.description}. " for name, each in task.formats.items())
    field = Field("json", description=f"{own}overlay: the image with the result drawn on it, as JPEG.")
    fields: dict[str, Any] = {"format": (Literal[tuple(media_types(task))], field)}
    model = create_model(f"{str(task.verb).title()}Parameters", __base__=(task.options, ImageQuery), **fields)
    return cast(type[ImageQuery], model)


@cache
def reply_model(task: Task) -> type[BaseModel]:
    return create_model(f"{str(task.verb).title()}Reply", __base__=(task.reply, _Reply))


class ImageSize(BaseModel):
    width: int
    height: int


class _Reply(BaseModel):
    image: ImageSize = Field(description="The size after EXIF rotation.")
    model: str
    version: str | None
    backend: str = Field(examples=["tensorrt", "onnxruntime"])
    timing_ms: dict[str, float] = Field(
        description="queue, decode, preprocess, inference, postprocess, encode and their total."
    )
    warning: str | None = Field(None, description="Present only if a score is outside 0 to 1.")


class ErrorReply(BaseModel):
    error: str = Field(description="The cause and the fix.")


def _one_field(name: str, schema: dict[str, str]) -> dict[str, Any]:
    return {"schema": {"type": "object", "required": [name], "properties": {name: schema}}}


_FILE = {"type": "string", "format": "binary"}

IMAGE_BODY = {
    "requestBody": {
        "required": True,
        "description": (
            "An image file: JPEG, PNG, WebP, BMP, TIFF, GIF or PPM. Never a URL. Up to 16 go in form "
            'fields `files` or in a JSON list `images`, and their replies come as `{"results": [...]}`. '
            "With `raw`, the body is the pixels of one frame."
        ),
        "content": {
            "multipart/form-data": _one_field("file", _FILE),
            "application/octet-stream": {"schema": _FILE},
            "application/json": _one_field("image", {"type": "string", "description": "Base64 or data URL."}),
        },
    }
}

ERROR_REPLIES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorReply, "description": meaning}
    for status, meaning in {
        400: "The body has no readable image, or the model has a different task.",
        401: "The API key is missing or wrong.",
        403: "The origin or the action is not allowed.",
        404: "No such model or version.",
        408: "The upload timed out.",
        413: "The body is over the limit.",
        422: "A parameter is unknown or out of range.",
        429: "The queue is full. See Retry-After.",
        500: "The backend failed.",
        503: "The model is loading, or could not be loaded. See Retry-After.",
        504: "The deadline passed.",
    }.items()
}


def model_paths(
    prefix: str, suffix: str, query: type[ImageQuery] | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Return a route's path with and without a version, each with its OpenAPI parameters."""
    name, version = (
        {"name": key, "in": "path", "required": True, "schema": {"type": "string"}}
        for key in ("name", "version")
    )
    fields = query.model_json_schema()["properties"] if query else {}
    rest = [
        {"name": key, "in": "query", "description": field.get("description", ""), "schema": field}
        for key, field in fields.items()
    ]
    return [
        (f"{prefix}/models/{{name}}{suffix}", {"parameters": [name, *rest]}),
        (f"{prefix}/models/{{name}}/versions/{{version}}{suffix}", {"parameters": [name, version, *rest]}),
    ]
