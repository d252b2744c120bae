"""Decode on a Jetson's hardware, which only GStreamer's `nvv4l2decoder` reaches.

FFmpeg still reads the source. A `gst-launch-1.0` child gets the packets and returns raw frames, both as
Matroska, which carries the timestamps. So no URL is on a command line, and no Python binding is needed.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import IO, Any

import av

from quantrt.errors import MachineError
from quantrt.files import decode_text

# By FFmpeg's name of the codec. `nvvidconv` copies frames out of the decoder's own memory.
JETSON_ELEMENTS = {
    "h264": "h264parse ! nvv4l2decoder ! nvvidconv",
    "hevc": "h265parse ! nvv4l2decoder ! nvvidconv",
}
_WITHOUT_TIMESTAMPS = ("h264", "hevc", "avi")  # Matroska needs each packet's presentation time.


@cache
def has_jetson_decoder() -> bool:
    return bool(shutil.which("gst-inspect-1.0")) and not any(
        subprocess.run(["gst-inspect-1.0", "--exists", element], capture_output=True).returncode
        for element in ("nvv4l2decoder", "nvvidconv", "h264parse", "matroskamux")
    )


def elements_for(stream: Any) -> str | None:
    """Return the elements that decode `stream`, or None if the CPU must."""
    codec = stream.codec_context
    # GStreamer pads each row of a plane to 4 bytes, and Matroska cannot say so.
    fits = codec.width and not codec.width % 8 and not codec.height % 2
    fits = fits and stream.container.format.name not in _WITHOUT_TIMESTAMPS
    return JETSON_ELEMENTS.get(codec.name) if fits and codec.pix_fmt in ("yuv420p", "yuvj420p") else None


def decode(stream: Any, elements: str) -> Generator[Any, None, None]:
    """Yield the PyAV frames of `stream`."""
    with tempfile.TemporaryFile() as log, ThreadPoolExecutor(1, "quantrt-packets") as pool:
        child, frames = _launch(elements, log)
        with child, frames:
            feeding = pool.submit(_feed, stream, child.stdin)
            try:
                with suppress(av.FFmpegError):  # The child's status and log say more.
                    yield from _frames(frames, stream.codec_context)
                status = child.wait()
            finally:
                child.kill()
                error = feeding.exception()
        if error:
            raise error
        if status:
            log.seek(0)
            lines = decode_text(log.read(1 << 16), "replace").splitlines()
            cause = next(
                (line for line in lines if line.startswith(("ERROR", "WARNING"))), f"status {status}"
            )
            raise MachineError(f"Hardware decoding failed ({cause}). Pass --no-hardware-decode.")


def _launch(elements: str, log: IO[bytes]) -> tuple["subprocess.Popen[bytes]", IO[bytes]]:
    # The frames have a pipe of their own, because NVIDIA's elements print on stdout.
    read_end, write_end = os.pipe()
    pipeline = (
        f"fdsrc ! matroskademux ! {elements} ! video/x-raw,format=I420 "
        f"! matroskamux streamable=true ! fdsink fd={write_end} sync=false"
    )
    frames = os.fdopen(read_end, "rb", buffering=0)
    try:
        child = subprocess.Popen(
            ["gst-launch-1.0", "--quiet", *pipeline.split()],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            bufsize=0,
            pass_fds=[write_end],
            start_new_session=True,  # Ctrl-C is for the parent.
        )
    finally:
        os.close(write_end)
    return child, frames


def _feed(stream: Any, pipe: Any) -> None:
    options = {"live": "1", "cluster_time_limit": "0", "flush_packets": "1"}
    with suppress(BrokenPipeError), pipe, av.open(pipe, "w", "matroska", options=options) as output:
        copy, last = output.add_stream_from_template(stream), 0
        for packet in stream.container.demux(stream):
            if packet.size:
                if packet.pts is None:  # As the first ones over RTSP often are.
                    packet.pts = packet.dts = last
                packet.stream, last = copy, packet.pts if packet.dts is None else packet.dts
                output.mux(packet)


def _frames(pipe: IO[bytes], codec: Any) -> Generator[Any, None, None]:
    with av.open(pipe, "r", "matroska", options={"fpsprobesize": "0"}, buffer_size=1 << 20) as container:
        for frame in container.decode(video=0):
            frame.colorspace, frame.color_range = codec.colorspace, codec.color_range
            yield frame
