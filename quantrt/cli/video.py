"""`quantrt predict` on one video or camera."""

from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantrt.console import count, note, some, track

if TYPE_CHECKING:
    from quantrt.runtime.video.stream import VideoStream


def video_replies(
    stream: "VideoStream", target: Path | None, progress: bool
) -> Generator[dict[str, Any], None, None]:
    """Yield each frame's reply, and draw the frames into `target`. Close it to finish the file."""
    from quantrt.runtime.video.writer import VideoWriter

    frames = dropped = 0
    note(f"{stream.name}: decoding on {stream.decoder}" + (". Ctrl-C stops." if stream.live else ""))
    with ExitStack() as stack:
        stack.enter_context(stream)
        writer = stack.enter_context(VideoWriter(target, stream.rate)) if target else None
        try:
            for prediction in track(stream, "Frames", stream.length) if progress else stream:
                frames, dropped = frames + 1, prediction.dropped or 0
                if writer:
                    writer.write(prediction.draw(), prediction.time_s or 0)
                yield {"file": stream.name, **prediction.to_dict()}
        finally:
            stack.close()
            saved = f", saved {target}" if target and frames else ""
            note(f"{stream.name}: {count(frames, 'frame')}, {dropped} dropped{saved}")


def describe_frame(reply: dict[str, Any]) -> str:
    """Format a frame's reply as one line."""
    from quantrt.vision.tasks import list_reply

    heading, rows = list_reply(reply)
    labels = [label for label, _ in rows]
    return f"frame {reply['frame']} at {reply['time_s']:.2f} s: {heading}" + (
        f" ({some(labels)})" if rows else ""
    )
