"""The timing cells of a manifest's row: each sensor's range, clock and frame rate."""

import re
from itertools import product
from typing import Literal, NamedTuple

from cm2ray.data.timing import Clock
from cm2ray.errors import UserError
from cm2ray.signals import numbers
from cm2ray.signals.spans import WITH_VIDEO, Span
from cm2ray.signals.table import Table

_SHARED_SUFFIXES = ("start", "end", "start_frame", "end_frame", "fps")
_RANGE_SUFFIXES = (*_SHARED_SUFFIXES, "offset", "drift", "sample_rate")
# The header tokens that suggest a range, by the bound that they would specify.
_RANGE_TOKENS = {
    "start": {"start", "begin", "onset", "from", "first", "in"},
    "end": {"end", "stop", "finish", "to", "last", "out", "duration"},
}
_UNIT_TOKENS = {"time", "timestamp", "frame", "index", "idx", "clip", "segment", "t", "at"}
_UNIT_TOKENS |= {"s", "sec", "secs", "second", "seconds", "ms", "msec", "min", "hh", "mm", "ss"}
_HEADER_TOKEN = re.compile("time(?:stamp)?|frame|(?:(?!time|frame)[a-z])+")
_MAX_DRIFT = 0.5


class _RangeColumns(NamedTuple):
    start: str
    end: str


class Timing(NamedTuple):
    """One sensor's timing cells. ``scope`` says what ``clock`` applies to."""

    span: Span = Span()
    clock: Clock = Clock()
    scope: Literal["recording", "shared_range", "own_range"] = "recording"
    fps: float | None = None


def build_recording_span(clock: Clock) -> Span:
    """The span of a row without a range: what the file holds from reference time 0."""
    if clock.offset > 0:
        return Span(round(float(clock.offset), 6), None, "seconds")
    return Span()


def _build_missing_bound_error(filled_column: str, empty_column: str) -> ValueError:
    return ValueError(f"{filled_column} is set but {empty_column} is not; set both or neither")


