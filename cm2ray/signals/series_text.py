"""Reading a time series from a text file, in chunks.

NumPy parses a regular chunk. A chunk that it rejects is parsed line by line, which skips comments
and names the line of an error.
"""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TextIO

import numpy as np

from cm2ray.signals import series_cells
from cm2ray.signals.sample_stream import add_warning
from cm2ray.signals.series_layout import (
    WHITESPACE,
    TextLayout,
    detect_layout,
    is_comment,
    split_line,
)
from cm2ray.signals.series_timing import Batch, SeriesTable
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.text_encoding import describe_decoding_error

MAX_LINE_CHARACTERS = 2**20

_CHUNK_CHARACTERS = 2**20
_NULL_VALUES = [*series_cells.MISSING_CELLS, "NA", "N/A", "#N/A", "NULL", "None"]
_SWAPPED_MARKS = str.maketrans(".,", ",.")
_EMPTY_ROW = re.compile(r'^[ "]*[,;|\t][,;|\t "]*\n', re.MULTILINE)


@contextmanager
def _report_text_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise UnreadableClipError(describe_decoding_error(error, "it")) from None
    except csv.Error as error:
        raise UnreadableClipError(f"it cannot be read as a table ({error})") from None


def _read_chunks(stream: TextIO) -> Iterator[str]:
    """Each chunk but the last ends with a line break."""
    while chunk := stream.read(_CHUNK_CHARACTERS):
        chunk += stream.readline(MAX_LINE_CHARACTERS)
        if len(chunk) - chunk.rfind("\n", 0, -1) > MAX_LINE_CHARACTERS:
            raise UnreadableClipError(
                f"it has a line of over {MAX_LINE_CHARACTERS:,} characters, which is the limit"
            )
        # A logger that allocates its file in advance leaves NUL characters at the end.
        chunk = chunk.rstrip("\0\x1a")
        if "\0" in chunk:
            raise UnreadableClipError(
                "it has NUL bytes, so it is corrupt or not text; save it as CSV, Parquet or .npy"
            )
        yield chunk


def _split_lines(text: str) -> list[str]:
    """A line break inside quotation marks moves to the record's end, which keeps line numbers."""
    lines = text.split("\n")
    if '"' in text:
        for index in range(len(lines) - 1):
            if lines[index].count('"') % 2 and lines[index + 1].count('"') % 2:
                lines[index] += f" {lines[index + 1]}"
                lines[index + 1] = ""
    return lines


def _fill_null_cells(chunk: str, separator: str) -> str:
    """Write ``nan`` into each cell that states no value. An empty line stays empty."""
    mark = re.escape(separator)
    null_values = "|".join(map(re.escape, [*_NULL_VALUES, '""']))
    chunk = re.sub(rf"{mark}(?:{null_values})(?![^{mark}\n])", f"{separator}nan", chunk)
    return re.sub(rf"(?m)^(?!$)(?:{null_values})(?![^{mark}\n])", "nan", chunk)


def _normalize_spaces(chunk: str, separator: str) -> str:
    """NumPy takes a separator of one character, and a quotation mark only directly after it."""
    if separator == WHITESPACE:
        chunk = "\n".join(map(WHITESPACE.join, map(str.split, chunk.split("\n"))))
    return chunk.replace(f'{separator} "', f'{separator}"')


