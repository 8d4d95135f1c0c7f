"""From a table's batches of rows to samples with timestamps in seconds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from cm2ray.signals import sample_order
from cm2ray.signals.sample_stream import (
    SampleBlock,
    SampleStream,
    add_warning,
    convert_values,
    select_samples,
)
from cm2ray.signals.series import Channel
from cm2ray.signals.series_columns import ColumnRoles
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.time_parsing import TimeParser
from cm2ray.signals.time_units import compute_median_interval, find_stated_unit, infer_unit

# Timestamps that many rows share are useless if they are further apart than this.
_MAX_SHARED_STEP_SECONDS = 2
_RATE_TOLERANCE_FRACTION = 0.2

# A batch of rows, as arrays by the index of their column. Each holds float64, NumPy's times, or
# text as objects.
type Batch = dict[int, np.ndarray]


class SeriesTable(NamedTuple):
    """No batch is empty. ``sample_rate`` is the one that the file states, if any.

    With ``skips_bad_times``, a row whose time cannot be parsed counts as a row without a time.
    """

    columns: Sequence[Channel]
    roles: ColumnRoles
    batches: Iterator[Batch]
    sample_rate: float | None = None
    skips_bad_times: bool = False


def _convert_numbers(column: np.ndarray) -> np.ndarray:
    try:
        return column.astype(np.float64, copy=False)
    except ValueError as error:
        raise UnreadableClipError(f"a column of numbers has text ({error})") from None


def _convert_counter(column: np.ndarray) -> np.ndarray:
    counts = _convert_numbers(column)
    return np.where(np.isinf(counts), np.nan, counts)


def _stack_channels(batch: Batch, roles: ColumnRoles) -> np.ndarray:
    columns = [_convert_numbers(batch[index]) for index in roles.channel_indices]
    return convert_values(np.array(columns).T)


def _is_numeric(column: np.ndarray) -> bool:
    return column.dtype.kind == "f"


class _TimeColumn:
    """One column of timestamps. ``first_times`` are those of the first batch, in their own unit."""

    def __init__(self, table: SeriesTable, index: int, first_batch: Batch) -> None:
        self.index = index
        self.header = table.columns[index]
        self._is_numeric = _is_numeric(first_batch[index])
        self._convert: Callable[[np.ndarray], np.ndarray] = (
            _convert_numbers if self._is_numeric else TimeParser(table.skips_bad_times).parse_column
        )
        self.first_times = self._convert(first_batch[index])
        self.finite_times = self.first_times[np.isfinite(self.first_times)]
        self.distinct_count = len(np.unique(self.finite_times))

    @property
    def rank(self) -> tuple[int, bool]:
        """The column with the finest resolution is preferred, and then one with a known unit."""
        return self.distinct_count, not self._is_numeric or bool(find_stated_unit(self.header))

    def infer_unit(self, sample_rate: float | None) -> float:
        return infer_unit(self.header, self.finite_times, sample_rate) if self._is_numeric else 1

    def iterate_times(self, batches: Iterable[Batch]) -> Iterator[tuple[np.ndarray, Batch]]:
        for batch_index, batch in enumerate(batches):
            yield self._convert(batch[self.index]) if batch_index else self.first_times, batch


def _read_timed_blocks(
    column: _TimeColumn, unit_seconds: float, batches: Iterable[Batch], roles: ColumnRoles
) -> Iterator[SampleBlock]:
    origin = column.finite_times[0]
    for times, batch in column.iterate_times(batches):
        block = SampleBlock((times - origin) * unit_seconds, _stack_channels(batch, roles))
        has_time = np.isfinite(times)
        if not has_time.all():
            if np.isfinite(block.values[~has_time]).any():
                add_warning(roles.warnings, "its rows without a timestamp are skipped")
            block = select_samples(block, has_time)
        if len(block.timestamps):
            yield block


def _stream_by_time(
    column: _TimeColumn,
    batches: Iterable[Batch],
    roles: ColumnRoles,
    sample_rate: float | None,
    sorts_rows: bool,
) -> SampleStream | None:
    """``None`` if the timestamps are too coarse to use."""
    if column.distinct_count < 2:
        return None
    unit_seconds = column.infer_unit(sample_rate)
    step = compute_median_interval(column.finite_times) * unit_seconds
    is_coarse = 2 * column.distinct_count <= len(column.finite_times)
    if is_coarse and step > _MAX_SHARED_STEP_SECONDS:
        return None
    blocks = _read_timed_blocks(column, unit_seconds, batches, roles)
    if sorts_rows:
        blocks = sample_order.sort_samples(blocks, step)
    interval = step
    if is_coarse:
        _, counts = np.unique(column.finite_times, return_counts=True)
        interval = step / (np.median(counts[1:-1]) if len(counts) > 2 else counts.max())
        blocks = sample_order.spread_samples(blocks, step, interval)
        roles.warnings.append("most of its rows share timestamps, so they are spaced evenly")
    if sample_rate and abs(interval * sample_rate - 1) > _RATE_TOLERANCE_FRACTION:
        roles.warnings.append(
            f"its timestamps give {1 / interval:.4g} Hz, and are used instead of the stated "
            f"sample rate of {sample_rate:g} Hz"
        )
    blocks = sample_order.subtract_first_timestamp(blocks)
    return SampleStream(roles.channels, blocks, True, interval, roles.warnings)


def _read_counted_blocks(
    batches: Iterable[Batch], roles: ColumnRoles, counter_index: int, sample_rate: float
) -> Iterator[SampleBlock]:
    """A counter that skips values shows lost samples. One that wraps around advances by 1."""
    previous_count = np.nan
    position = -1.0
    for batch in batches:
        counts = _convert_counter(batch[counter_index])
        steps = np.diff(counts, prepend=previous_count)
        positions = position + np.cumsum(np.where(steps > 1, steps, 1))
        previous_count = counts[-1]
        position = positions[-1]
        yield SampleBlock(positions / sample_rate, _stack_channels(batch, roles))


def _counts_samples(column: np.ndarray) -> bool:
    if not _is_numeric(column):
        return False
    steps = np.diff(_convert_counter(column))
    return bool(2 * np.sum(steps == 1) >= len(steps))


def stream_table(
    table: SeriesTable, sample_rate: float | None, sorts_rows: bool = True
) -> SampleStream:
    """Timestamps go before ``sample_rate``, which goes before the rate that the file states.

    Sorting holds each row back for up to a second.
    """
    roles = table.roles
    sample_rate = sample_rate or table.sample_rate
    first_batch = next(table.batches, None)
    if first_batch is None:
        raise UnreadableClipError("it has no samples")
    batches = chain([first_batch], table.batches)
    candidates = [_TimeColumn(table, index, first_batch) for index in roles.time_indices]
    if column := max(candidates, key=lambda candidate: candidate.rank, default=None):
        if stream := _stream_by_time(column, batches, roles, sample_rate, sorts_rows):
            return stream
        if not sample_rate and len(column.first_times) > 1:
            raise UnreadableClipError(
                f"the column {column.header.name!r} has the same time in many rows. Save it with "
                "fractions of a second, or give SENSOR_sample_rate"
            )
    counter_index = roles.counter_index
    if sample_rate and counter_index is not None and _counts_samples(first_batch[counter_index]):
        blocks = _read_counted_blocks(batches, roles, counter_index, sample_rate)
        return SampleStream(roles.channels, blocks, True, 1 / sample_rate, roles.warnings)
    value_blocks = (_stack_channels(batch, roles) for batch in batches)
    return SampleStream.from_sample_rate(roles.channels, value_blocks, sample_rate, roles.warnings)
