"""Where a file's audio lies on the timeline of its video."""

from collections.abc import Sequence

# Timestamps are rounded, so they count only where they show a real gap or overlap.
_JITTER_SECONDS = 0.02
# Beside a video that runs on, a shorter step back only corrects the drift of the audio's clock.
_MAX_DRIFT_SECONDS = 0.5


class AudioTimeline:
    """Maps the timestamps of consecutive audio frames to seconds from the first video frame.

    Without a video, the origin is the first audio frame. Where timestamps restart, the video
    continues after its previous frame, and the audio takes the same offset.
    """

    def __init__(self, video_offsets: Sequence[float]) -> None:
        """``video_offsets`` are those of ``VideoTrack.list_clock_offsets``, or empty."""
        self._video_offsets = video_offsets
        self._offset = video_offsets[0] if video_offsets else None
        self._end_seconds: float | None = None

    def locate_frame(
        self, timestamp: float | None, duration: float, next_timestamp: float | None
    ) -> float:
        """The start of the next frame. All values are in seconds."""
        start = self._find_start(timestamp, duration, next_timestamp)
        self._end_seconds = start + duration
        return start

    def _find_start(
        self, timestamp: float | None, duration: float, next_timestamp: float | None
    ) -> float:
        previous_end = self._end_seconds
        if timestamp is None:
            return previous_end or 0
        if self._offset is None:
            self._offset = -timestamp
        if previous_end is None:
            return timestamp + self._offset
        jump = timestamp + self._offset - previous_end
        if abs(jump) <= _JITTER_SECONDS:
            return previous_end
        if next_timestamp is not None:
            next_jump = next_timestamp - duration + self._offset - previous_end
            if abs(next_jump) <= _JITTER_SECONDS:
                # Only this one timestamp is wrong.
                return previous_end
        if jump < 0:
            self._offset = self._choose_offset(self._offset, previous_end - timestamp)
        return timestamp + self._offset

    def _choose_offset(self, current_offset: float, gapless_offset: float) -> float:
        """The offset after a step back. ``gapless_offset`` continues after the previous frame."""
        if not self._video_offsets:
            return gapless_offset
        nearest = min(self._video_offsets, key=lambda offset: abs(offset - gapless_offset))
        if nearest > current_offset + _JITTER_SECONDS:
            return nearest
        is_drift = gapless_offset - current_offset <= _MAX_DRIFT_SECONDS
        return current_offset if is_drift else gapless_offset
