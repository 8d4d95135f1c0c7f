"""The child process of ``workbook.py``: a workbook on stdin, and its sheets as JSON on stdout.

It imports nothing from cm2ray. It rejects a file with ``SIZE_EXIT_STATUS``, or with a message.
"""

import io
import json
import resource
import sys
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time, timedelta
from xml.etree import ElementTree

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

# The first and the last cell, each as a row index and a column index.
type CellRange = tuple[tuple[int, int], tuple[int, int]]
type RowsByIndex = dict[int, list[str]]

SIZE_EXIT_STATUS = 3

_BASE_MEMORY_BYTES = 2**30
_MEMORY_PER_FILE_BYTE = 50
_BASE_XML_BYTES = 64 * 2**20
_XML_PER_FILE_BYTE = 200
_ODS_CONTENT = "content.xml"
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def _limit_memory(file_bytes: int) -> None:
    max_bytes = _BASE_MEMORY_BYTES + _MEMORY_PER_FILE_BYTE * file_bytes
    # The call fails if the inherited limit is lower, and on macOS.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _format_cell(value: object) -> str:
    match value:
        case str():
            return value
        case bool():
            return str(value).upper()
        case float():
            # Spreadsheets show 15 significant digits, and an integer without a fraction.
            return f"{value:.15g}"
        case CellError():
            return value.value
        case timedelta() if value < timedelta():
            return f"-{-value}"
        case time():
            return _format_cell(datetime.combine(datetime.min, value) - datetime.min)
        case _:
            return str(value)


def _read_rows(sheet: CalamineSheet) -> RowsByIndex:
    """The rows that have a cell. Their cells start at the sheet's first used column."""
    if sheet.start is None:
        return {}
    rows: Iterator[list] = sheet.iter_rows(preserve_errors=True)
    return {
        index: list(map(_format_cell, values))
        for index, values in enumerate(rows)
        if values.count("") < len(values)
    }


def _fill_merged_cells(rows: RowsByIndex, ranges: list[CellRange], first_column: int) -> None:
    """A merged range stores its value in its first cell only, but the value holds for all."""
    for (top, left), (bottom, right) in ranges:
        start = left - first_column
        if top not in rows or not 0 <= start < len(rows[top]):
            continue
        stop = min(right + 1 - first_column, len(rows[top]))
        values = [rows[top][start]] * (stop - start)
        for index in filter(rows.__contains__, range(top, bottom + 1)):
            rows[index][start:stop] = values


def _find_ods_merged_ranges(content_xml: bytes) -> dict[str, list[CellRange]]:
    """By sheet name. calamine does not report the merged cells of OpenDocument files."""
    ranges: dict[str, list[CellRange]] = defaultdict(list)
    if b"covered-table-cell" not in content_xml:
        return ranges
    sheet_ranges: list[CellRange] = []
    row_index = 0
    for _, element in ElementTree.iterparse(io.BytesIO(content_xml)):
        if element.tag == f"{_ODS_TABLE}table-row":
            sheet_ranges += _iterate_ods_row_ranges(element, row_index)
            row_index += _get_ods_count(element, "rows-repeated")
            element.clear()
        elif element.tag == f"{_ODS_TABLE}table":
            ranges[element.attrib[f"{_ODS_TABLE}name"]] = sheet_ranges
            sheet_ranges = []
            row_index = 0
    return ranges


def _iterate_ods_row_ranges(row: ElementTree.Element, row_index: int) -> Iterator[CellRange]:
    column_index = 0
    for cell in row:
        height = _get_ods_count(cell, "rows-spanned")
        width = _get_ods_count(cell, "columns-spanned")
        if height * width > 1:
            yield (row_index, column_index), (row_index + height - 1, column_index + width - 1)
        column_index += _get_ods_count(cell, "columns-repeated")


def _get_ods_count(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_ODS_TABLE}number-{name}", 1))


def _iterate_formula_results(archive: zipfile.ZipFile) -> Iterator[str | None]:
    """The stored result of each formula in an .xlsx file, or ``None`` if there is none."""
    for name in archive.namelist():
        is_sheet = name.startswith("xl/worksheets/") and name.endswith(".xml")
        if not is_sheet or b"</f>" not in archive.read(name):
            continue
        for _, element in ElementTree.iterparse(archive.open(name)):
            if not element.tag.endswith("}row"):
                continue
            for cell in element.iterfind("*/{*}f/.."):
                result = cell.findtext("{*}v")
                yield result if cell.get("t") == "str" else result or None
            element.clear()


def _reject_uncomputed_formulas(archive: zipfile.ZipFile) -> None:
    """Libraries that write formulas store no result, or 0 with a request to recalculate."""
    results = set(_iterate_formula_results(archive))
    has_placeholders = results == {"0"} and b"fullCalcOnLoad" in archive.read("xl/workbook.xml")
    if None in results or has_placeholders:
        sys.exit(
            "its formulas have no stored results. Recalculate it in a spreadsheet program and "
            "save it, or write values instead"
        )


def _inspect_archive(content: bytes) -> dict[str, list[CellRange]] | None:
    """Validate the XML. Returns the merged ranges of an .ods file, and otherwise ``None``."""
    if not content.startswith(b"PK"):
        return None
    archive = zipfile.ZipFile(io.BytesIO(content))
    xml_bytes = sum(member.file_size for member in archive.infolist())
    if xml_bytes > _BASE_XML_BYTES + _XML_PER_FILE_BYTE * len(content):
        raise MemoryError
    if _ODS_CONTENT in archive.namelist():
        return _find_ods_merged_ranges(archive.read(_ODS_CONTENT))
    _reject_uncomputed_formulas(archive)
    return None


def _read_sheets(content: bytes) -> Iterator[tuple[str, RowsByIndex]]:
    ods_ranges = _inspect_archive(content)
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    for metadata in workbook.sheets_metadata:
        if metadata.typ != SheetTypeEnum.WorkSheet or metadata.visible != SheetVisibleEnum.Visible:
            continue
        sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=ods_ranges is None)
        rows = _read_rows(sheet)
        ranges = sheet.merged_cell_ranges if ods_ranges is None else ods_ranges[metadata.name]
        _, first_column = sheet.start or (0, 0)
        _fill_merged_cells(rows, ranges, first_column)
        yield metadata.name, rows


def _convert_workbook(content: bytes, max_bytes: int, cell_bytes: int) -> str:
    sheets = {}
    byte_count = 0
    for name, rows in _read_sheets(content):
        for cells in rows.values():
            byte_count += cell_bytes * len(cells) + sum(map(len, cells))
        if byte_count > max_bytes:
            raise MemoryError
        sheets[name] = [(index + 1, cells) for index, cells in rows.items()]
    return json.dumps(sheets)


def main() -> None:
    max_bytes, cell_bytes = map(int, sys.argv[1:])
    content = sys.stdin.buffer.read()
    _limit_memory(len(content))
    try:
        sys.stdout.write(_convert_workbook(content, max_bytes, cell_bytes))
    except MemoryError:
        sys.exit(SIZE_EXIT_STATUS)
    except (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError) as error:
        if "limit exceeded" in str(error):
            sys.exit(SIZE_EXIT_STATUS)
        # calamine tries each format in turn, and then no longer reports why the right one failed.
        sys.exit(
            f"it does not open as a workbook ({error}). It is corrupt, has a password, has over "
            "100 million cells, or is another kind of archive"
        )


if __name__ == "__main__":
    main()
