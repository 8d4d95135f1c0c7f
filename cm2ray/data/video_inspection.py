"""What ``check`` reads of videos and directories of frames."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import av

from cm2ray.signals.clip_reading import read_clips, read_timeline
from cm2ray.signals.pixels import Orientation, extract_readings
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import MAX_CLIP_FRAMES, MAX_CLIP_SECONDS, Span, UnreadableClipError


class ClipMetadata(NamedTuple):
    frames: int
    width: int
    height: int
    is_16_bit: bool
    seconds: float | None
    warning: str


class _FrameFormat(NamedTuple):
    width: int
    height: int
    is_16_bit: bool


def _get_frame_format(frame: av.VideoFrame) -> _FrameFormat:
    is_transposed = Orientation.from_frame(frame).transpose
    width, height = (frame.height, frame.width) if is_transposed else (frame.width, frame.height)
    return _FrameFormat(width, height, extract_readings(frame) is not None)


def inspect_video(
    recording: Recording, spans: set[Span]
) -> Iterator[tuple[Span, ClipMetadata | UnreadableClipError]]:
    for span, decoded in read_clips(recording, spans, list, _get_frame_format):
        if isinstance(decoded, UnreadableClipError):
            yield span, decoded
            continue
        width, height, _ = decoded.frames[0]
        is_16_bit = all(frame.is_16_bit for frame in decoded.frames)
        metadata = ClipMetadata(
            decoded.num_frames, width, height, is_16_bit, decoded.seconds, decoded.warning
        )
        yield span, metadata


def _divide_recording(recording: Recording) -> set[Span]:
    """Consecutive spans of about half of a clip's limits, which leaves room for uneven frames."""
    timeline = read_timeline(recording)
    starts = [0]
    while True:
        next_start = starts[-1] + MAX_CLIP_FRAMES // 2
        if timeline.timed:
            end_seconds = timeline.edges[starts[-1]] + MAX_CLIP_SECONDS / 2
            next_start = min(next_start, int(timeline.edges.searchsorted(end_seconds)))
        if next_start >= timeline.num_frames:
            return {Span(start, end) for start, end in pairwise(starts)} | {Span(starts[-1])}
        starts.append(next_start)


def inspect_uncut_video(recording: Recording) -> ClipMetadata:
    """Decode a recording of any length in one pass."""
    parts = []
    for _, part in inspect_video(recording, _divide_recording(recording)):
        if isinstance(part, UnreadableClipError):
            raise part
        parts.append(part)
    return parts[0]._replace(
        frames=sum(part.frames for part in parts),
        is_16_bit=all(part.is_16_bit for part in parts),
        seconds=sum(part.seconds or 0 for part in parts) or None,
    )
