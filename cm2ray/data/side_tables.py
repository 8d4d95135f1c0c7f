"""CM3T's side modalities of the kind ``array`` that are tables, with named channels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from cm2ray import storage
from cm2ray.data.side_alignment import SideRange
from cm2ray.signals.kinds import is_table
from cm2ray.signals.liveness import NoSignalError
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series import Channel, Series, describe_channel_mismatch
from cm2ray.signals.series_reading import has_timestamps, read_series, read_series_channels
from cm2ray.signals.spans import Span, UnreadableClipError, select_middle

_SAMPLED_FILE_COUNT = 25


def find_table_channels(recordings: Iterable[Recording]) -> tuple[Channel, ...]:
    """The most common channels of the first tables, or none if there is no readable table."""
    tables = sorted({recording.uri: recording for recording in recordings}.items())
    candidates = []
    for _, recording in islice((item for item in tables if is_table(item[0])), _SAMPLED_FILE_COUNT):
        # Extraction reports an unreadable file, with its row.
        with suppress(UnreadableClipError):
            candidates.append(read_series_channels(recording))
    counts = Counter(map(frozenset, candidates))
    return max(candidates, key=lambda channels: counts[frozenset(channels)], default=())


def _interpolate_channels(series: Series, channels: Sequence[Channel]) -> np.ndarray:
    """``(samples, channels)`` at even intervals, with missing values interpolated."""
    if mismatch := describe_channel_mismatch(series.channels, channels):
        raise UnreadableClipError(mismatch)
    indices = {channel.name: index for index, channel in enumerate(series.channels)}
    values = series.values[:, [indices[channel.name] for channel in channels]]
    if np.isnan(values).all():
        raise NoSignalError("it has no values in this clip")
    timestamps = series.timestamps
    even_timestamps = np.linspace(timestamps[0], timestamps[-1], len(timestamps))
    columns = []
    for channel, column in zip(channels, values.T, strict=True):
        is_present = np.isfinite(column)
        if not is_present.any():
            raise UnreadableClipError(f"its channel {channel.name} has no values in this clip")
        columns.append(np.interp(even_timestamps, timestamps[is_present], column[is_present]))
    return np.column_stack(columns).astype(np.float32)


def _select_values(
    series: Series | UnreadableClipError, channels: Sequence[Channel], fraction: float
) -> np.ndarray | UnreadableClipError:
    if isinstance(series, UnreadableClipError):
        return series
    try:
        values = _interpolate_channels(series, channels or series.channels)
    except UnreadableClipError as error:
        return error
    rows = select_middle(range(len(values)), fraction)
    return values[rows.start : rows.stop]


def read_table_ranges(
    recording: Recording, ranges: Iterable[SideRange], channels: Sequence[Channel]
) -> Iterator[tuple[SideRange, np.ndarray | UnreadableClipError]]:
    """Each range's values in the order of ``channels``, or of the file if there are none."""
    with storage.open_for_reading(recording.uri) as path:
        local_recording = recording._replace(uri=path)
        is_timed = has_timestamps(local_recording)
        ranges_by_span: dict[Span, list[SideRange]] = {}
        for side_range in ranges:
            span = Span() if side_range.is_entire_video and not is_timed else side_range.span
            ranges_by_span.setdefault(span, []).append(side_range)
        for span, series in read_series(local_recording, set(ranges_by_span)):
            for side_range in ranges_by_span[span]:
                yield side_range, _select_values(series, channels, side_range.fraction)
