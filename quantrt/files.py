"""Read files with size limits, decode text, and write files atomically."""

import hashlib
import json
import os
import uuid
from pathlib import Path

from quantrt.errors import InputError

MAX_TEXT_BYTES = 16 << 20
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif"),
    *(".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
}


def read_bytes(path: Path, what: str, limit_bytes: int) -> bytes:
    """Read a file of at most `limit_bytes`. `what` names the file in errors."""
    try:
        with path.open("rb") as file:
            # A pipe has no size to ask for, so the limit is applied while reading.
            data = bytearray()
            while len(data) <= limit_bytes and (chunk := file.read(1 << 20)):
                data += chunk
    except OSError as error:
        raise InputError(f"Cannot read the {what} '{path}': {error.strerror}. Check the path.") from error
    if len(data) > limit_bytes:
        raise InputError(f"The {what} '{path}' is over the limit of {limit_bytes >> 20} MiB. Check the path.")
    return bytes(data)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 if a byte-order mark says so."""
    # Given only the mark's three bytes, the call does not guess from NULs, which logs may contain.
    return data.decode(json.detect_encoding(data[:3]), errors)


def read_text(path: Path, what: str, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a text file and normalize its line endings. `what` names the file in errors."""
    data = read_bytes(path, what, limit_bytes)
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"Line {line} of the {what} '{path}' is not UTF-8 text. Save it as UTF-8."
        ) from error
    # Concatenated files have byte-order marks inside, and Ctrl-Z ends a DOS file.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


def write_whole(path: Path, data: bytes) -> None:
    """Write a file atomically, through a temporary file in the same folder."""
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose a writable place.") from error


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "quantrt"
