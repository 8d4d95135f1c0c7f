"""BORIS's exports: tabular (a row for each start or stop) and aggregated (one for each range)."""

from functools import partial

from cm2ray.data.annotations.boris_events import BorisEvent, convert_to_media_time, pair_events
from cm2ray.data.annotations.cells import Record, TimeParser, iterate_records
from cm2ray.data.annotations.columns import TimeColumn
from cm2ray.data.annotations.plain import RangeReader
from cm2ray.data.annotations.tiers import StatedAnnotations, Tier
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.signals.table import Table, normalize_column_name

_STATUS_COLUMNS = ("status", "behavior_type")
_MEDIA_COLUMNS = ("media_file_name", "media_file_path", "media_file")
_TIME = TimeColumn("time", "time", "s")
_TIME_OFFSET = TimeColumn("time_offset_(s)", "offset", "s")
BORIS_HEADER_NAMES = {"time", "subject", "behavior", *_STATUS_COLUMNS}


def is_boris_export(table: Table) -> bool:
    columns = set(table.columns)
    is_tabular = "time" in columns and not columns.isdisjoint(_STATUS_COLUMNS)
    return "behavior" in columns and (is_tabular or "behavior_type" in columns)


def parse_boris_export(table: Table) -> list[Tier]:
    """Each observation is a tier."""
    reader = _ObservationReader(table)
    groups: dict[str, list[Record]] = {}
    for record in reader.list_records():
        groups.setdefault(record.cells.get("observation_id", ""), []).append(record)
    return [
        Tier((name,), partial(reader.read_observation, records), reader.list_media(records)[:1])
        for name, records in groups.items()
    ]


def _get_first_cell(record: Record, columns: tuple[str, ...]) -> str:
    return next((record.cells[name] for name in columns if name in record.cells), "")


class _ObservationReader:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._parser = TimeParser(table, [_TIME, _TIME_OFFSET])
        self._range_reader = None if "time" in table.columns else RangeReader(table, "behavior")

    def list_records(self) -> list[Record]:
        """Before version 8, the observation's ID and time offset are above the header."""
        title_cells = {
            normalize_column_name(cells[0]): cells[1].strip()
            for _, cells in self._table.title_rows
            if len(cells) > 1
        }
        shared_cells = {
            name: title_cells.get(name, "") for name in ("observation_id", _TIME_OFFSET.name)
        }
        return [Record(row, shared_cells | cells) for row, cells in iterate_records(self._table)]

    def list_media(self, records: list[Record]) -> list[str]:
        names = (_get_first_cell(record, _MEDIA_COLUMNS) for record in records)
        return [name for name in dict.fromkeys(names) if name not in ("", "NA")]

    def read_observation(self, records: list[Record]) -> StatedAnnotations:
        time_offset = 0.0
        if records[0].cells[_TIME_OFFSET.name] not in ("", "NA"):
            time_offset = self._parser.parse_time(records[0], _TIME_OFFSET)
        annotations = self._read_annotations(records)
        return convert_to_media_time(annotations, time_offset, self.list_media(records))

    def _read_annotations(self, records: list[Record]) -> list[Annotation]:
        if self._range_reader:
            return self._range_reader.read_records(records).annotations
        return pair_events(map(self._read_event, records))

    def _read_event(self, record: Record) -> BorisEvent:
        seconds = self._parser.parse_time(record, _TIME)
        subject = record.cells.get("subject", "")
        cell = _get_first_cell(record, _STATUS_COLUMNS)
        match cell.casefold():
            case "start" | "stop" | "point" as status:
                return BorisEvent(seconds, subject, record.cells["behavior"], status)
        raise UserError(f"row {record.row}: the status is {cell!r}, not START, STOP or POINT")
