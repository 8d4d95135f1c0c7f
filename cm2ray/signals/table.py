"""Reading tables: CSV in any common dialect, workbooks and Parquet. Every cell becomes text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.signals import table_limits, workbook
from cm2ray.signals.csv_format import NumberedRow, looks_like_path, parse_csv
from cm2ray.signals.parquet_parts import list_parts
from cm2ray.signals.table_limits import ExpansionBudget
from cm2ray.signals.text_encoding import decode_text

_SEPARATORS = ",;\t|"
# 50 title rows, Excel's `sep=` line and the header.
_HEADER_SEARCH_ROWS = 52
_HEADER_SEARCH_CHARACTERS = 2**21
_SAMPLED_ROW_COUNT = 20


class MissingHeaderError(UserError):
    """No row has any of the known column names."""


@dataclass
class Table:
    """``rows`` pairs each row's number, as a spreadsheet shows it, with its stripped cells.

    No row is empty or shorter than ``columns``. One that is longer has cells without a header.
    ``separator`` is set for a CSV file, and ``sheet`` for a workbook. ``title_rows`` are the
    rows above the header.
    """

    columns: list[str]
    rows: list[NumberedRow]
    separator: str = ""
    sheet: str = ""
    notes: list[str] = field(default_factory=list)
    title_rows: list[NumberedRow] = field(default_factory=list)

    def iterate_cells(self, column_index: int) -> Iterator[str]:
        return (cells[column_index] for _, cells in self.rows)

    def sample_cells(self, column_index: int) -> list[str]:
        """The column's first cells that are not empty."""
        return list(islice(filter(None, self.iterate_cells(column_index)), _SAMPLED_ROW_COUNT))


class _Header(NamedTuple):
    """The fields are in order of precedence. The greatest candidate is the header."""

    known_count: int
    has_several_cells: bool
    negated_number: int
    separator: str

    @property
    def number(self) -> int:
        return -self.negated_number


