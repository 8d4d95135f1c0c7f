"""Reading many clips from a recording in one pass."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import av

from cm2ray.signals.frame_sources import (
    FrameSource,
    ImageSource,
    StackSource,
    VideoSource,
    open_recording,
)
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import Span, Timeline, UnreadableClipError
from cm2ray.signals.video import PredictionError

FrameSelector = Callable[[range], list[int]]
FrameConverter = Callable[[av.VideoFrame], object]


class DecodedSpan(NamedTuple):
    """The selected frames of one clip, converted, and the extent of the complete clip.

    ``warning`` is what the user should know about the recording, such as that it is cut short.
    """

    frames: list
    num_frames: int
    seconds: float | None
    start: float | None
    warning: str


SpanResult = tuple[Span, DecodedSpan | UnreadableClipError]
_SelectedFrames = Iterator[tuple[Span, list | UnreadableClipError]]


def read_clips(
    recording: Recording,
    spans: set[Span],
    select_frames: FrameSelector,
    convert_frame: FrameConverter,
) -> Iterator[SpanResult]:
    """Yield each span once, with its frames or its error, as soon as it is complete.

    ``select_frames`` chooses indices from a clip's range. Only those frames go
    through ``convert_frame``.
    """
    pending = set(spans)
    try:
        with open_recording(recording) as source:
            while pending:
                with suppress(PredictionError):
                    for span, result in _read_spans(source, pending, select_frames, convert_frame):
                        pending.remove(span)
                        yield span, result
    except UnreadableClipError as error:
        yield from ((span, error) for span in pending)


def read_timeline(recording: Recording) -> Timeline:
    """The frames' timestamps. Only a video whose packets do not give them is decoded."""
    with open_recording(recording) as source:
        return source.timeline


def _read_spans(
    source: FrameSource,
    spans: set[Span],
    select_frames: FrameSelector,
    convert_frame: FrameConverter,
) -> Iterator[SpanResult]:
    timeline = source.timeline
    warning = "; ".join(source.warnings)
    clips = {}
    errors = {}
    for span in spans:
        try:
            clips[span] = timeline.locate(span)
        except UnreadableClipError as error:
            errors[span] = UnreadableClipError(f"{error}; {warning}") if warning else error
    if isinstance(source, VideoSource):
        results = _collect_video_frames(source, clips, select_frames, convert_frame)
    else:
        results = _collect_images(source, clips, select_frames, convert_frame)
    for span, frames in results:
        if isinstance(frames, UnreadableClipError):
            yield span, frames
            continue
        indices = clips[span]
        seconds = timeline.get_duration(indices)
        yield span, DecodedSpan(frames, len(indices), seconds, timeline.get_start(indices), warning)
    # These come last, because decoding may correct the timeline.
    yield from errors.items()


def _collect_video_frames(
    source: VideoSource,
    clips: Mapping[Span, range],
    select_frames: FrameSelector,
    convert_frame: FrameConverter,
) -> _SelectedFrames:
    """Yield each clip once it is decoded, and buffer only the frames of pending clips."""
    selections = {span: select_frames(indices) for span, indices in clips.items()}
    reference_counts = Counter(index for indices in selections.values() for index in set(indices))
    pending_spans = sorted(clips, key=lambda span: clips[span].stop, reverse=True)
    buffered_frames: dict[int, object] = {}
    corrupt_indices: list[int] = []

    def release_clip() -> tuple[Span, list | UnreadableClipError]:
        span = pending_spans.pop()
        selected_frames = [buffered_frames[index] for index in selections[span]]
        for index in set(selections[span]):
            reference_counts[index] -= 1
            if not reference_counts[index]:
                del buffered_frames[index]
        position = bisect_left(corrupt_indices, clips[span].start)
        if position < len(corrupt_indices):
            return span, UnreadableClipError(f"it is corrupt at frame {corrupt_indices[position]}")
        return span, selected_frames

    if not pending_spans:
        return
    for index, frame in enumerate(source.decode_frames()):
        # A clip is released one frame after its last, so that a clip which runs to the end of the
        # file waits until the frame count is certain.
        while pending_spans and clips[pending_spans[-1]].stop <= index:
            yield release_clip()
        if not pending_spans:
            return
        if frame is None:
            corrupt_indices.append(index)
        if index in reference_counts:
            buffered_frames[index] = None if frame is None else convert_frame(frame)
    while pending_spans:
        yield release_clip()


def _collect_images(
    source: ImageSource | StackSource,
    clips: Mapping[Span, range],
    select_frames: FrameSelector,
    convert_frame: FrameConverter,
) -> _SelectedFrames:
    """A half-written image makes its clips unreadable, whether or not it is selected."""
    covered_indices = sorted({index for frames in clips.values() for index in frames})
    doubtful_indices = source.find_doubtful_frames(covered_indices)
    images: dict[int, object] = {}
    for span, frames in sorted(clips.items(), key=lambda item: item[1].start):
        # Overlapping clips reuse decoded images.
        images = {index: image for index, image in images.items() if index >= frames.start}
        indices = select_frames(frames)
        first = bisect_left(doubtful_indices, frames.start)
        stop = bisect_left(doubtful_indices, frames.stop)
        required_indices = {*indices, *doubtful_indices[first:stop]}
        try:
            for index in sorted(required_indices - images.keys()):
                images[index] = convert_frame(source.read_frame(index))
        except UnreadableClipError as error:
            yield span, error
        else:
            yield span, [images[index] for index in indices]
