"""Read and write calibration caches.

TensorRT's has a header, then `tensor: scale` lines in big-endian float32 hex. ONNX Runtime's has `tensor
range` lines in decimal, or the same as JSON. A range is 127 times the scale.
"""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from quantrt.errors import InputError
from quantrt.files import read_text

ENTROPY = "EntropyCalibration2"
# Paddle2ONNX writes 8XXX for the version.
_HEADER = re.compile(r"TRT-(\d+X*)-(\w+Calibration2?)")
_HEX = re.compile(r"[0-9a-fA-F]{8}")
_DECIMAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(inf|nan)", re.ASCII)
_WRITE_AGAIN = "Copy or write the cache again."

ScaleEntry = tuple[str, str, float]  # Where, tensor, scale.


@dataclass(frozen=True)
class Cache:
    format: Literal["tensorrt", "onnxruntime"]
    header: str | None
    scales: dict[str, float]
    unusable: list[str] = field(default_factory=list)  # Tensors whose scale is not positive and finite.


def header_for(version: str, algorithm: str = ENTROPY) -> str:
    """Format the header that a TensorRT version requires: 8.5.2 as 8502, and 10.3.0 as 100300."""
    found = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:\.(\d{1,2}))?(?:[.+-].*)?", version, re.ASCII)
    if not found or not 5 <= int(found[1]) <= 10:
        raise InputError(
            f"There is no calibration cache for TensorRT '{version}'. Give a version up to 10, as in 8.5.2."
        )
    major, minor, patch = (int(part or 0) for part in found.groups())
    return f"TRT-{major * (10000 if major >= 10 else 1000) + minor * 100 + patch}-{algorithm}"


def format_tensorrt(scales: Mapping[str, float], header: str) -> str:
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in _one_line_names(scales)]
    return "\n".join([header, *lines, ""])


def format_onnxruntime(scales: Mapping[str, float]) -> str:
    return "".join(f"{name} {127 * scale!r}\n" for name, scale in _one_line_names(scales))


def _one_line_names(scales: Mapping[str, float]) -> Iterator[tuple[str, float]]:
    return ((name, scale) for name, scale in scales.items() if name.isprintable())


def read_cache(path: Path) -> Cache:
    """Read a cache in any supported format. For a folder, reads its `calibration.cache`."""
    path = path / "calibration.cache" if path.is_dir() else path
    text = read_text(path, "calibration cache")
    lines = [(f"Line {number} of '{path}'", line) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(where, line.rstrip(" \t")) for where, line in lines if line.strip()]
    first = lines[0][1].strip() if lines else ""
    if first.startswith("TRT-") and not _HEADER.fullmatch(first):
        raise InputError(
            f"{lines[0][0]} is not a header such as TRT-8502-{ENTROPY}: {first[:80]!r}. {_WRITE_AGAIN}"
        )
    if first.startswith("TRT-"):
        return _collect(path, "tensorrt", first, [_tensorrt_entry(*line) for line in lines[1:]])
    if first.startswith("{"):
        return _collect(path, "onnxruntime", None, _json_entries(path, text))
    if re.search(r": ?[0-9a-fA-F]{8}$", first):
        raise InputError(f"'{path}' has TensorRT's lines but no header. Add one, such as TRT-8502-{ENTROPY}.")
    entries = [_decimal_entry(*line) for line in lines]
    # Unlike eight hex digits, a truncated decimal number still looks valid.
    if entries and not text.rstrip(" \t").endswith("\n"):
        raise InputError(
            f"{lines[-1][0]} has no line ending, so it may be cut off. If it is complete, add one."
        )
    return _collect(path, "onnxruntime", None, entries)


def _tensorrt_entry(where: str, line: str) -> ScaleEntry:
    name, _, digits = line.rpartition(":")
    if not name or not _HEX.fullmatch(digits.strip()):
        raise InputError(
            f"{where} is cut off or damaged: {line[:120]!r} is not 'name: 8 hex digits'. {_WRITE_AGAIN}"
        )
    return where, name, struct.unpack(">f", bytes.fromhex(digits.strip()))[0]


def _decimal_entry(where: str, line: str) -> ScaleEntry:
    name, _, number = line.replace("\t", " ").rpartition(" ")
    if not name.strip() or not _DECIMAL.fullmatch(number):
        raise InputError(
            f"{where} is cut off, or the file is not a cache: {line[:120]!r} is not 'name range', "
            "and there is no TRT- header. Pass a cache from TensorRT or ONNX Runtime."
        )
    return where, name.rstrip(), float(number) / 127


def _json_entries(path: Path, text: str) -> list[ScaleEntry]:
    """Parse ONNX Runtime's calibration.json, whose ranges are [lowest, highest] lists or objects."""

    def number(value: object) -> float:
        return float(np.ravel(value["data"] if isinstance(value, dict) else value).item())  # type: ignore[arg-type]

    try:
        table = json.loads(text)
        table = table["data"] if table.get("CLS") == "TensorsData" else table
        ends = {n: (v["lowest"], v["highest"]) if isinstance(v, dict) else v for n, v in table.items()}
        return [
            (f"'{path}'", name, max(abs(number(low)), abs(number(high))) / 127)
            for name, (low, high) in ends.items()
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(
            f"'{path}' is cut off, or is not ONNX Runtime's calibration.json ({error}). {_WRITE_AGAIN}"
        ) from error


def _collect(
    path: Path, kind: Literal["tensorrt", "onnxruntime"], header: str | None, entries: list[ScaleEntry]
) -> Cache:
    if not entries:
        raise InputError(f"The calibration cache '{path}' lists no tensors. {_WRITE_AGAIN}")
    cache = Cache(kind, header, {})
    for where, name, scale in entries:
        if not (math.isfinite(scale) and 1e-37 < scale < 1e36):
            cache.unusable.append(name)
        elif cache.scales.setdefault(name, float(np.float32(scale))) != float(np.float32(scale)):
            raise InputError(f"{where} gives '{name}' a second, different scale. Remove one of the two.")
    return cache
