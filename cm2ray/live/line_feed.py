"""A time series whose samples arrive as the lines of a table."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain

from cm2ray.errors import UserError
from cm2ray.live.feed import Reading, Report
from cm2ray.live.line_source import iterate_line_chunks
from cm2ray.signals.series import Channel, describe_channel_mismatch
from cm2ray.signals.series_layout import detect_layout
from cm2ray.signals.series_profile import name_channels
from cm2ray.signals.series_text import parse_text_chunks
from cm2ray.signals.series_timing import stream_table
from cm2ray.signals.spans import UnreadableClipError

# The separator, the header and the unit of time are detected from at least this many lines.
_HEAD_LINE_COUNT = 64


class LineFeed:
    """A ``Feed``. ``channels`` are the model's, in its order."""

    is_live = False
    is_recording = False

    def __init__(
        self, path: str, channels: Sequence[Channel], sample_rate: float | None, report: Report
    ) -> None:
        self._path = path
        self._channels = channels
        self._sample_rate = sample_rate
        self._report = report
        self._has_started = False

    def iterate_readings(self) -> Iterator[Reading]:
        chunks = iterate_line_chunks(self._path)
        head, arrivals = _read_head(chunks)
        lines = head.split("\n")
        data_index = detect_layout(lines).data_index
        header = "".join(f"{line}\n" for line in lines[:data_index])
        while True:
            try:
                yield from self._parse_chunks(chain([head], chunks), arrivals[data_index])
                return
            except UnreadableClipError as error:
                if not self._has_started:
                    raise
                self._report(f"some lines are skipped, because {error}")
            text, _ = _read_head(chunks)
            if not text:
                return
            head = header + text

    def _parse_chunks(self, chunks: Iterator[str], first_arrival: float) -> Iterator[Reading]:
        """The first sample aligns the feed with the others, so it keeps its own arrival time."""
        table = parse_text_chunks(chunks, skips_bad_lines=True)
        stream = stream_table(table, self._sample_rate, sorts_rows=False)
        if not stream.is_timed:
            raise UserError("its lines have no timestamps. Add NAME_sample_rate= for this sensor")
        channels = name_channels(stream.channels, self._channels)
        if description := describe_channel_mismatch(channels, self._channels):
            raise UserError(description)
        names = [channel.name for channel in channels]
        indices = [names.index(channel.name) for channel in self._channels]
        for timestamps, values in stream.blocks:
            self._has_started = True
            while stream.warnings:
                self._report(stream.warnings.pop())
            block_arrival = time.monotonic()
            for seconds, sample in zip(timestamps.tolist(), values[:, indices], strict=True):
                yield Reading(seconds, block_arrival if seconds else first_arrival, sample)


def _read_head(chunks: Iterator[str]) -> tuple[str, list[float]]:
    """The first lines, and the arrival time of each."""
    head = ""
    arrivals: list[float] = []
    for chunk in chunks:
        head += chunk
        arrivals += [time.monotonic()] * chunk.count("\n")
        if len(arrivals) >= _HEAD_LINE_COUNT:
            break
    # The last line may have no line break.
    return head, [*arrivals, time.monotonic()]
