"""Decoding a container's audio track into consecutive chunks at 16 kHz.

Axes: C channels, N samples.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from cm2ray.signals.audio_timing import AudioTimeline

SAMPLE_RATE = 16_000
# FFmpeg's resampler takes no more.
_MAX_RESAMPLER_CHANNELS = 64


class _Block(NamedTuple):
    """Resampled audio, or ``None`` for a corrupt packet. ``timestamp`` is in seconds."""

    timestamp: float | None
    samples_CN: np.ndarray | None


class AudioChunk(NamedTuple):
    """A block whose samples have the indices from ``start`` up to ``stop`` in the recording."""

    start: int
    stop: int
    samples_CN: np.ndarray | None


def _select_stream(container: InputContainer) -> av.AudioStream:
    """The track that a player would choose."""
    streams = container.streams.audio
    return next((s for s in streams if Disposition.default in s.disposition), streams[0])


def decode_audio_frames(container: InputContainer) -> Iterator[av.AudioFrame | None]:
    """``None`` marks a corrupt packet."""
    for packet in container.demux(_select_stream(container)):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            yield None


def _get_audio_format(frame: av.AudioFrame | None) -> tuple[str, str, int] | None:
    """The format can change within a broadcast or a concatenated recording."""
    return None if frame is None else (frame.format.name, frame.layout.name, frame.sample_rate)


def get_frame_samples(frame: av.AudioFrame) -> np.ndarray:
    """``(C, N)``."""
    if frame.format.is_planar:
        return frame.to_ndarray()
    return frame.to_ndarray().reshape(-1, frame.layout.nb_channels).T


def _split_channels(frame: av.AudioFrame) -> Iterator[av.AudioFrame]:
    """Frames of few enough channels for the resampler."""
    if frame.layout.nb_channels <= _MAX_RESAMPLER_CHANNELS:
        yield frame
        return
    samples_CN = get_frame_samples(frame)
    for first in range(0, len(samples_CN), _MAX_RESAMPLER_CHANNELS):
        part_CN = samples_CN[first : first + _MAX_RESAMPLER_CHANNELS]
        interleaved = part_CN.T.flatten()[None]
        layout = f"{len(part_CN)} channels"
        part = av.AudioFrame.from_ndarray(interleaved, frame.format.packed.name, layout)
        part.sample_rate = frame.sample_rate
        part.pts = frame.pts
        part.time_base = frame.time_base
        yield part


def _resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[_Block]:
    """``frames`` have one format. Each part of their channels has its own resampler."""
    resamplers: dict[int, av.AudioResampler] = defaultdict(
        lambda: av.AudioResampler("flt", rate=SAMPLE_RATE)
    )
    for frame in frames:
        parts = enumerate(_split_channels(frame))
        yield from _join_channels(resamplers[index].resample(part) for index, part in parts)
    # None flushes a resampler.
    yield from _join_channels(resampler.resample(None) for resampler in resamplers.values())


def _join_channels(frames_by_part: Iterable[list[av.AudioFrame]]) -> Iterator[_Block]:
    for parts in zip(*frames_by_part, strict=True):
        yield _Block(parts[0].time, np.concatenate([get_frame_samples(part) for part in parts]))


def resample_samples(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Mono float32 ``samples`` at ``SAMPLE_RATE``."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
    frame.sample_rate = sample_rate
    blocks = [block.samples_CN for block in _resample_frames([frame])]
    return np.concatenate([samples[:0], *(block[0] for block in blocks if block is not None)])


def _decode_blocks(container: InputContainer) -> Iterator[_Block]:
    for audio_format, frames in groupby(decode_audio_frames(container), _get_audio_format):
        if audio_format is None:
            yield _Block(None, None)
        else:
            yield from _resample_frames(filter(None, frames))


def decode_audio_chunks(container: InputContainer, timeline: AudioTimeline) -> Iterator[AudioChunk]:
    """The chunks never overlap: where blocks do, the earlier one is kept."""
    previous_stop = None
    for block, next_block in pairwise(chain(_decode_blocks(container), [_Block(None, None)])):
        if block.samples_CN is None:
            # A file that was cut from a longer one may start or end inside a packet.
            if previous_stop is not None and next_block.timestamp is not None:
                yield AudioChunk(previous_stop, previous_stop + 1, None)
            continue
        sample_count = block.samples_CN.shape[1]
        duration = sample_count / SAMPLE_RATE
        seconds = timeline.locate_frame(block.timestamp, duration, next_block.timestamp)
        start = round(seconds * SAMPLE_RATE)
        overlap = 0 if previous_stop is None else max(previous_stop - start, 0)
        if overlap < sample_count:
            previous_stop = start + sample_count
            yield AudioChunk(start + overlap, previous_stop, block.samples_CN[:, overlap:])
