"""Repairing a device's timestamps: rows out of order, and timestamps that many rows share."""

from collections.abc import Iterable, Iterator

import numpy as np

from cm2ray.signals.sample_stream import (
    SampleBlock,
    concatenate_blocks,
    create_empty_block,
    select_samples,
)
from cm2ray.signals.series import MAX_CLIP_VALUES
from cm2ray.signals.spans import UnreadableClipError

# A row may be late by this many intervals, and by up to the maximum within one second.
_MIN_DELAY_INTERVALS = 4
_MAX_DELAY_INTERVALS = 64
_MAX_DELAY_SECONDS = 1


def _reject_stalled_timestamps(pending: SampleBlock) -> None:
    if pending.values.size > MAX_CLIP_VALUES:
        raise UnreadableClipError(f"its timestamps stop advancing for {len(pending.values)} rows")


def sort_samples(blocks: Iterable[SampleBlock], interval: float) -> Iterator[SampleBlock]:
    """Sort the rows that are slightly late, and raise if the timestamps restart."""
    min_delay = _MIN_DELAY_INTERVALS * interval
    max_delay = max(min(_MAX_DELAY_INTERVALS * interval, _MAX_DELAY_SECONDS), min_delay)
    pending = create_empty_block()
    origin = None
    for block in blocks:
        if origin is None:
            origin = block.timestamps[0]
        pending = concatenate_blocks(pending, block)
        latest = np.maximum.accumulate(pending.timestamps)
        delays = latest - pending.timestamps
        if delays.any():
            # A restart early in a file is a short step back, but undoes most of the elapsed time.
            is_restart = delays > np.clip((latest - origin) / 2, min_delay, max_delay)
            if is_restart.any():
                index = is_restart.argmax()
                raise UnreadableClipError(
                    f"its timestamps go back by {delays[index]:g} s, {latest[index] - origin:g} s "
                    "after its first row. Split the file where they restart, or sort its rows"
                )
            pending = select_samples(pending, np.argsort(pending.timestamps, kind="stable"))
        if final_count := int(np.searchsorted(pending.timestamps, latest[-1] - max_delay)):
            yield select_samples(pending, slice(final_count))
            pending = select_samples(pending, slice(final_count, None))
        _reject_stalled_timestamps(pending)
    yield pending


def spread_samples(
    blocks: Iterable[SampleBlock], step: float, interval: float
) -> Iterator[SampleBlock]:
    """Space the rows that share a timestamp evenly, up to the next timestamp or over ``step``.

    The first and the last group may be incomplete, so their rows are ``interval`` apart at most.
    """
    pending = create_empty_block()
    is_first = True
    for block in blocks:
        pending = concatenate_blocks(pending, block)
        _reject_stalled_timestamps(pending)
        times, starts, counts = np.unique(pending.timestamps, return_index=True, return_counts=True)
        if len(times) < 2:
            continue
        durations = np.diff(times)
        durations[durations > 2 * step] = step
        spacings = durations / counts[:-1]
        if is_first:
            spacings[0] = min(spacings[0], interval)
            times[0] += durations[0] - spacings[0] * counts[0]
            is_first = False
        groups = np.repeat(np.arange(len(spacings)), counts[:-1])
        timestamps = times[groups] + (np.arange(len(groups)) - starts[groups]) * spacings[groups]
        yield SampleBlock(timestamps, pending.values[: len(groups)])
        pending = select_samples(pending, slice(len(groups), None))
    count = len(pending.timestamps)
    offsets = np.arange(count) * min(step / count, interval)
    yield SampleBlock(pending.timestamps + offsets, pending.values)


def subtract_first_timestamp(blocks: Iterable[SampleBlock]) -> Iterator[SampleBlock]:
    origin = None
    for timestamps, values in blocks:
        if origin is None:
            origin = timestamps[0]
        yield SampleBlock(timestamps - origin, values)
