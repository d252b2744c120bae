"""Open a video with FFmpeg, through PyAV, and decode its frames."""

import logging
import os
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from quantrt.console import count
from quantrt.errors import InputError
from quantrt.runtime.video import gstreamer
from quantrt.runtime.video.source import VideoSource
from quantrt.tensors import Array
from quantrt.vision.frames import Colorspace, YuvFrame
from quantrt.vision.images import MAX_PIXELS

# The time allowed to connect, and again for each read. A camera that is silent for longer is reconnected.
TIMEOUT_S = 10
_USUAL_RATE = 25
_MAX_THREADS = 8
_RESTART_S, _MIN_STEP_S = 0.5, 1e-5
_PLANAR_YUV = {f"yuv{full}{sampling}p" for full in ("", "j") for sampling in (420, 422, 444)}
# By FFmpeg's AVColorSpace. Like FFmpeg, this takes an unspecified one (2) for BT.601.
_COLORSPACES: dict[int, Colorspace] = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}
_FULL_RANGE = 2
_OPTIONS = {
    "file": {"protocol_whitelist": "file"},  # A playlist must not make it open URLs.
    # UDP loses packets under load. Frames that arrive while the rate is probed would all be stale.
    "rtsp": {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"},
    "camera": {},
}
_FIXES = {
    "file": "Check that it is a complete video file.",
    "rtsp": "Check the address, the path, the user name and the password.",
    "camera": "Check the device, and that you are in the group 'video'.",
}

logger = logging.getLogger("quantrt")


@dataclass(frozen=True, eq=False)
class Frame:
    pixels: YuvFrame | Array
    time_s: float


class Video:
    """One opened file, or one connection. Errors are InputError, and never hold the source's URL."""

    def __init__(self, source: VideoSource, *, hardware: bool, cuda: bool) -> None:
        self._source = source
        on_jetson = hardware and gstreamer.has_jetson_decoder()
        self._container = _open(source, cuda=hardware and cuda and not on_jetson)
        self._stream: Any = self._container.streams.best("video")
        if self._stream is None or self._stream.codec_context is None:
            self.close()
            raise InputError(f"'{source.name}' has no video that FFmpeg can decode. {_FIXES[source.kind]}")
        codec = self._stream.codec_context
        codec.options = {"max_pixels": str(MAX_PIXELS)}
        # Each frame thread delays a live stream by a frame, which only a very large one is worth.
        codec.thread_type = "SLICE" if source.live and codec.width <= 1920 else "AUTO"
        codec.thread_count = min(
            max(1, (os.cpu_count() or 1) // 2), _MAX_THREADS
        )  # The model needs the rest.
        self._elements = gstreamer.elements_for(self._stream) if on_jetson else None
        self.decoder = "nvv4l2decoder" if self._elements else "NVDEC" if codec.is_hwaccel else "the CPU"
        self.rate = float(self._stream.guessed_rate or _USUAL_RATE)
        duration_s = (self._container.duration or 0) / av.time_base
        # An estimate, where the container does not list its frames.
        self.length: int | None = self._stream.frames or round(duration_s * self.rate) or None

    def frames(self) -> Generator[Frame, None, None]:
        """Yield every frame, with its time since the first."""
        start_s, time_s = None, -1 / self.rate
        decoded = gstreamer.decode(self._stream, self._elements) if self._elements else self._decode()
        try:
            rotation = _stored_rotation(self._source) if self._elements and not self._source.live else 0
            with closing(decoded):
                for frame in decoded:
                    expected_s, stamp_s = time_s + 1 / self.rate, self._stamp_s(frame)
                    # A bare H.264 stream has no timestamps, and joined recordings start theirs again.
                    if stamp_s is None:
                        time_s = expected_s
                    elif start_s is None or stamp_s - start_s < time_s - _RESTART_S:
                        start_s, time_s = stamp_s - expected_s, expected_s
                    else:
                        time_s = max(stamp_s - start_s, time_s + _MIN_STEP_S)
                    yield Frame(_upright(_pixels(frame), rotation or frame.rotation), time_s)
        except av.FFmpegError as error:
            raise _failure("read", self._source, error) from None
        if time_s < 0:
            raise InputError(f"'{self._source.name}' has no readable frame. {_FIXES[self._source.kind]}")

    def close(self) -> None:
        self._container.close()

    def _stamp_s(self, frame: Any) -> float | None:
        ticks = frame.dts if self._container.format.name == "avi" else frame.pts  # AVI stores no other.
        return None if ticks is None else float(ticks * (frame.time_base or self._stream.time_base))

    def _decode(self) -> Generator[Any, None, None]:
        packets = damaged = 0
        for packet in self._container.demux(self._stream):
            packets += bool(packet.size)
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                damaged += 1
        # Only MP4's count is exact: an AVI also counts the frames that it skips.
        missing = self._stream.frames - packets if "mp4" in self._container.format.name else 0
        if (lost := damaged + max(missing, 0)) and not self._source.live:
            logger.warning("%r is damaged or cut off: it lacks %s.", self._source.name, count(lost, "frame"))


def _open(source: VideoSource, *, cuda: bool) -> Any:
    location = f"file:{Path(source.location).absolute()}" if source.kind == "file" else source.location
    options: dict[str, Any] = {
        "format": "v4l2" if source.kind == "camera" else None,
        "container_options": _OPTIONS[source.kind],
        "timeout": TIMEOUT_S if source.live else None,
        "metadata_errors": "replace",
    }
    if cuda:
        # A GPU or a container may lack NVDEC. `Video.decoder` says what is in use.
        with suppress(av.FFmpegError, RuntimeError, NotImplementedError):
            return av.open(location, hwaccel=HWAccel("cuda"), **options)
    try:
        return av.open(location, **options)
    except av.FFmpegError as error:
        raise _failure("open", source, error) from None


def _stored_rotation(source: VideoSource) -> int:
    """GStreamer's frames do not carry it, so one frame is decoded here."""
    with _open(source, cuda=False) as container:
        return next((int(frame.rotation) for frame in container.decode(container.streams.best("video"))), 0)


def _failure(verb: str, source: VideoSource, error: av.FFmpegError) -> InputError:
    reason = f"no answer in {TIMEOUT_S} s" if isinstance(error, av.ExitError) else error.strerror
    return InputError(f"Cannot {verb} '{source.name}': {reason}. {_FIXES[source.kind]}")


def _pixels(frame: Any) -> YuvFrame | Array:
    name, colorspace = frame.format.name, _COLORSPACES.get(frame.colorspace)
    if colorspace is None or (name != "nv12" and name not in _PLANAR_YUV):
        return np.asarray(frame.to_ndarray(format="rgb24"))
    luma, *chroma = _planes(frame)
    return YuvFrame(luma, chroma, colorspace, frame.color_range == _FULL_RANGE or "j" in name)


def _planes(frame: Any) -> Iterator[Array]:
    for index, plane in enumerate(frame.planes):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)
        if index and frame.format.name == "nv12":
            yield rows[:, : 2 * plane.width].reshape(plane.height, plane.width, 2)
        else:
            yield rows[:, : plane.width]


def _upright(pixels: YuvFrame | Array, degrees: int) -> YuvFrame | Array:
    """Phones store an upright video on its side, with the counterclockwise angle that shows it."""
    if not (turns := round(degrees / 90) % 4):
        return pixels
    return np.ascontiguousarray(np.rot90(pixels.to_rgb() if isinstance(pixels, YuvFrame) else pixels, turns))
