"""What a video comes from, and a name for it that is safe to log."""

import os
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from quantrt.errors import InputError, MachineError

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".3gp", ".ogv", ".mxf"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".y4m"),
}
# pathlib makes one slash of the two.
_URL = re.compile(r"\s*([a-z][a-z0-9+.-]+://|rtsps?:)/*(.*)", re.IGNORECASE | re.DOTALL)
_HOST = re.compile(r"(?:[^/?#]*@)?((?:[\w.-]+|\[[\w:.]+\])(?::\d+)?)(?:[/?#][^@]*)?", re.DOTALL)
_CAMERAS = ("/dev/video", "/dev/v4l/")


@dataclass(frozen=True)
class VideoSource:
    kind: Literal["file", "rtsp", "camera"]
    name: str  # For messages and replies.
    location: str = field(repr=False)  # It may hold a password.

    @classmethod
    def of(cls, source: str | os.PathLike[str]) -> "VideoSource":
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"A video is a path, an rtsp:// URL or /dev/videoN, not {type(source).__name__}."
            )
        text = os.fspath(source)
        if not (url := _URL.fullmatch(text)):
            return cls("camera" if _is_camera(text) else "file", text, text)
        scheme, host = url[1].rstrip(":/").lower(), _HOST.fullmatch(url[2])
        # Cameras take passwords in the path and the query too, so only the host is shown.
        name = f"{scheme}://{host[1] if host else '...'}"
        if scheme not in ("rtsp", "rtsps"):
            raise InputError(f"Cannot open '{name}': only rtsp and rtsps URLs work. Download the file first.")
        return cls("rtsp", name, f"{scheme}://{url[2].strip()}")

    @property
    def live(self) -> bool:
        return self.kind != "file"


def is_video(source: object) -> bool:
    """Return whether `source` is a URL, a camera, or a file with a video's suffix."""
    if not isinstance(source, str | os.PathLike):
        return False
    text = os.fspath(source)
    is_file = Path(text).suffix.lower() in VIDEO_SUFFIXES and not Path(text).is_dir()
    return is_file or bool(_URL.match(text)) or _is_camera(text)


def require_extra(*modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise MachineError("Video needs the video extra. Install it: pip install 'quantrt[video]'")


def _is_camera(path: str) -> bool:
    return "\0" not in path and os.path.realpath(path).startswith(_CAMERAS)
