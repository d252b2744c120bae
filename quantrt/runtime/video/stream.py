"""Run a model on each frame of a video."""

import weakref
from collections.abc import Callable
from functools import partial

from quantrt.runtime.request import Prediction
from quantrt.runtime.video.decode import Video
from quantrt.runtime.video.reader import FrameReader
from quantrt.runtime.video.source import VideoSource
from quantrt.tensors import Array
from quantrt.vision.frames import YuvFrame
from quantrt.vision.tracking import Tracker


class VideoStream:
    """An iterator of one `Prediction` for each frame. Close it, or drop it, to release the source.

    `name` is the source without any password, and `decoder` says what decodes it. `rate` is in frames per
    second, and `length` is the number of frames, if the source tells.
    """

    def __init__(
        self,
        source: VideoSource,
        predict: Callable[[Array | YuvFrame], Prediction],
        *,
        track: bool,
        hardware: bool,
        cuda: bool,
    ) -> None:
        self._predict, self._tracker, self._answered = predict, Tracker() if track else None, 0
        reader = FrameReader(source, partial(Video, source, hardware=hardware, cuda=cuda))
        self._frames, self._close = iter(reader), weakref.finalize(self, reader.close)
        self.name, self.live = source.name, source.live
        self.decoder, self.rate, self.length = reader.video.decoder, reader.video.rate, reader.video.length

    def __iter__(self) -> "VideoStream":
        return self

    def __next__(self) -> Prediction:
        index, frame = next(self._frames)
        prediction = self._predict(frame.pixels)
        if self._tracker:
            prediction.result = prediction.result.tracked(self._tracker)
        prediction.frame, prediction.time_s = index, round(frame.time_s, 6)
        prediction.dropped = index - self._answered
        self._answered += 1
        return prediction

    def close(self) -> None:
        """Stop decoding. Another thread may call this to end the iteration."""
        self._close()

    def __enter__(self) -> "VideoStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
