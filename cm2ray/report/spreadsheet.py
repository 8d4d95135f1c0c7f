"""Tables as files."""

import io
from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from cm2ray.signals.csv_format import encode_spreadsheet


def encode_parquet(table: pa.Table, compression: str = "snappy") -> bytes:
    content = io.BytesIO()
    pq.write_table(table, content, compression=compression, write_page_checksum=True)
    return content.getvalue()


def decode_parquet(content: bytes) -> pa.Table | None:
    """``None`` if the content is corrupt. Every page's checksum is verified."""
    try:
        return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read()
    except pa.ArrowException, OSError, ValueError:
        return None


def write_parquet(path: str, tables: Iterator[pa.Table]) -> pa.Table:
    """Write ``tables`` as one file. Returns their rows without the lists, which stay on disk."""
    first_table = next(tables)
    # A dictionary does not shorten lists of distinct floats, and is slow to build.
    dictionary_columns = _drop_lists(first_table).column_names
    scalar_tables = []
    with pq.ParquetWriter(
        path, first_table.schema, use_dictionary=dictionary_columns, write_page_checksum=True
    ) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)
            scalar_tables.append(_drop_lists(table))
    return pa.concat_tables(scalar_tables)


def encode_csv(table: pa.Table) -> bytes:
    """For spreadsheets, without the columns of lists."""
    return encode_spreadsheet(_iterate_rows(_drop_lists(table)))


def _drop_lists(table: pa.Table) -> pa.Table:
    lists = [field.name for field in table.schema if pa.types.is_fixed_size_list(field.type)]
    return table.drop_columns(lists)


def _iterate_rows(table: pa.Table) -> Iterator[Sequence[object]]:
    yield table.column_names
    for batch in table.to_batches(10_000):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
