"""Decode on a thread of its own, so that decoding overlaps inference."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing

from quantrt.errors import InputError
from quantrt.runtime.video.decode import Frame, Video
from quantrt.runtime.video.source import VideoSource

MAX_WAITING = 8
# A network delivers frames in bursts. Those that the consumer can work off within this time are not stale.
MAX_BACKLOG_S = 0.1
RETRY_S = (0.25, 0.5, 1, 2, 5)
# A fast consumer is woken for several frames of a file at once, so that its code stays in the CPU's cache.
# It also looks by itself now and then, since the file may be a slow pipe.
_GROUP, _MAX_GROUP_WAIT_S = 6, 0.05

logger = logging.getLogger("quantrt")


class FrameReader:
    """Iterate over it for (index, frame) pairs, and then close it.

    A file waits for the consumer. A live source drops stale frames instead, and reconnects without limit.
    Only the first connection's failure is raised, since that is most likely a wrong address or password.
    """

    def __init__(self, source: VideoSource, open_video: Callable[[], Video]) -> None:
        self.video = open_video()
        self._source, self._open_video = source, open_video
        self._waiting: deque[tuple[int, Frame]] = deque(maxlen=MAX_WAITING)
        self._changed, self._closed = threading.Condition(), threading.Event()
        self._decoded, self._ended = 0, False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="quantrt-video", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[tuple[int, Frame]]:
        busy_s = 0.0
        while True:
            with self._changed:
                while not (self._waiting or self._ended or self._closed.is_set()):
                    self._changed.wait(None if self._source.live else _MAX_GROUP_WAIT_S)
                if not self._waiting or self._closed.is_set():
                    break
                while self._source.live and (len(self._waiting) - 1) * busy_s > MAX_BACKLOG_S:
                    self._waiting.popleft()
                entry = self._waiting.popleft()
                self._changed.notify_all()
            started = time.monotonic()
            yield entry
            busy_s = time.monotonic() - started
        if self._error:
            raise self._error

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        # A thread that waits for a silent camera ends by itself, at the time-out.
        self._thread.join(1 if self._source.live else None)

    def _run(self) -> None:
        try:
            if self._source.live:
                self._follow()
            else:
                self._read(self.video, lambda frame: frame)
        except Exception as error:
            self._error = error
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read(self, video: Video, retimed: Callable[[Frame], Frame]) -> None:
        with closing(video), closing(video.frames()) as frames:
            for frame in frames:
                with self._changed:
                    self._changed.wait_for(self._may_add)
                    if self._closed.is_set():
                        return
                    self._waiting.append((self._decoded, retimed(frame)))
                    self._decoded += 1
                    if self._source.live or len(self._waiting) >= _GROUP:
                        self._changed.notify_all()

    def _may_add(self) -> bool:
        return self._source.live or len(self._waiting) < MAX_WAITING or self._closed.is_set()

    def _follow(self) -> None:
        video: Video | None = self.video
        clock, failures, logged = _Clock(), 0, None
        while not self._closed.is_set():
            decoded, reason = self._decoded, f"{self._source.name!r} has ended."
            try:
                self._read(video or self._open_video(), clock.retimed)
            except InputError as error:
                reason = str(error)
            video, failures = None, 0 if self._decoded > decoded else failures + 1
            if not self._closed.is_set() and (not failures or reason != logged):
                logger.warning("%s Reconnecting.", logged := reason)
            self._closed.wait(RETRY_S[min(failures, len(RETRY_S) - 1)])


class _Clock:
    """Continues the time across connections, each of which starts at 0, by the length of the outage."""

    def __init__(self) -> None:
        self._offset_s = self._last_s = 0.0
        self._last_arrival: float | None = None

    def retimed(self, frame: Frame) -> Frame:
        now = time.monotonic()
        if frame.time_s == 0 and self._last_arrival is not None:
            self._offset_s = self._last_s + now - self._last_arrival
        self._last_arrival, self._last_s = now, self._offset_s + frame.time_s
        return Frame(frame.pixels, self._last_s)
