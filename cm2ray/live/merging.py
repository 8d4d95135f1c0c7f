"""Merging the readings of the feeds' threads in the order of their times."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from threading import Condition

from cm2ray.live.feed import Reading

_MAX_QUEUED_READINGS = 2048
# How long a live reading waits for an earlier one of another feed.
_MAX_SKEW_SECONDS = 0.5


@dataclass
class _FeedQueue:
    timeout_seconds: float
    readings: deque[Reading] = field(default_factory=lambda: deque(maxlen=_MAX_QUEUED_READINGS))
    latest_seconds: float = -math.inf
    last_activity: float = field(default_factory=time.monotonic)
    is_finished: bool = False

    @property
    def has_ended(self) -> bool:
        return self.is_finished and not self.readings


class FeedMerger:
    """If ``is_live``, a full queue drops its oldest reading. Otherwise its feed waits.

    A feed is silent after its ``timeout_seconds`` without a reading, and then holds up no other.
    """

    def __init__(self, timeout_seconds: Mapping[str, float], is_live: bool) -> None:
        self._queues = {name: _FeedQueue(seconds) for name, seconds in timeout_seconds.items()}
        self._is_live = is_live
        self._condition = Condition()
        self._error: BaseException | None = None

    @property
    def is_finished(self) -> bool:
        with self._condition:
            have_ended = all(queue.has_ended for queue in self._queues.values())
            return have_ended and self._error is None

    @property
    def has_outage(self) -> bool:
        """Whether every feed is silent or has ended."""
        with self._condition:
            return all(queue.has_ended or self._is_silent(queue) for queue in self._queues.values())

    def list_silent_feeds(self) -> set[str]:
        with self._condition:
            return {name for name, queue in self._queues.items() if self._is_silent(queue)}

    def put_reading(self, name: str, reading: Reading) -> bool:
        """Returns whether another reading was dropped for it."""
        queue = self._queues[name]
        with self._condition:
            is_full = len(queue.readings) == _MAX_QUEUED_READINGS
            if is_full and not self._is_live:
                self._condition.wait_for(lambda: len(queue.readings) <= _MAX_QUEUED_READINGS // 2)
            queue.readings.append(reading)
            queue.latest_seconds = reading.seconds
            self._condition.notify_all()
        return is_full and self._is_live

    def finish_feed(self, name: str, error: BaseException | None = None) -> None:
        """``take_reading`` raises ``error``."""
        with self._condition:
            self._queues[name].is_finished = True
            self._error = self._error or error
            self._condition.notify_all()

    def take_reading(self, wait_seconds: float) -> tuple[str, Reading] | None:
        """The earliest reading and its feed, or ``None`` if none is ready in time."""
        with self._condition:
            if (name := self._find_ready_feed()) is None:
                self._condition.wait(wait_seconds)
                name = self._find_ready_feed()
            if self._error:
                raise self._error
            if name is None:
                return None
            queue = self._queues[name]
            queue.last_activity = time.monotonic()
            reading = queue.readings.popleft()
            if len(queue.readings) == _MAX_QUEUED_READINGS // 2:
                self._condition.notify_all()
            return name, reading

    def _is_silent(self, queue: _FeedQueue) -> bool:
        is_overdue = time.monotonic() - queue.last_activity > queue.timeout_seconds
        return is_overdue and not (queue.readings or queue.is_finished)

    def _find_ready_feed(self) -> str | None:
        heads = [
            (queue.readings[0], name) for name, queue in self._queues.items() if queue.readings
        ]
        if not heads:
            return None
        reading, name = min(heads, key=lambda head: head[0].seconds)
        if self._is_live and time.monotonic() - reading.arrival > _MAX_SKEW_SECONDS:
            return name
        for queue in self._queues.values():
            may_precede = queue.latest_seconds < reading.seconds and not queue.is_finished
            if may_precede and not self._is_silent(queue):
                return None
        return name
