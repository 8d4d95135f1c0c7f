"""The rows of a table of annotations, and the times in their cells."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cm2ray.data.annotations.columns import FRAMES, SECONDS_BY_UNIT, TimeColumn
from cm2ray.errors import UserError
from cm2ray.signals import numbers
from cm2ray.signals.table import Table


class Record(NamedTuple):
    """``row`` is the number that a spreadsheet shows, and ``cells`` is keyed by column name."""

    row: int
    cells: dict[str, str]


def iterate_records(table: Table) -> Iterator[Record]:
    for row, cells in table.rows:
        if len(cells) > len(table.columns):
            raise UserError(
                f"row {row} has {len(cells)} cells but the header has {len(table.columns)}; put "
                "quotation marks around a value that contains the separator"
            )
        yield Record(row, dict(zip(table.columns, cells, strict=True)))


class TimeParser:
    """Parses the cells of ``columns`` to seconds. ``frame_rate`` converts frame numbers."""

    def __init__(
        self, table: Table, columns: Sequence[TimeColumn], frame_rate: float | None = None
    ) -> None:
        names = {column.name for column in columns}
        if table.sheet:
            numbers.reject_ambiguous_durations(table, names)
        self._decimal_marks = numbers.DecimalMarks.from_table(table, names).get_marks(names)
        self._frame_rate = frame_rate

    def parse_time(self, record: Record, column: TimeColumn) -> float:
        try:
            return self._parse_cell(record.cells[column.name], column.unit)
        except ValueError as error:
            raise UserError(f"row {record.row}: {column.name}: {error}") from None

    def _parse_cell(self, cell: str, unit: str) -> float:
        if not cell:
            raise ValueError("the cell is empty")
        if unit in ("", "s"):
            return numbers.parse_seconds(cell, self._decimal_marks)
        if unit != FRAMES:
            return numbers.parse_decimal(cell, self._decimal_marks) * SECONDS_BY_UNIT[unit]
        if not self._frame_rate:
            raise ValueError("the recording's frame rate is unknown; give the times in seconds")
        return numbers.parse_frame(cell) / self._frame_rate
