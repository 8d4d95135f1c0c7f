"""The recent frames of a stream's sensors, from which its windows are cut."""

import math
import os
import warnings
from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from statistics import median_low
from typing import Any

import numpy as np

from cm2ray.data.timing import MIN_COVERAGE
from cm2ray.errors import UserError
from cm2ray.signals.signal import StreamWindow

_MAX_FRAME_RATE = 1000
_INTERVAL_HISTORY_LENGTH = 32


class _SensorBuffer:
    """One sensor's encoded frames with their timestamps, in increasing order."""

    def __init__(self, window: float) -> None:
        self._window = window
        # Frames stay for a window and a step, and a step is at most a window.
        capacity = math.ceil(2 * window * _MAX_FRAME_RATE)
        self._frames: deque[tuple[float, Any]] = deque(maxlen=capacity)
        self._intervals: deque[float] = deque(maxlen=_INTERVAL_HISTORY_LENGTH)

    def require_in_order(self, seconds: float) -> None:
        """Raise ``UserError`` for a repeated timestamp, or one that two frames contradict."""
        if not self._frames:
            return
        last_seconds = self._frames[-1][0]
        precedes_two_frames = len(self._frames) > 1 and seconds <= self._frames[-2][0]
        if seconds == last_seconds or precedes_two_frames:
            raise UserError(
                f"a frame at {seconds} s follows one at {last_seconds} s. "
                "If the clock was reset, start a new stream"
            )

    def append(self, seconds: float, content: Any) -> None:
        if self._frames and seconds < self._frames[-1][0]:
            emit_warning("A frame was dropped, because the next frame's timestamp is earlier.")
            self._frames.pop()
        if self._frames:
            self._intervals.append(seconds - self._frames[-1][0])
        if len(self._frames) == self._frames.maxlen:
            emit_warning(
                f"The frame rate is above {_MAX_FRAME_RATE}. Are the frames' times in seconds?"
            )
        self._frames.append((seconds, content))

    def take_window(self, end: float) -> StreamWindow | None:
        """The window before ``end``, or ``None`` if outages cover too much of it."""
        start = end - self._window
        while self._frames and self._frames[0][0] < start:
            self._frames.popleft()
        frames = list(takewhile(lambda frame: frame[0] < end, self._frames))
        if len(frames) < 2:
            return None
        timestamps, contents = zip(*frames, strict=True)
        # The lower bound tolerates frames that arrive in bursts, whose median interval is near 0.
        usual_interval = median_low(self._intervals)
        max_gap = np.clip(2.5 * usual_interval, self._window / 8, self._window / 2)
        gaps = np.diff([start, *timestamps, end])
        covered_seconds = gaps[gaps <= max_gap].sum()
        if covered_seconds < MIN_COVERAGE * self._window:
            return None
        return StreamWindow(contents, np.array(timestamps), start, self._window)


class Session:
    """Frames whose timestamps follow each other with no jump of more than a window."""

    def __init__(self, sensors: Iterable[str], window: float, start: float) -> None:
        self.buffers = {name: _SensorBuffer(window) for name in sensors}
        self.latest_seconds = start
        self.next_window_end = start + window
        self._window = window

    def accepts(self, seconds: float) -> bool:
        return abs(seconds - self.latest_seconds) <= self._window


def emit_warning(message: str) -> None:
    """Python remembers each distinct warning, so ``message`` must not contain a timestamp."""
    warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__),))
