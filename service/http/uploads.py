"""The images inside a request's body.

The bytes decide how a body is read, because clients so often send a wrong content type or none.
"""

import base64
import re
from collections.abc import Collection, Iterable
from typing import Any

import orjson
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from quantrt.errors import InputError
from quantrt.files import decode_text
from service.http.schemas import parameter_names

MAX_IMAGES = 16
MAX_PARTS = 32

_WAYS = "Send the image as the raw body, as multipart field 'file', or as base64 in JSON field 'image'."
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_FIRST_BOUNDARY = re.compile(rb"--([ -~]{1,200})\r\n")
_FILE_NAME = re.compile(rb"[^\x00-\x1f]+\.[A-Za-z]{3,4}")
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "UklGR")  # JPEG, PNG and WebP
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


def is_image_file(body: bytes) -> bool:
    """Return whether `body` is a bare JPEG, PNG or WebP file, which needs no unpacking."""
    return body.startswith((b"\xff\xd8\xff", b"\x89PNG", b"RIFF"))


def curl_hint(picture: bytes, content_type: str) -> str:
    """Return advice if an unreadable image looks like one of two common mistakes with curl."""
    if _FILE_NAME.fullmatch(picture[:1024]):
        return " It looks like a file's name: with curl, put @ before it."
    if "urlencoded" in content_type and b"\n" not in picture:  # -d drops every line-break byte.
        return " With curl, use --data-binary @FILE and not -d."
    return ""


def extract_images(body: bytes, content_type: str) -> bytes | list[bytes]:
    """Return the image file in a raw, multipart or JSON body, or a list if the client sent a list."""
    if not body:
        raise InputError(f"The request has no body. {_WAYS}")
    if boundary := find_boundary(body, content_type):
        return _from_form(body, boundary)
    start = decode_text(body[:256], "replace").lstrip()
    if start.startswith(("{", "[", '"')):
        return _from_json(body)
    if _DATA_URL.match(start) or _OTHER_URL.match(start) or start.startswith(_BASE64_STARTS):
        return _from_base64(decode_text(body, "replace"), "The body")
    return body


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_IMAGES:
        raise InputError(f"The request has {count} images. Send from 1 to {MAX_IMAGES} in each.")


def find_boundary(body: bytes, content_type: str) -> bytes | None:
    # A Content-Type that was set by hand lacks the boundary, but the body's first line has it.
    if first_line := _FIRST_BOUNDARY.match(body):
        return first_line[1].rstrip()
    declared = parse_options_header(content_type)[1].get(b"boundary")
    return declared if declared and b"--" + declared in body[:1024] else None


def _from_form(body: bytes, boundary: bytes) -> bytes | list[bytes]:
    try:
        parts = split_form(body, boundary)
    except FormParserError as error:
        raise InputError(f"The multipart body is malformed ({error}). {_WAYS}") from error
    names = [name for name, _ in parts]
    _check_fields(names, "file", "form")
    images = [content for name, content in parts if name in ("file", "files")]
    _check_count(len(images))
    return images if len(images) > 1 or "files" in names else images[0]


def _from_json(body: bytes) -> bytes | list[bytes]:
    try:
        fields = orjson.loads(decode_text(body))
    except ValueError as error:
        raise InputError(f"The body is not valid JSON ({error}). {_WAYS}") from error
    if not isinstance(fields, dict):
        raise InputError('The JSON body must be an object: {"image": "BASE64"}.')
    _check_fields(fields, "image", "JSON body")
    if "images" in fields:
        texts = fields["images"]
        if "image" in fields or not isinstance(texts, list) or not all(isinstance(t, str) for t in texts):
            raise InputError("The field 'images' must be a list of strings, with no field 'image' beside it.")
        _check_count(len(texts))
        return [_from_base64(text, f"Image {index + 1}") for index, text in enumerate(texts)]
    if not isinstance(fields["image"], str):
        raise InputError(
            "The field 'image' must be one string: base64, or a data URL. A list goes in 'images'."
        )
    return _from_base64(fields["image"], "The field 'image'")


def _from_base64(text: str, what: str) -> bytes:
    if _OTHER_URL.match(text):
        raise InputError(f"{what} is a URL, and this server fetches nothing. {_WAYS}")
    prefix = _DATA_URL.match(text)
    # Line breaks, the URL-safe alphabet and missing padding are all common.
    letters = text[prefix.end() if prefix else 0 :].encode().translate(_URL_SAFE_TO_STANDARD, b" \t\r\n")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError as error:
        raise InputError(f"{what} is not base64 ({error}). Encode the image file's bytes.") from error


def _check_fields(names: Collection[str], wanted: str, where: str) -> None:
    if wanted not in names and f"{wanted}s" not in names:
        raise InputError(f"The {where} has no field '{wanted}' (found: {_list(names)}). {_WAYS}")
    # Clients may well send an image's width and height beside it.
    if misplaced := parameter_names().intersection(names) - {"width", "height"}:
        name = min(misplaced)
        raise InputError(f"'{name}' is not read from the {where}. Put it in the URL: ?{name}=VALUE")


def _list(names: Iterable[str]) -> str:
    return ", ".join(f"'{name[:40]}'" for name, _ in zip(names, range(8), strict=False)) or "none"


def split_form(body: bytes, boundary: bytes) -> list[tuple[str, bytes]]:
    """Return each part's field name and content. Raise FormParserError for a malformed body.

    It works in memory, whereas Starlette's parser would spool a photograph to disk.
    """
    form = _Form()
    callbacks: Any = {
        "on_header_field": form.add_to_header,
        "on_header_value": form.add_to_header,
        "on_header_end": form.end_header,
        "on_part_data": form.add_to_part,
        "on_part_end": form.end_part,
        "on_end": form.end,
    }
    MultipartParser(boundary, callbacks).write(body)
    if not form.complete:
        raise FormParserError("it has no closing boundary")
    return form.parts


class _Form:
    def __init__(self) -> None:
        self.parts: list[tuple[str, bytes]] = []
        self.complete = False
        self._header = bytearray()
        self._name = b""
        self._chunks: list[bytes] = []

    def add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def end_header(self) -> None:
        if self._header.lower().startswith(b"content-disposition"):
            self._name = parse_options_header(bytes(self._header))[1].get(b"name", b"")
        self._header.clear()

    def add_to_part(self, data: bytes, start: int, end: int) -> None:
        self._chunks.append(data[start:end])

    def end_part(self) -> None:
        if len(self.parts) == MAX_PARTS:
            raise FormParserError(f"it has more than {MAX_PARTS} parts")
        self.parts.append((decode_text(self._name, "replace"), b"".join(self._chunks)))
        self._name, self._chunks = b"", []

    def end(self) -> None:
        self.complete = True
