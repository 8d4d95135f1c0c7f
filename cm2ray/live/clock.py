"""Putting the timestamps of several feeds on one clock, which starts at the first reading."""

import math
import time
from datetime import datetime, timedelta
from threading import Lock

from cm2ray.live.feed import Reading

# A larger step between two timestamps is a reset, a gap or one wrong value.
_MAX_STEP_SECONDS = 10
# So is a forward step of more than this time and more than this many of the feed's intervals.
_MIN_JUMP_SECONDS = 1
_MIN_JUMP_INTERVALS = 4
# Feeds that can wait, and that start within this time of the first, start at the same moment.
_START_TOLERANCE_SECONDS = 0.5
# A device's clock may be this much slower than ours.
_MAX_DRIFT = 1e-3
# If every reading is this late for the duration, the feed's timestamps have lost time.
_MAX_DELAY_SECONDS = 0.5
_MAX_DELAY_DURATION_SECONDS = 2
_MIN_INTERVAL_SECONDS = 1e-4


class Origin:
    """The arrival of the first reading of any feed."""

    def __init__(self) -> None:
        self._arrival: float | None = None
        self._lock = Lock()

    def measure_elapsed(self, arrival: float) -> float:
        with self._lock:
            if self._arrival is None:
                self._arrival = arrival
            return max(arrival - self._arrival, 0)

    def convert_to_datetime(self, seconds: float) -> datetime:
        age_seconds = self.measure_elapsed(time.monotonic()) - seconds
        return datetime.now().astimezone() - timedelta(seconds=age_seconds)


class FeedClock:
    """Adds an offset to one feed's timestamps, which its first reading's arrival decides.

    With ``follows_arrival``, the offset follows the readings that were delayed least. That removes
    a feed's buffering and drift, which would move it against the other feeds. A recording starts
    at 0, however long it takes to open.
    """

    def __init__(self, origin: Origin, follows_arrival: bool, is_recording: bool = False) -> None:
        self._origin = origin
        self._follows_arrival = follows_arrival
        self._start_tolerance = math.inf if is_recording else _START_TOLERANCE_SECONDS
        self._offset: float | None = None
        self._interval = math.inf
        self._delay_start = math.inf
        self._previous_seconds = math.nan
        self._stray_seconds = math.nan
        self._latest_time = -math.inf

    def restart(self) -> None:
        """After a reconnection, the feed's timestamps may start anywhere."""
        self._offset = None

    def convert_time(self, reading: Reading) -> float | None:
        """The times increase. ``None`` is for a reading out of order, or the first after a jump."""
        step = reading.seconds - self._previous_seconds
        if self._offset is not None and self._is_jump(step):
            is_confirmed = abs(reading.seconds - self._stray_seconds) <= _MAX_STEP_SECONDS
            self._stray_seconds = reading.seconds
            if not is_confirmed:
                return None
            if step < 0:
                self.restart()
        if step > 0:
            self._interval = step
        self._stray_seconds = math.nan
        self._previous_seconds = reading.seconds
        self._offset = self._update_offset(reading, step)
        converted = reading.seconds + self._offset
        if converted < self._latest_time + _MIN_INTERVAL_SECONDS:
            return None
        self._latest_time = converted
        return converted

    def _is_jump(self, step: float) -> bool:
        max_forward_step = max(_MIN_JUMP_SECONDS, _MIN_JUMP_INTERVALS * self._interval)
        return step > max_forward_step or abs(step) > _MAX_STEP_SECONDS

    def _update_offset(self, reading: Reading, step: float) -> float:
        elapsed = self._origin.measure_elapsed(reading.arrival)
        if self._offset is None:
            if elapsed < self._start_tolerance and not self._follows_arrival:
                elapsed = 0
            return max(elapsed, self._latest_time) - reading.seconds
        if not self._follows_arrival:
            return self._offset
        arrival_offset = elapsed - reading.seconds
        delay = arrival_offset - self._offset
        self._delay_start = (
            min(self._delay_start, elapsed) if delay > _MAX_DELAY_SECONDS else math.inf
        )
        if delay > _MAX_STEP_SECONDS or elapsed - self._delay_start > _MAX_DELAY_DURATION_SECONDS:
            self._delay_start = math.inf
            return arrival_offset
        return min(self._offset + _MAX_DRIFT * abs(step), arrival_offset)