def normalize_column_name(header: str) -> str:
    """``Clip ID``, ``clip-id`` and ``clip_id`` are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", header).strip()).casefold()


def read_table(uri: str, known_columns: Collection[str]) -> Table:
    """Read the table whose header has at least one of the ``known_columns`` column names."""
    try:
        metadata = storage.get_metadata(uri)
        if metadata is None:
            return _read_parquet_directory(uri)
        table_limits.check_file_size(metadata.size)
        return parse_table(storage.read_bytes(uri), known_columns)
    except UserError as error:
        raise UserError(f"{uri}: {error}") from None


def parse_table(content: bytes, known_columns: Collection[str]) -> Table:
    """Like ``read_table``, for a file's content. Callers add the file's name to errors."""
    budget = ExpansionBudget(len(content))
    if content.startswith(b"PAR1"):
        return _read_parquet({"": content}, budget)
    if content.startswith(workbook.SIGNATURES):
        return _read_workbook(content, known_columns, budget)
    return _read_csv(decode_text(content), known_columns, budget)


def _read_parquet_directory(directory: str) -> Table:
    sizes = list_parts(directory)
    if not sizes:
        raise UserError("no such file, or directory of Parquet parts")
    table_limits.check_file_size(sum(sizes.values()))
    budget = ExpansionBudget(sum(sizes.values()))
    with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
        contents = pool.map(storage.read_bytes, [f"{directory}/{name}" for name in sizes])
        parts = dict(zip(sizes, contents, strict=True))
    return _read_parquet(parts, budget)


def _read_parquet(parts: dict[str, bytes], budget: ExpansionBudget) -> Table:
    from cm2ray.signals.parquet_table import read_parquet_rows

    return _build_table(read_parquet_rows(parts, budget), budget)


def _find_header_candidates(
    rows: Iterable[NumberedRow], known_columns: Collection[str], separator: str = ""
) -> Iterator[_Header]:
    for number, cells in islice(rows, _HEADER_SEARCH_ROWS):
        known_count = len(set(map(normalize_column_name, cells)).intersection(known_columns))
        if known_count:
            yield _Header(known_count, len(cells) > 1, -number, separator)


def _build_missing_header_error(known_columns: Collection[str]) -> UserError:
    names = ", ".join(sorted(known_columns))
    return MissingHeaderError(f"found no header row with any of the columns {names}")


def _read_csv(text: str, known_columns: Collection[str], budget: ExpansionBudget) -> Table:
    text = text.rstrip("\x1a\0")
    if "\0" in text:
        raise UserError("it has NUL bytes, so it is corrupt or not text; save it as CSV UTF-8")
    candidates = []
    for separator in _SEPARATORS:
        rows = parse_csv(text[:_HEADER_SEARCH_CHARACTERS], separator)
        # With a wrong separator, a row may exceed the parser's limit for one cell.
        with suppress(UserError):
            for candidate in _find_header_candidates(rows, known_columns, separator):
                candidates.append(candidate)
    if not candidates:
        raise _build_missing_header_error(known_columns)
    header = max(candidates)
    table = _build_table(parse_csv(text, header.separator, header.number), budget)
    table.separator = header.separator
    rows = parse_csv(text[:_HEADER_SEARCH_CHARACTERS], header.separator)
    table.title_rows = _select_title_rows(rows, header.number)
    return table


def _select_title_rows(rows: Iterable[NumberedRow], header_number: int) -> list[NumberedRow]:
    return list(takewhile(lambda row: row[0] < header_number, rows))


class _Sheet(NamedTuple):
    """A sheet with a header. ``rows`` starts with the header."""

    name: str
    rows: list[NumberedRow]
    known_count: int
    path_columns: set[str]

    @property
    def rank(self) -> tuple[bool, int]:
        return bool(self.path_columns), self.known_count


def _read_workbook(
    content: bytes, known_columns: Collection[str], budget: ExpansionBudget
) -> Table:
    rows_by_name = workbook.read_sheets(content, budget)
    sheets = []
    for name, rows in rows_by_name.items():
        if header := max(_find_header_candidates(rows, known_columns), default=None):
            table_rows = [(number, cells) for number, cells in rows if number >= header.number]
            path_columns = _find_path_columns(table_rows)
            sheets.append(_Sheet(name, table_rows, header.known_count, path_columns))
    if not sheets:
        raise _build_missing_header_error(known_columns)
    sheet = _select_sheet(sheets)
    table = _build_table(iter(sheet.rows), budget)
    table.sheet = sheet.name
    header_number, _ = sheet.rows[0]
    table.title_rows = _select_title_rows(rows_by_name[sheet.name], header_number)
    if sum(map(bool, rows_by_name.values())) > 1:
        table.notes.append(f"The sheet {sheet.name!r} is taken as the table.")
    return table


def _find_path_columns(rows: list[NumberedRow]) -> set[str]:
    (_, headers), *sampled_rows = rows[: _SAMPLED_ROW_COUNT + 1]
    return {
        normalize_column_name(header)
        for _, cells in sampled_rows
        for header, cell in zip(headers, cells, strict=True)
        if looks_like_path(cell)
    }


def _select_sheet(sheets: list[_Sheet]) -> _Sheet:
    """Other sheets may hold notes or lists of classes, but not more rows of the same table."""
    best = max(sheets, key=lambda sheet: sheet.rank)
    names = [
        repr(sheet.name)
        for sheet in sheets
        if sheet.rank == best.rank or sheet.path_columns & best.path_columns
    ]
    if len(names) > 1:
        raise UserError(
            f"the sheets {', '.join(names)} could each be the table. Put all rows in one sheet, "
            "and hide or delete the others"
        )
    return best


def _build_table(numbered_rows: Iterator[NumberedRow], budget: ExpansionBudget) -> Table:
    _, headers = next(numbered_rows)
    columns = [normalize_column_name(header) for header in headers]
    while columns and not columns[-1]:
        columns.pop()
    for name, count in Counter(filter(None, columns)).items():
        if count > 1:
            raise UserError(f"{count} columns are named {name!r}")
    rows: list[NumberedRow] = []
    for number, raw_cells in numbered_rows:
        cells = [cell.strip() for cell in raw_cells]
        while len(cells) > len(columns) and not cells[-1]:
            cells.pop()
        if not any(cells) or _repeats_header(cells, columns):
            continue
        if (missing_count := len(columns) - len(cells)) > 0:
            budget.consume_bytes(missing_count * table_limits.CELL_BYTES)
            cells += [""] * missing_count
        rows.append((number, cells))
        table_limits.check_row_count(len(rows))
    return Table(columns, rows)


def _repeats_header(cells: list[str], columns: list[str]) -> bool:
    """Joining two files leaves the second one's header in the middle, with any byte-order mark."""
    if len(cells) != len(columns):
        return False
    for cell, name in zip(cells, columns, strict=True):
        if normalize_column_name(cell.removeprefix("\ufeff")) != name:
            return False
    return True
