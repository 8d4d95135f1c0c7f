"""Parsing and writing CSV, with the escapes that keep a spreadsheet from running a cell."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from cm2ray.errors import UserError

type NumberedRow = tuple[int, list[str]]

# A spreadsheet that splits at semicolons or tabs ignores our quoting, so it starts a cell after
# each of those, and after each line break.
_CELL_START = r"(?<![^;\t\r\n])"
_FORMULA_PREFIX = r"""(?=['" ]*[-+=@\t\r])"""
_FORMULA = re.compile(_CELL_START + _FORMULA_PREFIX)
_ESCAPED_FORMULA = re.compile(_CELL_START + "'" + _FORMULA_PREFIX)
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")
_PATH_MARKER = re.compile(r"\w\w[/\\]\w|\w\.[a-z]\w{1,3}$", re.IGNORECASE)


def format_csv(rows: Iterable[Sequence[object]], line_terminator: str) -> str:
    """CSV with an apostrophe before all that could run as a formula. ``read_table`` removes it."""
    text = io.StringIO()
    minimal_writer = csv.writer(text, lineterminator=line_terminator)
    quoting_writer = csv.writer(text, lineterminator=line_terminator, quoting=csv.QUOTE_STRINGS)
    for row in rows:
        # Some spreadsheets split at commas, semicolons and tabs at once, except inside quotes.
        has_separator = any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in row)
        writer = quoting_writer if has_separator else minimal_writer
        writer.writerow(_escape_formulas(cell, index) for index, cell in enumerate(row))
    return text.getvalue()


def encode_spreadsheet(rows: Iterable[Sequence[object]]) -> bytes:
    """``format_csv``, with the byte-order mark that tells a spreadsheet the encoding."""
    return format_csv(rows, "\r\n").encode("utf-8-sig")


def _escape_formulas(cell: object, column_index: int) -> object:
    if not isinstance(cell, str):
        return cell
    # Without a split at commas, a minus sign in the first column makes the entire line a formula.
    if column_index > 0 and _NEGATIVE.fullmatch(cell):
        return cell
    return _FORMULA.sub("'", cell)


def unescape_formulas(cells: list[str]) -> list[str]:
    return [_ESCAPED_FORMULA.sub("", cell) if "'" in cell else cell for cell in cells]


def looks_like_path(cell: str) -> bool:
    return _PATH_MARKER.search(cell) is not None


def parse_csv(text: str, separator: str, header_number: int | None = None) -> Iterator[NumberedRow]:
    """Yield the rows that have a cell. With ``header_number``, skip titles and check quoting."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 0
    column_count = 0
    previous_offset = 0
    previous_line_number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            spans_lines = reader.line_num > previous_line_number + 1
            if column_count and spans_lines:
                row_text = text[previous_offset : lines.tell()]
                if _has_unclosed_quote(row_text, separator, column_count):
                    raise UserError(f"row {number} opens a quotation mark that it does not close")
            previous_offset = lines.tell()
            previous_line_number = reader.line_num
            if number == header_number:
                column_count = len(cells)
            if number >= (header_number or 0) and any(cells):
                yield number, unescape_formulas(cells)
    except csv.Error:
        raise UserError(
            f"row {number + 1} opens a quotation mark that it does not close, or has a cell of "
            f"over {csv.field_size_limit():,} characters"
        ) from None


def _has_unclosed_quote(row_text: str, separator: str, column_count: int) -> bool:
    """Whether a row of several lines results from a stray quotation mark, not a line break."""
    if row_text.count('"') % 2:
        return True
    # Two stray marks enclose the rows between them. Each line is then a row that names a file.
    lines = [line.split(separator) for line in row_text.splitlines() if line.strip()]
    return all(len(cells) >= column_count and any(map(looks_like_path, cells)) for cells in lines)
