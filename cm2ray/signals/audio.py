"""The audio of clips, from a video or an audio file, as 16 kHz mono.

Axes: C channels, N samples.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.signals.audio_decoding import (
    SAMPLE_RATE,
    AudioChunk,
    decode_audio_chunks,
    decode_audio_frames,
)
from cm2ray.signals.audio_spans import AudioResult, extract_spans
from cm2ray.signals.audio_timing import AudioTimeline
from cm2ray.signals.containers import list_video_streams, open_media
from cm2ray.signals.frame_sources import VideoSource, open_recording
from cm2ray.signals.recordings import Recording
from cm2ray.signals.spans import Span, Timeline, UnreadableClipError
from cm2ray.signals.video import VideoTrack


class AudioFormat(NamedTuple):
    sample_rate: int
    channel_count: int


class _Part(NamedTuple):
    """One local file of a recording. ``track`` is its video, if it has one."""

    path: str
    track: VideoTrack | None


def _has_audio(path: str) -> bool:
    with open_media(path) as container:
        return bool(container.streams.audio)


def _open_parts(recording: Recording, resources: ExitStack) -> list[_Part]:
    """The recording's files in order. It is empty if none of them has audio."""
    if not storage.exists(recording.uri):
        source = resources.enter_context(open_recording(recording))
        tracks = source.tracks.values() if isinstance(source, VideoSource) else ()
        parts = [_Part(track.path, track) for track in tracks]
        return parts if any(_has_audio(part.path) for part in parts) else []
    path = resources.enter_context(storage.open_for_reading(recording.uri))
    with open_media(path) as container:
        if not container.streams.audio:
            return []
        if not list_video_streams(container):
            return [_Part(path, None)]
    return [_Part(path, VideoTrack(path, recording.track, recording.sensor))]


def _decode_parts(parts: list[_Part]) -> Iterator[AudioChunk]:
    """Each part's audio starts where its video does, and ends where the next part's starts."""
    part_start_seconds = 0.0
    for index, (path, track) in enumerate(parts):
        timeline = AudioTimeline(track.list_clock_offsets() if track else [])
        shift = round(part_start_seconds * SAMPLE_RATE)
        part_start_seconds += (track and track.timeline.seconds) or 0
        max_stop = round(part_start_seconds * SAMPLE_RATE) if index + 1 < len(parts) else math.inf
        with open_media(path) as container:
            if not container.streams.audio:
                continue
            for start, stop, samples_CN in decode_audio_chunks(container, timeline):
                if stop > 0 and start + shift < max_stop:
                    yield AudioChunk(start + shift, stop + shift, samples_CN)


def _convert_to_seconds(span: Span, timeline: Timeline | None) -> Span:
    """``timeline`` is that of the recording's video, if it has one."""
    if span.unit != "frames" or span == Span():
        return span._replace(unit="seconds")
    if timeline is None:
        raise UnreadableClipError("an audio file has no frames: give its range in seconds")
    if not timeline.timed:
        raise UnreadableClipError("its frames have no timestamps: give the range in seconds")
    frames = timeline.locate(span)
    return Span(float(timeline.edges[frames.start]), float(timeline.edges[frames.stop]), "seconds")


def _read_parts(parts: list[_Part], spans: set[Span]) -> Iterator[tuple[Span, AudioResult]]:
    timelines = [part.track.timeline for part in parts if part.track]
    timeline = Timeline.concatenate(timelines) if timelines else None
    requested_spans: dict[Span, list[Span]] = {}
    for span in spans:
        try:
            requested_spans.setdefault(_convert_to_seconds(span, timeline), []).append(span)
        except UnreadableClipError as error:
            yield span, error
    for span_in_seconds, result in extract_spans(_decode_parts(parts), set(requested_spans)):
        yield from ((span, result) for span in requested_spans[span_in_seconds])


def read_audio(recording: Recording, spans: set[Span]) -> Iterator[tuple[Span, AudioResult]]:
    """Yield each span once from one pass. A span in frames counts those of the recording's video.

    The result is ``None`` if the recording has no audio stream.
    """
    pending_spans = set(spans)
    try:
        with ExitStack() as resources:
            parts = _open_parts(recording, resources)
            if not parts:
                yield from ((span, None) for span in spans)
                return
            for span, result in _read_parts(parts, spans):
                pending_spans.remove(span)
                yield span, result
    except UnreadableClipError as error:
        yield from ((span, error) for span in pending_spans)


def read_audio_format(recording: Recording) -> AudioFormat:
    """The format that the recording's audio starts with."""
    with ExitStack() as resources:
        for part in _open_parts(recording, resources):
            with open_media(part.path) as container:
                if container.streams.audio:
                    for frame in filter(None, decode_audio_frames(container)):
                        return AudioFormat(frame.sample_rate, frame.layout.nb_channels)
    raise UnreadableClipError("it has no audio track")


def read_audio_duration(recording: Recording) -> float | None:
    """Where ``read_audio`` ends, in seconds. It is ``None`` without an audio stream."""
    with ExitStack() as resources:
        parts = _open_parts(recording, resources)
        if not parts:
            return None
        return max((chunk.stop for chunk in _decode_parts(parts)), default=0) / SAMPLE_RATE


def iterate_audio_blocks(recording: Recording) -> Iterator[tuple[int, np.ndarray]]:
    """The index of each block's first sample, and its ``(C, N)``. Corrupt packets are skipped."""
    with ExitStack() as resources:
        parts = _open_parts(recording, resources)
        if not parts:
            raise UnreadableClipError("it has no audio track")
        for chunk in _decode_parts(parts):
            if chunk.samples_CN is not None:
                yield chunk.start, chunk.samples_CN
