"""Reading a time series from a Parquet file, in blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cm2ray.signals.sample_stream import BLOCK_VALUES
from cm2ray.signals.series_arrays import NamedColumns, build_table
from cm2ray.signals.series_columns import require_channel_count
from cm2ray.signals.series_timing import SeriesTable
from cm2ray.signals.spans import UnreadableClipError

_READ_BUFFER_BYTES = 2**18
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def _convert_column(column: pa.Array) -> np.ndarray:
    data_type = column.type
    if data_type in _BINARY_TYPES or pa.types.is_fixed_size_binary(data_type):
        return np.full(len(column), "binary", object)
    if pa.types.is_time(data_type) or pa.types.is_string_view(data_type):
        column = column.cast(pa.string())
    elif not (pa.types.is_temporal(data_type) or data_type in (pa.string(), pa.large_string())):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)


def _flatten_column(name: str, column: pa.Array) -> NamedColumns:
    """A struct or a list becomes one column for each of its elements."""
    if isinstance(column, pa.ExtensionArray):
        return _flatten_column(name, column.storage)
    if pa.types.is_dictionary(column.type):
        return _flatten_column(name, column.dictionary_decode())
    if pa.types.is_struct(column.type):
        parts = list(zip(column.type.names, column.flatten(), strict=True))
    elif pa.types.is_nested(column.type):
        lengths = pc.list_value_length(column).drop_null().unique().to_pylist()
        if len(lengths) != 1:
            raise UnreadableClipError(f"the lists in its column {name!r} differ in length")
        require_channel_count(lengths[0])
        parts = [(index, pc.list_element(column, index)) for index in range(lengths[0])]
    else:
        return [(name, _convert_column(column))]
    return [leaf for suffix, part in parts for leaf in _flatten_column(f"{name}_{suffix}", part)]


def _flatten_batch(batch: pa.RecordBatch) -> NamedColumns:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    return [leaf for name, column in columns for leaf in _flatten_column(name, column)]


def _read_table(file: pa.NativeFile) -> SeriesTable:
    parquet_file = pq.ParquetFile(file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
    metadata = parquet_file.metadata
    value_count = metadata.num_columns
    if metadata.num_row_groups and (group := metadata.row_group(0)).num_rows:
        # A column of lists has several values in each row.
        counts = (group.column(index).num_values for index in range(group.num_columns))
        value_count = sum(counts) // group.num_rows
    batch_size = max(BLOCK_VALUES // max(value_count, 1), 1)
    batches = parquet_file.iter_batches(batch_size, use_threads=False)
    return build_table(_flatten_batch(batch) for batch in batches if batch.num_rows)


@contextmanager
def open_parquet_table(path: str) -> Iterator[SeriesTable]:
    try:
        with pa.OSFile(path) as file:
            yield _read_table(file)
    except (pa.ArrowException, OSError) as error:
        # Arrow reports corrupt data as an OSError that has no error number.
        if getattr(error, "errno", None):
            raise
        raise UnreadableClipError(f"it cannot be read as a table ({error})") from None
