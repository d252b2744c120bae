"""The image routes' parameters, and their bodies and replies as `/docs` shows them.

Replies are written by orjson, not through these classes; a test holds the two together.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import QueryParams

from quantrt.vision.decoders.base import MAX_CANDIDATES


class Parameters(BaseModel):
    # A misspelled parameter would otherwise change nothing, in silence.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    format: str = "json"
    timeout_ms: float | None = Field(None, gt=0, description="Give up after this long, with 504.")

    @classmethod
    def of_query(cls, query: QueryParams) -> "Parameters":
        """FastAPI's own reading of a query model costs more than the rest of the HTTP work together."""
        return cls.model_validate(
            {key: query.getlist(key) if key == "classes" else query[key] for key in query}
        )

    @property
    def timeout_s(self) -> float | None:
        return self.timeout_ms and self.timeout_ms / 1000


class DetectParameters(Parameters):
    score_threshold: float | None = Field(None, ge=0, le=1, description="Keep boxes that score above this.")
    iou_threshold: float | None = Field(
        None, ge=0, le=1, description="Drop a box that overlaps a better one of its class by more than this."
    )
    max_detections: int | None = Field(None, ge=1, le=MAX_CANDIDATES, description="Keep the best boxes only.")
    classes: list[str] = Field([], description="Keep these labels or ids only. Commas part them.")
    format: Literal["json", "overlay"] = Field("json", description="overlay: the drawn image, as JPEG.")


class SegmentParameters(Parameters):
    format: Literal["json", "polygons", "png", "overlay"] = Field(
        "json", description="json: COCO RLE. png: a grey image of class ids. overlay: the drawn image."
    )


class ClassifyParameters(Parameters):
    top_k: int | None = Field(None, ge=1, description="How many classes to give.")
    format: Literal["json", "overlay"] = Field("json", description="overlay: the drawn image, as JPEG.")


class ImageSize(BaseModel):
    width: int
    height: int


class _Reply(BaseModel):
    image: ImageSize = Field(description="As a viewer shows it, after EXIF rotation.")
    model: str
    version: str | None
    backend: str = Field(examples=["tensorrt", "onnxruntime"])
    timing_ms: dict[str, float] = Field(
        description="queue, decode, preprocess, inference, postprocess, encode and their total."
    )


class CocoRle(BaseModel):
    size: list[int] = Field(min_length=2, max_length=2, description="Height and width.")
    counts: str = Field(description="Compressed, as pycocotools.mask.decode takes it.")


class Detection(BaseModel):
    box: list[float] = Field(min_length=4, max_length=4, description="x1, y1, x2, y2 in pixels.")
    score: float
    class_id: int
    label: str
    area: int | None = Field(None, description="Of its mask in pixels, if the model gives masks.")
    rle: CocoRle | None = Field(None, description="Its mask, unless that is empty.")


class DetectReply(_Reply):
    detections: list[Detection] = Field(description="The best first.")


class Polygon(BaseModel):
    outer: list[int] = Field(description="x1, y1, x2, y2 and so on.")
    holes: list[list[int]]


class Segment(BaseModel):
    class_id: int
    label: str
    area: int = Field(description="In pixels.")
    rle: CocoRle | None = None
    polygons: list[Polygon] | None = Field(None, description="In place of rle, for format=polygons.")


class SegmentReply(_Reply):
    segments: list[Segment] = Field(description="One for each class in the image, background included.")


class ScoredClass(BaseModel):
    score: float
    class_id: int
    label: str


class ClassifyReply(_Reply):
    classes: list[ScoredClass] = Field(description="The best first.")


class ErrorReply(BaseModel):
    error: str = Field(description="The cause and the fix.")


def _one_field(name: str, schema: dict[str, str]) -> dict[str, Any]:
    return {"schema": {"type": "object", "required": [name], "properties": {name: schema}}}


_FILE = {"type": "string", "format": "binary"}

PICTURE_BODY = {
    "requestBody": {
        "required": True,
        "description": (
            "An image file: JPEG, PNG, WebP, BMP, TIFF, GIF or PPM. Never a URL. Up to 16 go in form "
            'fields `files` or in a JSON list `images`, and their replies come as `{"results": [...]}`.'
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
        400: "The body holds no readable image, or the model does another task.",
        401: "The API key is missing or wrong.",
        403: "The caller may not do this.",
        404: "No such model or version.",
        408: "The body came too slowly.",
        413: "The body is over the limit.",
        422: "A parameter is unknown or out of range.",
        429: "The queue is full. See Retry-After.",
        500: "The backend failed.",
        503: "The model is loading, or could not be loaded. See Retry-After.",
        504: "The deadline passed.",
    }.items()
}


def model_paths(
    prefix: str, suffix: str, query: type[Parameters] | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """A route with and without a version, each with its parameters for `/docs`."""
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
