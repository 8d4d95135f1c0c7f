"""Finding the clips that have frames in common, by the content of their recordings."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from cm2ray.signals.clip_reading import read_timeline
from cm2ray.signals.kinds import get_file_kind
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.series_reading import read_series_timeline
from cm2ray.signals.spans import Span, Timeline, UnreadableClipError

# Ranges in a manifest may overlap because of rounding alone. No frame is that short.
_TOLERANCE = 0.002


class _Interval[T](NamedTuple):
    start: float
    end: float
    value: T


def _choose_later[T](first: _Interval[T], second: _Interval[T]) -> _Interval[T]:
    return second if second.end > first.end else first


class _SortedIntervals[T]:
    def __init__(self, intervals: list[_Interval[T]]) -> None:
        intervals.sort(key=lambda interval: interval.start)
        self._starts = [interval.start for interval in intervals]
        # For each prefix, the interval that ends last.
        self._furthest = list(accumulate(intervals, _choose_later))

    def find_overlap(self, start: float, end: float) -> T | None:
        prefix_length = bisect_left(self._starts, end - _TOLERANCE)
        if prefix_length and self._furthest[prefix_length - 1].end > start + _TOLERANCE:
            return self._furthest[prefix_length - 1].value
        return None


class OverlapIndex[T]:
    """Spans of recordings, each with the key of the recording's content and a value."""

    def __init__(self, entries: Iterable[tuple[str, Span, T]]) -> None:
        grouped: dict[tuple[str, str], list[_Interval[T]]] = {}
        for content_key, span, value in entries:
            unit = "file" if span == Span() else span.unit
            interval = _Interval(span.start, span.end or math.inf, value)
            grouped.setdefault((content_key, unit), []).append(interval)
        self._intervals = {key: _SortedIntervals(group) for key, group in grouped.items()}
        self._timelines: dict[Recording, Timeline] = {}

    def find_overlap(self, content_key: str, source: Source) -> T | None:
        """The value of a span that has frames in common with ``source``, if any."""
        for unit in ("file", "frames", "seconds"):
            if intervals := self._intervals.get((content_key, unit)):
                value = intervals.find_overlap(*self._convert_bounds(source, unit))
                if value is not None:
                    return value
        return None

    def _convert_bounds(self, source: Source, unit: str) -> tuple[float, float]:
        """The start and end of ``source`` in ``unit``. Only another unit needs the file."""
        recording, span = source
        if unit in ("file", span.unit) or span == Span():
            return span.start, span.end or math.inf
        try:
            if recording not in self._timelines:
                is_series = get_file_kind(recording.uri) == "series"
                read = read_series_timeline if is_series else read_timeline
                self._timelines[recording] = read(recording)
            timeline = self._timelines[recording]
            frames = timeline.locate(span)
        except UnreadableClipError:
            # The clip's reader reports this, with the cause.
            return 0, 0
        if unit == "frames":
            return frames.start, frames.stop
        if not timeline.timed:
            return 0, math.inf
        end = min(timeline.edges[frames.stop - 1] + 1e-2, timeline.edges[frames.stop])
        return float(timeline.edges[frames.start]), float(end)
