"""Reading clips of a time series from text, Parquet and NumPy files, in one pass."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.signals.recordings import Recording
from cm2ray.signals.sample_stream import SampleStream
from cm2ray.signals.series import Channel, Series
from cm2ray.signals.series_arrays import open_array, stream_array
from cm2ray.signals.series_columns import NoSeriesError
from cm2ray.signals.series_spans import SpanCutter, SpanResult, StreamExtent
from cm2ray.signals.series_text import open_text_table
from cm2ray.signals.series_timing import stream_table
from cm2ray.signals.spans import Span, Timeline, UnreadableClipError
from cm2ray.signals.text_encoding import open_text, read_text_head


@contextmanager
def open_series_stream(recording: Recording) -> Iterator[SampleStream]:
    if not storage.exists(recording.uri):
        raise UnreadableClipError("there is no such file")
    with storage.open_for_reading(recording.uri) as path, open(path, "rb") as file:
        signature = file.peek(len(np.lib.format.MAGIC_PREFIX))
        if signature.startswith(np.lib.format.MAGIC_PREFIX) or path.lower().endswith(".npy"):
            yield stream_array(partial(open_array, path), recording.fps)
        elif signature.startswith(b"PAR1"):
            from cm2ray.signals.series_parquet import open_parquet_table

            with open_parquet_table(path) as table:
                yield stream_table(table, recording.fps)
        else:
            with open_text(file) as text:
                yield stream_table(open_text_table(text), recording.fps)


def read_series(recording: Recording, spans: set[Span]) -> Iterator[SpanResult]:
    """Yield each span once, with its samples or its error, as soon as it is complete.

    Seconds count from the first sample, and frames count samples. A span in a gap has no samples.
    """
    pending_spans = set(spans)
    try:
        with open_series_stream(recording) as stream:
            for span, result in SpanCutter(stream).cut_spans(spans):
                pending_spans.remove(span)
                yield span, result
    except UnreadableClipError as error:
        yield from ((span, error) for span in pending_spans)


def read_series_duration(recording: Recording) -> float | None:
    """In seconds. It is ``None`` without timestamps or a sample rate."""
    with open_series_stream(recording) as stream:
        if not stream.is_timed:
            return None
        extent = StreamExtent(stream)
        for block in stream.blocks:
            extent.add_block(block)
        return extent.compute_duration()


class SeriesSummary(NamedTuple):
    """``seconds`` is ``None`` without timestamps. ``has_values`` is false if all are NaN."""

    channels: tuple[Channel, ...]
    sample_count: int
    seconds: float | None
    has_values: bool
    warnings: list[str]


def summarize_series(recording: Recording) -> SeriesSummary:
    """Read a series of any length, with one block in memory."""
    with open_series_stream(recording) as stream:
        extent = StreamExtent(stream)
        has_values = False
        for block in stream.blocks:
            extent.add_block(block)
            has_values = has_values or not np.isnan(block.values).all()
        seconds = extent.compute_duration() if stream.is_timed else None
        warnings = list(stream.warnings)
        return SeriesSummary(stream.channels, extent.sample_count, seconds, has_values, warnings)


def read_series_timeline(recording: Recording) -> Timeline:
    """Every sample's timestamp, which takes 8 bytes of memory for each."""
    with open_series_stream(recording) as stream:
        extent = StreamExtent(stream)
        timestamps = []
        for block in stream.blocks:
            extent.add_block(block)
            timestamps.append(block.timestamps)
        return Timeline(np.concatenate([*timestamps, [extent.compute_duration()]]), stream.is_timed)


def read_series_channels(recording: Recording) -> tuple[Channel, ...]:
    """The channels, from the start of the file."""
    with open_series_stream(recording) as stream:
        return stream.channels


def has_timestamps(recording: Recording) -> bool:
    """Whether the file or a sample rate gives each sample a time."""
    with open_series_stream(recording) as stream:
        return stream.is_timed


def convert_series_array(array: np.ndarray, sample_rate: float | None) -> Series:
    """The first axis is time, and the others are channels. A structured array names them."""
    stream = stream_array(lambda: array, sample_rate)
    [(_, result)] = SpanCutter(stream).cut_spans({Span()})
    if isinstance(result, UnreadableClipError):
        raise result
    return result


def holds_other_text(uri: str) -> bool:
    """Whether the start of a text file shows prose or annotations. A corrupt table does not."""
    text, _ = read_text_head(uri)
    try:
        open_text_table(io.StringIO(text))
    except UnreadableClipError as error:
        is_prose = sum(map(str.isalpha, text)) > sum(map(str.isdigit, text))
        return is_prose or isinstance(error, NoSeriesError)
    return False
