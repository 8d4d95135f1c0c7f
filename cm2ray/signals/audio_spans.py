"""Cutting the mono samples of clips out of a recording's chunks, in one pass.

Axes: C channels, N samples.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from cm2ray.signals.audio_decoding import SAMPLE_RATE, AudioChunk
from cm2ray.signals.downmix import downmix_channels
from cm2ray.signals.spans import MAX_CLIP_SECONDS, Span, UnreadableClipError

# Audio often ends before the video. Silence pads this duration, or up to half of a clip.
_END_SLACK_SECONDS = 0.5

AudioResult = np.ndarray | None | UnreadableClipError


def _mix_chunks(chunks: list[AudioChunk], start: int, stop: int) -> AudioResult:
    """The mono samples from ``start`` up to ``stop``. Gaps stay silent."""
    buffers_by_channel_count: dict[int, np.ndarray] = {}
    for chunk in chunks:
        first, last = max(chunk.start, start), min(chunk.stop, stop)
        if first >= last:
            continue
        if chunk.samples_CN is None:
            return UnreadableClipError(f"its audio is corrupt at {first / SAMPLE_RATE:.2f} s")
        channel_count = len(chunk.samples_CN)
        if channel_count not in buffers_by_channel_count:
            shape = channel_count, stop - start
            buffers_by_channel_count[channel_count] = np.zeros(shape, np.float32)
        samples_CN = chunk.samples_CN[:, first - chunk.start : last - chunk.start]
        buffers_by_channel_count[channel_count][:, first - start : last - start] = samples_CN
    samples = np.zeros(stop - start, np.float32)
    for buffer_CN in buffers_by_channel_count.values():
        samples += downmix_channels(buffer_CN)
    return samples


def _assemble_span(span: Span, chunks: list[AudioChunk], decoded_seconds: float) -> AudioResult:
    end = decoded_seconds if span.end is None else span.end
    max_padding_seconds = max(_END_SLACK_SECONDS, (end - span.start) / 2)
    if span.start >= decoded_seconds or end > decoded_seconds + max_padding_seconds:
        return UnreadableClipError(
            f"{span.start:g} s to {end:g} s reaches past the end: "
            f"the audio lasts {decoded_seconds:.3f} s"
        )
    if end - span.start > MAX_CLIP_SECONDS:
        return UnreadableClipError(
            f"its audio is longer than {MAX_CLIP_SECONDS} s; give it a start and an end"
        )
    start = round(span.start * SAMPLE_RATE)
    return _mix_chunks(chunks, start, max(round(end * SAMPLE_RATE), start + 1))


def extract_spans(
    all_chunks: Iterable[AudioChunk], spans: set[Span]
) -> Iterator[tuple[Span, AudioResult]]:
    pending_spans = sorted(spans, key=lambda span: span.start, reverse=True)
    active_chunks: dict[Span, list[AudioChunk]] = {}
    decoded_count = 0
    for chunk in all_chunks:
        decoded_count = chunk.stop
        while pending_spans and pending_spans[-1].start * SAMPLE_RATE < decoded_count:
            active_chunks[pending_spans.pop()] = []
        for span, chunks in list(active_chunks.items()):
            chunks.append(chunk)
            end = span.start + MAX_CLIP_SECONDS + 1 if span.end is None else span.end
            if decoded_count >= SAMPLE_RATE * end:
                del active_chunks[span]
                yield span, _assemble_span(span, chunks, decoded_count / SAMPLE_RATE)
        if not (pending_spans or active_chunks):
            return
    for span in [*active_chunks, *pending_spans]:
        chunks = active_chunks.pop(span, [])
        yield span, _assemble_span(span, chunks, decoded_count / SAMPLE_RATE)
