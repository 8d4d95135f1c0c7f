"""Cutting clips from a stream of samples, with only the unfinished clips in memory."""

import math
from collections.abc import Generator, Iterator

import numpy as np

from cm2ray.signals.sample_stream import (
    SampleBlock,
    SampleStream,
    concatenate_blocks,
    create_empty_block,
    select_samples,
)
from cm2ray.signals.series import MAX_CLIP_SAMPLES, MAX_CLIP_VALUES, Series
from cm2ray.signals.spans import END_SLACK_SECONDS, ROUNDING_SECONDS, Span, UnreadableClipError
from cm2ray.signals.time_units import compute_median_interval

_MEDIAN_SAMPLE_COUNT = 10_000

type SpanResult = tuple[Span, Series | UnreadableClipError]


class StreamExtent:
    """The number of samples so far, and when they end."""

    def __init__(self, stream: SampleStream) -> None:
        self.sample_count = 0
        self._first_interval = stream.first_interval
        self._first_timestamps = np.zeros(0)
        self._last_timestamp = 0.0

    def add_block(self, block: SampleBlock) -> None:
        if (missing_count := _MEDIAN_SAMPLE_COUNT - self.sample_count) > 0:
            timestamps = block.timestamps[:missing_count]
            self._first_timestamps = np.concatenate([self._first_timestamps, timestamps])
        self.sample_count += len(block.timestamps)
        self._last_timestamp = float(block.timestamps[-1])

    def compute_interval(self) -> float:
        return compute_median_interval(self._first_timestamps) or self._first_interval

    def compute_duration(self) -> float:
        """The last sample lasts one median interval."""
        return self._last_timestamp + self.compute_interval()


class SpanCutter:
    def __init__(self, stream: SampleStream) -> None:
        self._stream = stream
        self._extent = StreamExtent(stream)
        self._buffer = create_empty_block(len(stream.channels))
        self._rounding = min(ROUNDING_SECONDS, stream.first_interval / 4)
        self._max_samples = min(MAX_CLIP_SAMPLES, MAX_CLIP_VALUES // len(stream.channels))

    def cut_spans(self, spans: set[Span]) -> Iterator[SpanResult]:
        """Yield each span once. Reading stops when no span is left."""
        queues: dict[str, list[Span]] = {}
        for span in sorted(spans, key=lambda span: span.start, reverse=True):
            if span.unit == "frames" or self._stream.is_timed:
                queues.setdefault(span.unit, []).append(span)
            else:
                message = "it has no timestamps: give SENSOR_sample_rate, or the range in frames"
                yield span, UnreadableClipError(message)
        active_spans: list[Span] = []
        while active_spans or any(queues.values()):
            block = next(self._stream.blocks, None)
            if block is None:
                break
            self._extent.add_block(block)
            self._buffer = concatenate_blocks(self._buffer, block)
            for queue in queues.values():
                while queue and self._locate(queue[-1]).start < len(self._buffer.timestamps):
                    active_spans.append(queue.pop())
            active_spans = yield from self._release_spans(active_spans)
        duration = self._extent.compute_duration()
        slack = max(END_SLACK_SECONDS, self._extent.compute_interval())
        for remaining_spans in (active_spans, *queues.values()):
            for span in remaining_spans:
                yield span, self._finish_span(span, duration, slack)

    def _release_spans(self, spans: list[Span]) -> Generator[SpanResult, None, list[Span]]:
        """Yield the complete spans, return the others, and drop the samples that none needs."""
        buffered_count = len(self._buffer.timestamps)
        first_required = buffered_count
        unfinished_spans = []
        for span in spans:
            rows = self._locate(span)
            if len(rows) > self._max_samples:
                message = (
                    f"the clip has over {self._max_samples:,} samples, which is the limit for "
                    f"{len(self._stream.channels)} channel(s). Give it a start and an end"
                )
                yield span, UnreadableClipError(message)
            elif rows.stop < buffered_count:
                yield span, self._build_series(span, rows, math.inf)
            else:
                unfinished_spans.append(span)
                first_required = min(first_required, rows.start)
        self._buffer = select_samples(self._buffer, slice(first_required, None))
        return unfinished_spans

    def _locate(self, span: Span) -> range:
        """The rows of the buffer that ``span`` covers."""
        timestamps = self._buffer.timestamps
        end = math.inf if span.end is None else span.end
        if span.unit == "frames":
            offset = self._extent.sample_count - len(timestamps)
            return range(int(span.start) - offset, int(min(end - offset, len(timestamps))))
        first = timestamps.searchsorted(span.start - self._rounding)
        return range(first, timestamps.searchsorted(end - self._rounding))

    def _finish_span(
        self, span: Span, duration: float, slack: float
    ) -> Series | UnreadableClipError:
        sample_count = self._extent.sample_count
        if span.unit == "frames":
            end = sample_count if span.end is None else span.end
            is_past_end = span.start >= sample_count or end > sample_count
            message = (
                f"samples {span.start:.0f} to {end:.0f} reach past the end: "
                f"the recording has {sample_count}"
            )
        else:
            end = duration if span.end is None else span.end
            is_past_end = span.start >= duration or end > duration + slack
            message = (
                f"{span.start:g} s to {end:g} s reaches past the end: "
                f"the recording lasts {duration:.3f} s"
            )
        if is_past_end:
            return UnreadableClipError("; ".join([message, *self._stream.warnings]))
        return self._build_series(span, self._locate(span), duration)

    def _build_series(self, span: Span, rows: range, duration: float) -> Series:
        all_timestamps = self._buffer.timestamps
        timestamps, values = select_samples(self._buffer, slice(rows.start, rows.stop))
        warning = "; ".join(self._stream.warnings)
        series = Series(self._stream.channels, timestamps.copy(), values.copy(), warning=warning)
        if not self._stream.is_timed:
            return series
        if span.unit == "frames":
            start = all_timestamps[rows.start]
            end = all_timestamps[rows.stop] if rows.stop < len(all_timestamps) else duration
        else:
            start = span.start
            end = duration if span.end is None else min(span.end, duration)
        return series._replace(start=float(start), seconds=float(end - start))
