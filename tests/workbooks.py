"""Writers of .xlsx and .ods files, which share no code with the reader."""

from datetime import timedelta
from typing import NamedTuple
from xml.sax.saxutils import escape
from zipfile import ZIP_DEFLATED, ZipFile

import xlsxwriter

_ODS_TYPE = "application/vnd.oasis.opendocument.spreadsheet"
_ODS_NAMESPACES = " ".join(
    f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
    for name in ("office", "table", "text", "manifest")
)


class Formula(NamedTuple):
    text: str
    result: float | str


class Merged(NamedTuple):
    """A cell that spans ``height`` rows. The cells that it covers are ``None``."""

    value: str
    height: int


def write_workbook(path, sheets):
    """``sheets`` has the rows of each sheet by its name."""
    if path.suffix == ".ods":
        write_ods(path, {name: "".join(map(format_ods_row, rows)) for name, rows in sheets.items()})
        return
    with xlsxwriter.Workbook(path) as workbook:
        time_format = workbook.add_format({"num_format": "mm:ss.000"})
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, value in enumerate(row):
                    _write_xlsx_cell(sheet, row_index, column_index, value, time_format)


def _write_xlsx_cell(sheet, row, column, value, time_format):
    match value:
        case Formula(text, result):
            sheet.write_formula(row, column, text, None, result)
        case Merged(text, height):
            sheet.merge_range(row, column, row + height - 1, column, text)
        case timedelta():
            sheet.write_number(row, column, value / timedelta(days=1), time_format)
        case str():
            sheet.write_string(row, column, value)
        case int() | float():
            sheet.write_number(row, column, value)


def _format_ods_cell(value, attributes=""):
    match value:
        case None:
            return "<table:covered-table-cell/>"
        case Formula(text, result):
            return _format_ods_cell(result, f'table:formula="of:{text}"')
        case Merged(text, height):
            return _format_ods_cell(text, f'table:number-rows-spanned="{height}"')
        case timedelta():
            minutes, seconds = divmod(value.total_seconds(), 60)
            duration = f"PT{minutes // 60:02.0f}H{minutes % 60:02.0f}M{seconds:06.3f}S"
            attributes += f' office:value-type="time" office:time-value="{duration}"'
        case str():
            attributes += ' office:value-type="string"'
        case _:
            attributes += f' office:value-type="float" office:value="{value}"'
    return (
        f"<table:table-cell {attributes}><text:p>{escape(str(value))}</text:p></table:table-cell>"
    )


def format_ods_row(cells, repeat_count=1):
    content = "".join(map(_format_ods_cell, cells)) or "<table:table-cell/>"
    return (
        f'<table:table-row table:number-rows-repeated="{repeat_count}">{content}</table:table-row>'
    )


def write_ods(path, row_xml_by_sheet):
    tables = "".join(
        f'<table:table table:name="{name}">{rows}</table:table>'
        for name, rows in row_xml_by_sheet.items()
    )
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", _ODS_TYPE)
        archive.writestr("META-INF/manifest.xml", f"<manifest:manifest {_ODS_NAMESPACES}/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {_ODS_NAMESPACES}>{body}</office:document-content>",
        )
