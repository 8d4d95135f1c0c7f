"""Dates, times of day and NumPy's temporal types as seconds."""

import math
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import numpy as np

from cm2ray.signals import numbers, series_cells
from cm2ray.signals.spans import UnreadableClipError

_DAY_SECONDS = 86_400
_DATE_AND_TIME = re.compile(
    r"""(?:(?P<date>.*?\w)[\sT_,]+)??
    (?P<hours>\d{1,2}):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+|:\d{3})?))?
    \s*(?:(?P<meridiem>[ap])\.?m\.?)?\s*(?:Z|[A-Z]{2,3}T|UTC|GMT)?
    \s*(?:(?P<zone_sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?""",
    re.VERBOSE | re.IGNORECASE,
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATE_FORMATS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%d %b %y", "%a %d %b %Y", "%a %b %d %Y"),
)


def _parse_date(text: str) -> dict[str, int]:
    """The day number under each of the formats that ``text`` fits."""
    fields = " ".join(re.findall(r"[a-zA-Z]+|\d+", text))
    days = {}
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            days[date_format] = date.strptime(fields, date_format).toordinal()
    return days


def _count_days(earlier: str, later: str) -> int:
    """The order of day and month is unknown, so the next day is preferred to another reading."""
    earlier_days = _parse_date(earlier)
    later_days = _parse_date(later)
    counts = {
        later_days[key] - earlier_days[key] for key in earlier_days.keys() & later_days.keys()
    }
    if 1 in counts:
        return 1
    if len(counts) != 1:
        raise UnreadableClipError(
            f"the days from {earlier!r} to {later!r} are unclear; write dates as 2026-05-31"
        )
    return counts.pop()


class TimeParser:
    """Converts the consecutive parts of one column to seconds from an arbitrary origin.

    With ``skips_bad_times``, a cell that cannot be parsed counts as missing. That does not
    apply if no cell of the first part can be parsed, because the column's format is then unknown.
    """

    def __init__(self, skips_bad_times: bool = False) -> None:
        self._skips_bad_times = skips_bad_times
        self._date = ""
        self._day = 0
        self._previous_seconds = math.nan
        self._is_iso: bool | None = None
        self._origin: Any = None

    def parse_column(self, column: np.ndarray) -> np.ndarray:
        """float64, with NaN for a missing time."""
        if column.dtype.kind in "mM":
            return self._convert_ticks(column)
        cells = [(cell or "").strip() for cell in column]
        is_first_part = self._is_iso is None
        if is_first_part:
            self._is_iso = self._has_iso_cells(cells)
        parse_cell = self._parse_iso_seconds if self._is_iso else self._parse_cell
        seconds = []
        errors = []
        for cell in cells:
            try:
                seconds.append(parse_cell(cell))
            except UnreadableClipError as error:
                if not self._skips_bad_times:
                    raise
                seconds.append(math.nan)
                errors.append(error)
        if errors and is_first_part and np.isnan(seconds).all():
            raise errors[0]
        return np.array(seconds, np.float64)

    def _has_iso_cells(self, cells: list[str]) -> bool:
        if not _ISO_DATE.match(next(filter(None, cells), "")):
            return False
        try:
            return any(list(map(self._parse_iso, cells)))
        except UnreadableClipError:
            return False

    @staticmethod
    def _parse_iso(cell: str) -> datetime | None:
        if series_cells.is_missing(cell):
            return None
        try:
            return datetime.fromisoformat(cell)
        except ValueError:
            raise UnreadableClipError(
                f"the time {cell[:40]!r} is not like the others; correct or remove its row"
            ) from None

    def _parse_iso_seconds(self, cell: str) -> float:
        timestamp = self._parse_iso(cell)
        if timestamp is None:
            return math.nan
        if timestamp.tzinfo is None:
            timestamp = timestamp.replace(tzinfo=UTC)
        self._origin = self._origin or timestamp
        return (timestamp - self._origin).total_seconds()

    def _convert_ticks(self, column: np.ndarray) -> np.ndarray:
        """The origin is subtracted first, because float64 cannot hold nanoseconds since 1970."""
        if self._origin is None or np.isnat(self._origin):
            self._origin = np.fmin.reduce(column)
        return (column - self._origin) / np.timedelta64(1, "s")

    def _parse_cell(self, cell: str) -> float:
        if series_cells.is_missing(cell):
            return math.nan
        match = _DATE_AND_TIME.fullmatch(cell)
        if match and "day" not in cell and (match["date"] or match["seconds"]):
            return self._parse_date_and_time(match)
        with suppress(ValueError):
            return numbers.parse_seconds(cell, {".", ","})
        if timestamp := self._parse_iso(cell):
            return (timestamp - datetime(1970, 1, 1, tzinfo=timestamp.tzinfo)).total_seconds()
        return math.nan

    def _parse_date_and_time(self, match: re.Match[str]) -> float:
        hours = int(match["hours"])
        if meridiem := match["meridiem"]:
            hours %= 12
            if meridiem in "pP":
                hours += 12
        seconds = float(re.sub("[,:]", ".", match["seconds"] or "0"))
        seconds += 3600 * hours + 60 * int(match["minutes"])
        if match["date"]:
            if self._date and match["date"] != self._date:
                self._day += _count_days(self._date, match["date"])
            self._date = match["date"]
        elif abs(seconds - self._previous_seconds) > _DAY_SECONDS * 23 / 24:
            # Midnight has passed, or a row from before midnight is out of order.
            self._day += 1 if seconds < self._previous_seconds else -1
        self._previous_seconds = seconds
        if match["zone_sign"]:
            offset = 3600 * int(match["zone_hours"]) + 60 * int(match["zone_minutes"] or 0)
            seconds += offset if match["zone_sign"] == "-" else -offset
        return seconds + self._day * _DAY_SECONDS
