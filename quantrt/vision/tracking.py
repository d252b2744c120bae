"""Follow boxes from frame to frame, with Norfair's Kalman filters and IoU matching."""

import numpy as np

from quantrt.tensors import Array

# An object keeps its id while it is missed for as many frames as it was seen in, up to this many.
MAX_MISSED_FRAMES = 30
_MIN_IOU = 0.1


class Tracker:
    """Gives each object an id, counting from 1. Use one for each video. It needs the `video` extra."""

    def __init__(self) -> None:
        import norfair

        self._detection = norfair.Detection
        self._tracker = norfair.Tracker(
            "iou", distance_threshold=1 - _MIN_IOU, hit_counter_max=MAX_MISSED_FRAMES, initialization_delay=0
        )

    def update(self, boxes_xyxy: Array, class_ids: Array) -> Array:
        """Take the next frame's boxes, and return the id of each. A box matches only its own class."""
        track_ids = np.zeros(len(class_ids), np.int64)
        detections = [
            self._detection(box.reshape(2, 2), label=int(class_ids[row]), data=(track_ids, row))
            for row, box in enumerate(boxes_xyxy.astype(np.float64))
        ]
        for track in self._tracker.update(detections):
            frame_ids, row = track.last_detection.data
            if frame_ids is track_ids:  # Otherwise it was missed in this frame.
                track_ids[row] = track.id
        return track_ids
