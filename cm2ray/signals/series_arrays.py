"""Reading a time series from NumPy arrays, in blocks."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from cm2ray.signals.channel_names import parse_channel
from cm2ray.signals.sample_stream import BLOCK_VALUES, SampleStream, convert_values
from cm2ray.signals.series import Channel
from cm2ray.signals.series_columns import SAMPLED_ROW_COUNT, assign_roles, require_channel_count
from cm2ray.signals.series_timing import SeriesTable, stream_table
from cm2ray.signals.spans import UnreadableClipError

_NUMERIC_KINDS = "fiub"

type NamedColumns = list[tuple[str, np.ndarray]]


def _format_cells(column: np.ndarray) -> list[str]:
    if column.dtype.kind in "mM":
        return ["00:00:00"]
    return ["" if cell is None else str(cell) for cell in column[:SAMPLED_ROW_COUNT].tolist()]


def build_table(batches: Iterator[NamedColumns]) -> SeriesTable:
    first_batch = next(batches, None)
    if first_batch is None:
        raise UnreadableClipError("it has no samples")
    names = [name for name, _ in first_batch]
    columns = list(map(parse_channel, names))
    roles = assign_roles(columns, lambda index: _format_cells(first_batch[index][1]))

    def index_columns(batch: NamedColumns) -> dict[int, np.ndarray]:
        if [name for name, _ in batch] != names:
            raise UnreadableClipError("the lists in one of its columns differ in length")
        return dict(enumerate(column for _, column in batch))

    return SeriesTable(columns, roles, map(index_columns, chain([first_batch], batches)))


def _format_index(index: tuple[int, ...]) -> str:
    return "_".join(map(str, index))


def _split_fields(records: np.ndarray, prefix: str = "") -> NamedColumns:
    if records.dtype.names:
        fields = (_split_fields(records[name], f"{prefix} {name}") for name in records.dtype.names)
        return list(chain.from_iterable(fields))
    if records.dtype.kind not in f"{_NUMERIC_KINDS}mMSU":
        raise UnreadableClipError(f"its field{prefix} has the unsupported type {records.dtype}")
    if records.dtype.kind in "mM" and np.datetime_data(records.dtype)[0] in ("Y", "M"):
        raise UnreadableClipError(f"its field{prefix} is {records.dtype}; give times in seconds")
    if records.dtype.kind == "S":
        records = np.strings.decode(records, "utf-8", "replace")
    if records.dtype.kind == "U":
        records = records.astype(object)
    elif records.dtype.kind in _NUMERIC_KINDS:
        records = records.astype(np.float64)
    return [
        (f"{prefix} {_format_index(index)}", records[:, *index])
        for index in np.ndindex(records.shape[1:])
    ]


def stream_array(get_array: Callable[[], np.ndarray], sample_rate: float | None) -> SampleStream:
    """``get_array`` is called for each block, so that a memory map can release its pages."""
    array = get_array()
    if not array.ndim or not array.size:
        raise UnreadableClipError(f"the array has the shape {array.shape}, and so no samples")
    if not array.dtype.names and array.dtype.kind not in _NUMERIC_KINDS:
        raise UnreadableClipError(f"the array is {array.dtype}; give numbers as (time, channels)")
    channel_count = math.prod(array.shape[1:])
    require_channel_count(channel_count)
    # A value takes up to 8 bytes.
    value_count = channel_count * math.ceil(array.itemsize / 8)
    row_count = max(BLOCK_VALUES // value_count, SAMPLED_ROW_COUNT)
    starts = range(0, len(array), row_count)
    blocks = ((get_array() if start else array)[start : start + row_count] for start in starts)
    if array.dtype.names:
        return stream_table(build_table(map(_split_fields, blocks)), sample_rate)
    indices = np.ndindex(array.shape[1:] or (1,))
    channels = tuple(Channel(_format_index(index)) for index in indices)
    value_blocks = (convert_values(block).reshape(len(block), -1) for block in blocks)
    return SampleStream.from_sample_rate(channels, value_blocks, sample_rate, [])


def open_array(path: str) -> np.ndarray:
    """A read-only memory map of a .npy file. Nothing is unpickled."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError, EOFError:
        raise UnreadableClipError(
            "it is no complete .npy file of numbers; pickled objects are not read"
        ) from None
