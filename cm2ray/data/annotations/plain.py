"""Tables with one row for each annotation: a start, an end or a duration, and a label."""

from functools import partial

from cm2ray.data.annotations.cells import Record, TimeParser, iterate_records
from cm2ray.data.annotations.columns import (
    FILE_COLUMNS,
    RangeColumns,
    find_label_column,
    find_range_columns,
)
from cm2ray.data.annotations.tiers import StatedAnnotations, Tier
from cm2ray.data.labels import FORMULA_ERRORS
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.signals.numbers import MIN_RANGE_SECONDS
from cm2ray.signals.table import Table

_RECORDING_COLUMNS = (
    *("recording", "recording_id", *FILE_COLUMNS, "video_id"),
    *("audio", "audio_file", "video_file", "media_file", "clip_id"),
)
_TIER_COLUMNS = ("tier", "observation", "observation_id", "annotator")


def parse_plain_table(table: Table, frame_rate: float | None) -> list[Tier]:
    """A column of recordings or of tiers divides the rows into tiers."""
    reader = RangeReader(table, find_label_column(table), frame_rate)
    recording_columns = [name for name in _RECORDING_COLUMNS if name in table.columns][:1]
    tier_columns = [name for name in _TIER_COLUMNS if name in table.columns]
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in iterate_records(table):
        key = tuple(record.cells[name] for name in recording_columns + tier_columns)
        if key and groups and all(key) != all(next(iter(groups))):
            raise UserError(
                f"row {record.row}: {', '.join(recording_columns + tier_columns)} must be set in "
                "every row or in none"
            )
        groups.setdefault(key, []).append(record)
    return [
        Tier(key, partial(reader.read_records, records), key[: len(recording_columns)])
        for key, records in groups.items()
    ]


class RangeReader:
    """Reads annotations from the rows of ``table``. A row without an end is a point event."""

    def __init__(self, table: Table, label_column: str, frame_rate: float | None = None) -> None:
        self._label_column = label_column
        self._columns: RangeColumns = find_range_columns(table)
        self._parser = TimeParser(table, [self._columns.start, self._columns.end], frame_rate)

    def read_records(self, records: list[Record]) -> StatedAnnotations:
        annotations = list(map(self._read_record, records))
        _reject_day_fractions(annotations)
        return StatedAnnotations(annotations)

    def _read_record(self, record: Record) -> Annotation:
        start_column, end_column, end_is_duration = self._columns
        label = record.cells[self._label_column]
        if label in FORMULA_ERRORS:
            raise UserError(f"row {record.row}: {label} is the error of a spreadsheet's formula")
        start = self._parser.parse_time(record, start_column)
        if not record.cells[end_column.name]:
            return Annotation(start, start, label)
        end = self._parser.parse_time(record, end_column)
        if end_is_duration:
            end += start
        if end < start:
            raise UserError(
                f"row {record.row}: {end_column.name} ({record.cells[end_column.name]}) puts the "
                f"end before {start_column.name} ({record.cells[start_column.name]})"
            )
        return Annotation(start, end, label)


def _reject_day_fractions(annotations: list[Annotation]) -> None:
    if any(annotation.end >= 1 for annotation in annotations):
        return
    for start, end, _ in annotations:
        if 0 < end - start < MIN_RANGE_SECONDS:
            raise UserError(
                f"the range from {start:g} to {end:g} is under a millisecond. A spreadsheet "
                "stores a time as a fraction of a day; format the cells as times"
            )
