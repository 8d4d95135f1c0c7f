"""Finding the time and label columns of a table of annotations, under their common names."""

import re
from itertools import product
from typing import NamedTuple

from cm2ray.errors import UserError
from cm2ray.signals.table import Table

# The usual names of a column that names each row's file, by precedence.
FILE_COLUMNS = ("file", "filename", "file_name", "path", "video")

FRAMES = "frames"
SECONDS_BY_UNIT = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60}

_BOUND_WORDS = {
    "start": ("start", "begin", "beginning", "onset", "from", "tmin", "xmin"),
    "end": ("end", "stop", "finish", "offset", "to", "until", "tmax", "xmax"),
    "duration": ("duration", "dur", "length"),
}
_UNIT_WORDS = {
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ms": ("ms", "msec", "millis", "milliseconds"),
    "us": ("us", "microseconds"),
    "ns": ("ns", "nanoseconds"),
    "min": ("min", "minutes"),
    FRAMES: ("frame", "frames"),
}
_FILLER_WORDS = {"time", "timestamp", "t", "at", "in", "event", "segment"}
_WORD = re.compile(r"time(?:stamp)?|frames?|(?:(?!time|frame)[^\W\d_])+")
# A notation such as hh:mm:ss.ms or ss.msec describes seconds.
_SECONDS_NOTATION = re.compile(r"(?:h+:)?(?:m+:)?\bss\b(?:[.,]\w+)?|(?<=_)ss\.\w+")

# By precedence. Several columns of one group are ambiguous.
_LABEL_GROUPS = (
    ("label",),
    (
        *("labels", "label_name", "class", "class_name", "activity", "action", "event"),
        *("event_label", "event_name", "event_type", "behavior", "behaviour", "gesture"),
        *("annotation", "trial_type"),
    ),
    ("category", "type", "state", "name", "tag", "code", "text", "value", "description"),
)
HEADER_NAMES = {
    *(name for group in _LABEL_GROUPS[:2] for name in group),
    *(
        word + suffix
        for words in _BOUND_WORDS.values()
        for word, suffix in product(
            words, ("", "time", "_time", "_s", "_(s)", "_time_(s)", "_ms", "_(ms)", "_frame")
        )
    ),
}


class TimeColumn(NamedTuple):
    """``word`` is the synonym that the header uses, and ``unit`` is empty if it states none."""

    name: str
    word: str
    unit: str


class RangeColumns(NamedTuple):
    start: TimeColumn
    end: TimeColumn
    end_is_duration: bool


def _parse_time_header(name: str) -> TimeColumn | None:
    words = set(_WORD.findall(_SECONDS_NOTATION.sub(" s ", name))) - _FILLER_WORDS
    unit = next((unit for unit, known in _UNIT_WORDS.items() if words.intersection(known)), "")
    words.difference_update(_UNIT_WORDS.get(unit, ()))
    return TimeColumn(name, words.pop(), unit) if len(words) == 1 else None


def _find_time_column(table: Table, bound: str) -> TimeColumn | None:
    """A table may give one bound in several units. Frames are the last choice."""
    headers = filter(None, map(_parse_time_header, table.columns))
    columns = [column for column in headers if column.word in _BOUND_WORDS[bound]]
    columns = [column for column in columns if column.word == bound] or columns
    columns = [column for column in columns if column.unit != FRAMES] or columns
    if len({column.word for column in columns}) > 1:
        raise _build_ambiguity_error([column.name for column in columns], bound)
    return min(columns, key=lambda column: column.name != bound, default=None)


def _build_ambiguity_error(names: list[str], role: str) -> UserError:
    listing = " and ".join(map(repr, names))
    return UserError(f"the columns {listing} could each be the {role}; name one of them {role!r}")


def _build_missing_column_error(table: Table, role: str) -> UserError:
    return UserError(
        f"it has no column for the {role}. Its columns are {', '.join(table.columns)}; a plain "
        "annotation file has start, end and label"
    )


def find_range_columns(table: Table) -> RangeColumns:
    start = _find_time_column(table, "start")
    if not start:
        raise _build_missing_column_error(table, "start")
    end = _find_time_column(table, "end")
    end_or_duration = end or _find_time_column(table, "duration")
    if not end_or_duration:
        raise _build_missing_column_error(table, "end or the duration")
    units = {start.unit, end_or_duration.unit}
    if "" in units and not units <= {"", "s"}:
        raise UserError(
            f"only one of the columns {start.name!r} and {end_or_duration.name!r} states its "
            "unit; put the unit into both headers"
        )
    return RangeColumns(start, end_or_duration, end_is_duration=end is None)


def find_label_column(table: Table) -> str:
    for group in _LABEL_GROUPS:
        names = [name for name in table.columns if name in group]
        if len(names) > 1:
            raise _build_ambiguity_error(names, "label")
        if names:
            return names[0]
    raise _build_missing_column_error(table, "label")
