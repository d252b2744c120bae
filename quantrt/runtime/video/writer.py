"""Write drawn frames as an H.264 video."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from quantrt.errors import InputError
from quantrt.tensors import Array

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska"}
_TICK = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg converts with this matrix, and players would guess another for a large video.


class VideoWriter:
    """Use it in a `with` block. The file gets its name once it is playable, also after an interruption."""

    def __init__(self, path: Path, rate: float) -> None:
        if path.suffix.lower() not in CONTAINERS:
            raise InputError(f"Cannot write '{path}'. End the name with one of: {', '.join(CONTAINERS)}.")
        self._path, self._partial = path, path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}.partial")
        self._rate, self._stream, self._pts = Fraction(rate).limit_denominator(1001), None, -1
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.touch()
            self._container: Any = av.open(f"file:{self._partial}", "w", CONTAINERS[path.suffix.lower()])

    def write(self, rgb: Array, time_s: float) -> None:
        """Add a frame. One of another size is scaled to that of the first."""
        stream = self._stream = self._stream or self._add_stream(rgb.shape[1], rgb.shape[0])
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(stream.width, stream.height, "yuv420p")
        self._pts = max(round(time_s / _TICK), self._pts + 1)
        frame.pts, frame.time_base = self._pts, _TICK
        with self._explained():
            self._container.mux(stream.encode(frame))

    def __enter__(self) -> "VideoWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            with self._explained(), self._container:
                if self._stream:
                    self._container.mux(self._stream.encode())
            if self._stream:
                with self._explained():
                    self._partial.replace(self._path)
        finally:
            with suppress(OSError):
                self._partial.unlink()

    def _add_stream(self, width: int, height: int) -> Any:
        stream = self._container.add_stream("h264", self._rate, options={"preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = width + width % 2, height + height % 2, "yuv420p"
        stream.codec_context.time_base, stream.codec_context.colorspace = _TICK, _BT601
        return stream

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, av.FFmpegError) as error:
            raise InputError(
                f"Cannot write '{self._path}': {error.strerror}. Choose another --out."
            ) from error
