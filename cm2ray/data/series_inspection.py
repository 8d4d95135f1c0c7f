"""What ``check`` reads of time series and audio."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.signals import audio
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series import Channel
from cm2ray.signals.series_reading import read_series, summarize_series
from cm2ray.signals.spans import Span, UnreadableClipError

_AUDIO_PART_SECONDS = 60


class SampleMetadata(NamedTuple):
    """``frames`` counts samples. Audio has no named ``channels``."""

    frames: int
    channel_count: int
    seconds: float | None
    warning: str = ""
    channels: tuple[Channel, ...] = ()


type _Results = Iterator[tuple[Span, SampleMetadata | UnreadableClipError]]


def inspect_series(recording: Recording, spans: set[Span]) -> _Results:
    for span, series in read_series(recording, spans):
        if isinstance(series, UnreadableClipError):
            yield span, series
            continue
        warnings = [series.warning] if series.warning else []
        if np.isnan(series.values).all():
            warnings.append("it has no values in this clip")
        sample_count, channel_count = series.values.shape
        warning = "; ".join(warnings)
        metadata = SampleMetadata(
            sample_count, channel_count, series.seconds, warning, series.channels
        )
        yield span, metadata


def inspect_uncut_series(recording: Recording) -> SampleMetadata:
    channels, sample_count, seconds, has_values, warnings = summarize_series(recording)
    if not has_values:
        warnings.append("it has no values")
    return SampleMetadata(sample_count, len(channels), seconds, "; ".join(warnings), channels)


def inspect_uncut_audio(recording: Recording) -> SampleMetadata:
    seconds = audio.read_audio_duration(recording)
    if seconds is None:
        raise UnreadableClipError("it has no audio track")
    # Like a clip, each part is checked for corrupt packets and for NaN.
    starts = range(0, max(int(seconds), 1), _AUDIO_PART_SECONDS)
    spans = {Span(start, end, "seconds") for start, end in pairwise([*starts, seconds])}
    for _, part in inspect_audio(recording, spans):
        if isinstance(part, UnreadableClipError):
            raise part
    sample_rate, channel_count = audio.read_audio_format(recording)
    return SampleMetadata(round(seconds * sample_rate), channel_count, seconds)


def _inspect_local_audio(recording: Recording, spans: set[Span]) -> _Results:
    audio_format = None
    for span, samples in audio.read_audio(recording, spans):
        if samples is None:
            yield span, UnreadableClipError("it has no audio track")
        elif isinstance(samples, UnreadableClipError):
            yield span, samples
        elif not np.isfinite(samples).all():
            yield span, UnreadableClipError("its audio holds NaN or infinity")
        else:
            audio_format = audio_format or audio.read_audio_format(recording)
            seconds = len(samples) / SAMPLE_RATE
            sample_count = round(seconds * audio_format.sample_rate)
            yield span, SampleMetadata(sample_count, audio_format.channel_count, seconds)


def inspect_audio(recording: Recording, spans: set[Span]) -> _Results:
    """The counts are those of the file, before it is resampled and mixed to one channel."""
    if storage.exists(recording.uri):
        with storage.open_for_reading(recording.uri) as path:
            yield from _inspect_local_audio(recording._replace(uri=path), spans)
    else:
        yield from _inspect_local_audio(recording, spans)


def find_majority_channels(clip_channels: Sequence[tuple[Channel, ...]]) -> list[Channel]:
    """The most common set of names, each with the unit that most clips state for it."""
    [(names, _)] = Counter(
        frozenset(channel.name for channel in channels) for channels in clip_channels
    ).most_common(1)
    unit_counts = Counter(
        channel for channels in clip_channels for channel in channels if channel.unit
    )
    units = dict(channel for channel, _ in reversed(unit_counts.most_common()))
    return [Channel(name, units.get(name, "")) for name in sorted(names)]