class _ChunkParser:
    def __init__(self, layout: TextLayout, skips_bad_lines: bool) -> None:
        self._layout = layout
        self._skips_bad_lines = skips_bad_lines
        roles = layout.roles
        self._warnings = roles.warnings
        indices = [*roles.channel_indices, *roles.time_indices]
        if roles.counter_index is not None:
            indices.append(roles.counter_index)
        self._types = {
            index: object if index in layout.text_indices else float for index in indices
        }
        # A column that is not read takes one character.
        self._row_type = np.dtype(
            [(str(index), self._types.get(index, "U1")) for index in range(layout.cell_count)]
        )
        self._line_count = layout.data_index

    def parse_chunk(self, chunk: str) -> Batch:
        first_line_number = self._line_count + 1
        self._line_count += chunk.count("\n")
        if not self._layout.roles.time_indices:
            chunk = self._handle_empty_rows(chunk)
        if not chunk.strip():
            return {}
        separator = self._layout.separator
        normalized_chunk = _normalize_spaces(chunk, separator)
        with suppress(ValueError):
            return self._parse_with_numpy(normalized_chunk)
        with suppress(ValueError):
            return self._parse_with_numpy(_fill_null_cells(normalized_chunk, separator))
        return self._parse_lines(chunk, first_line_number)

    def _handle_empty_rows(self, chunk: str) -> str:
        """In a table of channels alone, a row of empty cells is a lost sample, which takes time."""
        layout = self._layout
        if len(layout.roles.channels) < len(layout.columns):
            return _EMPTY_ROW.sub("\n", chunk)
        if len(chunk) < _CHUNK_CHARACTERS:
            # A spreadsheet may end the file with such rows.
            end = chunk.find("\n", len(chunk.rstrip(',;|\t "\n')))
            chunk = chunk if end < 0 else chunk[: end + 1]
        if layout.separator != WHITESPACE and _EMPTY_ROW.search(chunk):
            add_warning(self._warnings, "its rows of empty cells count as lost samples")
        return chunk

    def _parse_with_numpy(self, chunk: str) -> Batch:
        separator = self._layout.separator
        # NumPy takes only decimal points.
        has_decimal_commas = "." not in self._layout.decimal_marks
        if has_decimal_commas:
            chunk = chunk.translate(_SWAPPED_MARKS)
            separator = separator.translate(_SWAPPED_MARKS)
        rows = np.loadtxt(
            io.StringIO(chunk),
            self._row_type,
            comments=None,
            delimiter=separator,
            quotechar='"',
            ndmin=1,
        )
        if '"' in chunk and len(rows) < chunk.count("\n"):
            self._reject_enclosed_rows(chunk, separator, len(rows))
        batch = {index: rows[str(index)] for index in self._types}
        if has_decimal_commas:
            for index in self._layout.text_indices.intersection(batch):
                batch[index][:] = [cell.translate(_SWAPPED_MARKS) for cell in batch[index]]
        return batch

    def _reject_enclosed_rows(self, chunk: str, separator: str, row_count: int) -> None:
        """NumPy reads all rows after a stray quotation mark as the text of one cell."""
        separator_count = self._layout.cell_count - 1
        lines = filter(None, chunk.split("\n"))
        if sum(line.count(separator) >= separator_count for line in lines) > row_count:
            raise ValueError("a quoted cell encloses complete rows")

    def _parse_lines(self, chunk: str, first_line_number: int) -> Batch:
        lines = _split_lines(chunk)
        rows = []
        for line_number, line in enumerate(lines, first_line_number):
            text = line.removeprefix("\ufeff")
            if not text.strip(" ") or is_comment(text) or text.strip() in self._layout.header_lines:
                continue
            is_unterminated = line_number == first_line_number + len(lines) - 1
            try:
                if row := self._parse_row(text, is_unterminated):
                    rows.append(row)
            except (ValueError, csv.Error) as error:
                if is_unterminated:
                    self._warnings.append("its last line is truncated, and is skipped")
                elif self._skips_bad_lines:
                    add_warning(self._warnings, "its lines that cannot be parsed are skipped")
                else:
                    raise UnreadableClipError(f"line {line_number}: {error}") from None
        columns = zip(self._types.items(), zip(*rows, strict=True), strict=False)
        return {index: np.array(cells, data_type) for (index, data_type), cells in columns}

    def _parse_row(self, line: str, is_unterminated: bool) -> list[float | str | None]:
        """The result is empty for a line of text, such as a footer."""
        layout = self._layout
        column_count = len(layout.columns)
        cells = split_line(line, layout.separator)
        if not cells:
            return []
        is_text_line = series_cells.is_text(cells[0]) and not any(cells[1:])
        if is_text_line and column_count > 1 and not is_unterminated:
            add_warning(self._warnings, "its lines of text between or after the rows are skipped")
            return []
        is_short = len(cells) < column_count
        if any(cells[column_count:]) or (
            is_short and (is_unterminated or layout.separator == WHITESPACE)
        ):
            raise ValueError(f"it has {len(cells)} cells, but the table has {column_count} columns")
        if is_short:
            add_warning(self._warnings, "some rows lack their last cells, which count as missing")
            cells += [""] * (column_count - len(cells))
        return [self._parse_cell(cells[index], index) for index in self._types]

    def _parse_cell(self, cell: str, index: int) -> float | str | None:
        if index in self._layout.text_indices:
            return cell or None
        try:
            return series_cells.parse_value(cell, self._layout.decimal_marks)
        except ValueError as error:
            raise ValueError(f"column {self._layout.columns[index].name!r}: {error}") from None


def _parse_chunks(parser: _ChunkParser, chunks: Iterator[str]) -> Iterator[Batch]:
    with _report_text_errors():
        yield from filter(None, map(parser.parse_chunk, chunks))


def parse_text_chunks(chunks: Iterator[str], skips_bad_lines: bool = False) -> SeriesTable:
    """The first of ``chunks`` decides the layout. Each ends with a line break, except the last."""
    with _report_text_errors():
        head = _split_lines(next(chunks, ""))
        layout = detect_layout(head)
    first_chunk = "\n".join(head[layout.data_index :])
    batches = _parse_chunks(_ChunkParser(layout, skips_bad_lines), chain([first_chunk], chunks))
    return SeriesTable(layout.columns, layout.roles, batches, layout.sample_rate, skips_bad_lines)


def open_text_table(stream: TextIO) -> SeriesTable:
    return parse_text_chunks(_read_chunks(stream))