class TimingParser:
    """``columns`` are the sensors' columns. ``range_columns`` are the table's timing columns.

    ``side_columns`` take no shared range or frame rate, and ``own_rate_columns`` no shared rate.
    """

    def __init__(
        self, table: Table, columns: list[str], side_columns: set[str], own_rate_columns: set[str]
    ) -> None:
        self._columns = columns
        self._side_columns = side_columns
        self._own_rate_columns = side_columns | own_rate_columns
        candidates = {f"{column}_{suffix}" for column in columns for suffix in _RANGE_SUFFIXES}
        candidates -= {f"{column}_drift" for column in side_columns}
        candidates |= set(_SHARED_SUFFIXES)
        self.range_columns = candidates.intersection(table.columns)
        decimal_columns = {name for name in self.range_columns if not name.endswith("_frame")}
        decimal_marks = numbers.DecimalMarks.from_table(table, decimal_columns)
        self._decimal_marks = decimal_marks.get_marks(decimal_columns)
        if table.sheet:
            numbers.reject_ambiguous_durations(table, decimal_columns)
        self._ranges = {column: self._list_ranges(column) for column in columns}
        self._timing_columns = {column: self._list_timing_columns(column) for column in columns}
        self._last_cells: list[tuple[str, str]] = []
        self._last_timing = Timing()

    def list_bound_columns(self) -> list[str]:
        """The columns of all starts and ends."""
        return sorted({name for pairs in self._ranges.values() for pair in pairs for name in pair})

    def _list_prefixes(self, column: str) -> list[str]:
        """The prefixes of the range columns that apply to a sensor. Shared columns have none."""
        if column in self._side_columns:
            return [f"{column}_"]
        return [f"{column}_", ""]

    def _list_ranges(self, column: str) -> list[_RangeColumns]:
        """By precedence: the sensor's range before the shared range, and frames before seconds."""
        candidates = (
            _RangeColumns(f"{prefix}start{unit}", f"{prefix}end{unit}")
            for prefix, unit in product(self._list_prefixes(column), ("_frame", ""))
        )
        return [pair for pair in candidates if self.range_columns.intersection(pair)]

    def _list_timing_columns(self, column: str) -> list[str]:
        prefixes = self._list_prefixes(column)
        candidates = {prefix + suffix for prefix, suffix in product(prefixes, _RANGE_SUFFIXES)}
        if column in self._own_rate_columns:
            candidates.discard("fps")
        return sorted(self.range_columns & candidates)

    def reject_misnamed_range(self, name: str, selected_columns: list[str]) -> None:
        """Ignoring a misnamed range would silently turn each clip into its entire recording."""
        named_columns = [
            column for column in self._columns if re.search(rf"(^|_){re.escape(column)}(_|$)", name)
        ]
        if named_columns:
            remainder = name.replace(max(named_columns, key=len), "")
            affected_columns = [column for column in selected_columns if column in named_columns]
        else:
            remainder = name
            affected_columns = [
                column for column in selected_columns if column not in self._side_columns
            ]
        tokens = set(_HEADER_TOKEN.findall(remainder)) - _UNIT_TOKENS
        bound = next((bound for bound, known in _RANGE_TOKENS.items() if tokens & known), None)
        if bound is None or not tokens <= _RANGE_TOKENS[bound] | {"in"}:
            return
        for column in affected_columns:
            # Without a start, a duration only describes the file.
            if "duration" in tokens and not self._ranges[column]:
                continue
            prefixes = [f"{column}_"] if named_columns else [f"{column}_", ""]
            valid_names = {
                f"{prefix}{bound}{unit}" for prefix, unit in product(prefixes, ("", "_frame"))
            }
            if not valid_names & self.range_columns:
                raise UserError(
                    f"the column {name!r} looks like a clip's range, but would be ignored. Give "
                    f"the {bound} as '{prefixes[-1]}{bound}' in seconds or as "
                    f"'{prefixes[-1]}{bound}_frame'; if it is no range, rename it"
                )

    def parse_timing(self, record: dict[str, str], column: str, with_range: bool) -> Timing:
        if column in self._side_columns and not self._timing_columns[column]:
            return Timing(WITH_VIDEO)
        if not (with_range and self.range_columns):
            return Timing()
        # Sensors usually have the same range and frame rate, which are then parsed once per row.
        cells = [(name, record[name]) for name in self._timing_columns[column]]
        if cells != self._last_cells:
            # The cache is updated only after both values have parsed without an error.
            fps = self._parse_frame_rate(record, column)
            self._last_timing = self._parse_range(record, column)._replace(fps=fps)
            self._last_cells = cells
        return self._last_timing

    def _parse_frame_rate(self, record: dict[str, str], column: str) -> float | None:
        name = f"{column}_fps"
        synonym = f"{column}_sample_rate"
        if record.get(synonym):
            if self._parse_number(record, name) not in (None, self._parse_number(record, synonym)):
                raise ValueError(f"{name} and {synonym} differ; keep one of them")
            name = synonym
        if not record.get(name) and column not in self._own_rate_columns:
            name = "fps"
        fps = self._parse_number(record, name)
        if fps is not None and fps <= 0:
            raise ValueError(f"{name} must be above 0, not {record[name]}")
        return fps

    def _parse_number(self, record: dict[str, str], name: str) -> float | None:
        if not (cell := record.get(name)):
            return None
        try:
            if name.endswith("_frame"):
                return numbers.parse_frame(cell)
            return numbers.parse_seconds(cell, self._decimal_marks)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    def _parse_clock(self, record: dict[str, str], column: str) -> Clock:
        offset = self._parse_number(record, f"{column}_offset") or 0
        if column in self._side_columns:
            return Clock(offset)
        drift = self._parse_number(record, f"{column}_drift") or 0
        if abs(drift) >= _MAX_DRIFT:
            raise ValueError(
                f"{column}_drift must be between -{_MAX_DRIFT} and {_MAX_DRIFT}, not {drift:g}. "
                "It is a fraction: 0.001 is 0.1%"
            )
        return Clock(offset, drift)

    def _parse_range(self, record: dict[str, str], column: str) -> Timing:
        clock = self._parse_clock(record, column)
        filled_ranges = [pair for pair in self._ranges[column] if any(map(record.get, pair))]
        if filled_ranges:
            span = self._parse_span(record, column, filled_ranges[0], clock)
            is_shared = filled_ranges[0] == ("start", "end")
            return Timing(span, clock, "shared_range" if is_shared else "own_range")
        if column in self._side_columns:
            return Timing(WITH_VIDEO._replace(start=clock.offset))
        return Timing(build_recording_span(clock), clock)

    def _parse_span(
        self, record: dict[str, str], column: str, range_columns: _RangeColumns, clock: Clock
    ) -> Span:
        start_column, end_column = range_columns
        start = self._parse_number(record, start_column)
        end = self._parse_number(record, end_column)
        if start is None and any(pair.start in record for pair in self._ranges[column]):
            raise _build_missing_bound_error(end_column, start_column)
        if end is None and any(pair.end in record for pair in self._ranges[column]):
            raise _build_missing_bound_error(start_column, end_column)
        in_frames = start_column.endswith("_frame")
        start = start or 0
        if any(clock):
            if in_frames and clock.offset:
                raise ValueError(f"{column}_offset is in seconds, but the range is in frames")
            if in_frames:
                raise ValueError(f"{column}_drift applies to seconds, but the range is in frames")
            start = clock.to_sensor_time(start)
            if end is not None:
                end = clock.to_sensor_time(end)
        if start < 0:
            raise ValueError(
                f"{start_column}: the {column} clip would start at {start:g}, before its file"
            )
        if end is not None and end <= start:
            raise ValueError(
                f"{end_column} ({record[end_column]}) must be after "
                f"{start_column} ({record.get(start_column) or 0})"
            )
        if in_frames:
            return Span(start, end, "frames")
        if end is not None and end < 1 and end - start < numbers.MIN_RANGE_SECONDS:
            raise ValueError(
                f"{start_column} to {end_column} ({record[end_column]}) is under a millisecond. A "
                "spreadsheet stores a time as a fraction of a day; format the cells as times"
            )
        return Span(round(float(start), 6), end and round(end, 6), "seconds")
