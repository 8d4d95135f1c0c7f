"""Which frames of a recording belong to a clip, and which of those the model sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cm2ray.errors import UserError

MAX_CLIP_SECONDS = 600
MAX_CLIP_FRAMES = 100_000

# Where in each of a clip's equal parts a frame is taken. Evaluation uses the first.
PHASES = (1 / 2, 1 / 6, 5 / 6)

# Matroska rounds timestamps to a millisecond, and people round theirs likewise.
ROUNDING_SECONDS = 0.0011
END_SLACK_SECONDS = 0.1


class UnreadableClipError(UserError):
    """A recording, or one clip in it, cannot be read."""


class Span(NamedTuple):
    """A part of a recording, from 0 at its first frame. ``end`` is exclusive or absent.

    A side modality may use the unit ``shift``: the range of its video, offset by ``start`` seconds.
    """

    start: float = 0
    end: float | None = None
    unit: Literal["seconds", "frames", "shift"] = "frames"


WITH_VIDEO = Span(0, None, "shift")


@dataclass(frozen=True)
class Timeline:
    """``edges[n]`` is when frame n appears; the last entry is when the recording ends."""

    edges: np.ndarray
    timed: bool = True

    @classmethod
    def from_frame_rate(cls, frame_count: int, frame_rate: float | None) -> Timeline:
        """Without ``frame_rate``, only ranges in frames can be located."""
        return cls(np.arange(frame_count + 1) / (frame_rate or 1), bool(frame_rate))

    @classmethod
    def from_start_times(cls, seconds: np.ndarray) -> Timeline:
        """``seconds`` has two frames or more. The last one lasts as long as the median frame."""
        return cls(np.append(seconds, seconds[-1] + np.median(np.diff(seconds))))

    @classmethod
    def concatenate(cls, parts: Sequence[Timeline]) -> Timeline:
        offsets = np.cumsum([0, *(part.edges[-1] for part in parts)])
        starts = [part.edges[:-1] + offset for part, offset in zip(parts, offsets, strict=False)]
        return cls(np.concatenate([*starts, offsets[-1:]]), all(part.timed for part in parts))

    @property
    def seconds(self) -> float | None:
        return float(self.edges[-1]) if self.timed else None

    @property
    def num_frames(self) -> int:
        return len(self.edges) - 1

    def get_duration(self, frames: range) -> float | None:
        return float(self.edges[frames.stop] - self.edges[frames.start]) if self.timed else None

    def get_start(self, frames: range) -> float | None:
        return float(self.edges[frames.start]) if self.timed else None

    def locate(self, span: Span) -> range:
        """The indices of the frames in ``span``: never empty, and never past the end."""
        frames = (
            self._locate_by_index(span) if span.unit == "frames" else self._locate_by_time(span)
        )
        seconds = self.get_duration(frames) or 0
        if len(frames) > MAX_CLIP_FRAMES or seconds > MAX_CLIP_SECONDS:
            raise UnreadableClipError(
                f"the clip has {len(frames)} frames in {seconds:.0f} s; the limits are "
                f"{MAX_CLIP_FRAMES} frames and {MAX_CLIP_SECONDS} s. Give it a start and an end"
            )
        return frames

    def _locate_by_index(self, span: Span) -> range:
        frames = range(int(span.start), self.num_frames if span.end is None else int(span.end))
        if not frames or frames.stop > self.num_frames:
            raise UnreadableClipError(
                f"frames {frames.start} to {frames.stop} reach past the end: "
                f"the recording has {self.num_frames}"
            )
        return frames

    def _locate_by_time(self, span: Span) -> range:
        if not self.timed:
            raise UnreadableClipError(
                "its frames have no timestamps: give the range in frames, or add an fps column"
            )
        duration = float(self.edges[-1])
        end = duration if span.end is None else span.end
        slack = max(END_SLACK_SECONDS, duration / self.num_frames)
        if span.start >= duration or end > duration + slack:
            raise UnreadableClipError(
                f"{span.start:g} s to {end:g} s reaches past the end: "
                f"the recording lasts {duration:.3f} s"
            )
        limits = np.array([span.start, end]) - ROUNDING_SECONDS
        first, stop = map(int, np.searchsorted(self.edges[:-1], limits))
        if first < stop:
            return range(first, stop)
        # A span that falls between two frames gets the earlier frame, which is still displayed.
        return range(max(first - 1, 0), max(first, 1))


def select_middle(frames: range, fraction: float) -> range:
    length = max(round(fraction * len(frames)), 1)
    return frames[(len(frames) - length) // 2 :][:length]


def sample_frames(frames: range, count: int, phase: float) -> list[int]:
    """One frame from each of ``count`` equal parts of a clip. A short clip repeats frames."""
    return [frames[int((part + phase) * len(frames) / count)] for part in range(count)]


def spread_views(frames: range, count: int, fraction: float, num_views: int) -> list[int]:
    """``count`` frames for each view in turn, the most central view first.

    Views that see only a ``fraction`` of the clip run from its start to its end. Views of the
    complete clip take different frames from each of its parts.
    """
    window = select_middle(frames, fraction)
    indices = []
    for view in sorted(range(num_views), key=lambda view: abs(2 * view + 1 - num_views)):
        if window == frames or num_views == 1:
            indices += sample_frames(window, count, (view + 0.5) / num_views)
        else:
            first = (len(frames) - len(window)) * view // (num_views - 1)
            indices += sample_frames(frames[first:][: len(window)], count, PHASES[0])
    return indices
