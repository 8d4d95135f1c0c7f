"""Reading a Parquet file, or a directory of Parquet parts, as rows of text."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cm2ray.errors import UserError
from cm2ray.signals import table_limits
from cm2ray.signals.csv_format import NumberedRow
from cm2ray.signals.table_limits import ExpansionBudget
from cm2ray.signals.text_encoding import decode_text

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_BATCH_BYTES = 128 * 2**20
_MAX_BATCH_ROWS = 65_536


def read_parquet_rows(parts: Mapping[str, bytes], budget: ExpansionBudget) -> Iterator[NumberedRow]:
    """The header as row 0, then the rows of all ``parts``. A single file has an empty name."""
    try:
        yield from _read_rows(parts, budget)
    except pa.ArrowException as error:
        raise UserError(str(error)) from None


def _read_rows(parts: Mapping[str, bytes], budget: ExpansionBudget) -> Iterator[NumberedRow]:
    files = {name: _open_part(name, content) for name, content in parts.items()}
    table_limits.check_row_count(sum(file.metadata.num_rows for file in files.values()))
    for name, file in files.items():
        _consume_declared_size(file, budget)
        _consume_text_size(parts[name], file.metadata, budget)
    header: list[str] = []
    row_count = 0
    for name, file in files.items():
        columns = _read_columns(name, file)
        if not header:
            header = list(columns)
            yield 0, header
        if differing_columns := columns.keys() ^ header:
            raise UserError(
                f"the parts {next(iter(files))} and {name} differ in the column "
                f"{min(differing_columns)!r}"
            )
        records = zip(*(columns[column] for column in header), strict=True)
        yield from enumerate(map(list, records), start=row_count + 1)
        row_count += file.metadata.num_rows


def _open_part(name: str, content: bytes) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(pa.BufferReader(content))
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{name or 'it'} is corrupt or not Parquet: {error}") from None


def _read_columns(part_name: str, file: pq.ParquetFile) -> dict[str, list[str]]:
    columns = {}
    table = file.read()
    for name, values in zip(table.column_names, table.columns, strict=True):
        if name in columns:
            raise UserError(f"several columns are named {name!r}")
        columns[name] = list(map(_format_value, values.to_pylist()))
    for partition in filter(None, posixpath.dirname(part_name).split("/")):
        name, _, value = map(unquote, partition.partition("="))
        cell = "" if value == _NULL_PARTITION else value
        columns.setdefault(name, [cell] * len(table))
    return columns


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        # Some writers store text without its logical type. Other binary columns hold blobs.
        with suppress(UserError):
            return decode_text(value)
    # NaN is how data frames write an empty cell.
    return "" if value is None or value != value else str(value)


def _list_chunks(metadata: pq.FileMetaData, column_index: int) -> list[pq.ColumnChunkMetaData]:
    row_groups = map(metadata.row_group, range(metadata.num_row_groups))
    return [row_group.column(column_index) for row_group in row_groups]


def _consume_declared_size(file: pq.ParquetFile, budget: ExpansionBudget) -> None:
    """Count the cells, which needs only the file's footer."""
    for index, column in enumerate(file.schema):
        for chunk in _list_chunks(file.metadata, index):
            cell_bytes = max(column.length, table_limits.CELL_BYTES)
            budget.consume_bytes(chunk.num_values * cell_bytes)


def _consume_text_size(content: bytes, metadata: pq.FileMetaData, budget: ExpansionBudget) -> None:
    """Count the text of each column without expanding more than one batch of it."""
    for index, column in enumerate(metadata.schema):
        if column.physical_type != "BYTE_ARRAY":
            continue
        chunks = _list_chunks(metadata, index)
        chunk_sizes = [chunk.total_uncompressed_size for chunk in chunks]
        # The pages are decompressed whole, so they must fit before they are read.
        budget.require_bytes(sum(chunk_sizes))
        encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
        if encodings & {"DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"}:
            # Arrow cannot read these as a dictionary. No cell is larger than its chunk.
            dictionary_columns = []
            batch_size = min(max(_MAX_BATCH_BYTES // max(chunk_sizes), 1), _MAX_BATCH_ROWS)
        else:
            dictionary_columns = [column.path]
            batch_size = _MAX_BATCH_ROWS
        source = pa.BufferReader(content)
        file = pq.ParquetFile(source, metadata=metadata, read_dictionary=dictionary_columns)
        for row_group in range(metadata.num_row_groups):
            for batch in file.iter_batches(batch_size, [row_group], [column.path]):
                budget.consume_bytes(sum(map(_measure_expanded_bytes, batch.columns)))


def _measure_expanded_bytes(values: pa.Array) -> int:
    if isinstance(values, pa.DictionaryArray):
        lengths = pc.binary_length(values.dictionary).take(values.indices)
        return pc.sum(lengths).as_py() or 0
    if isinstance(values, pa.StructArray):
        return sum(map(_measure_expanded_bytes, values.flatten()))
    if pa.types.is_nested(values.type):
        return _measure_expanded_bytes(values.values)
    return values.nbytes
