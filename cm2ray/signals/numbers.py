"""Parsing times and frame numbers in common notations."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from cm2ray.errors import UserError
from cm2ray.signals.table import Table

# A shorter range is 86 s or less if its numbers are fractions of a day.
MIN_RANGE_SECONDS = 0.001

_FRACTION = r"(?:[.,]\d+)?"
_TIMESTAMP = re.compile(
    rf"""(?:(?P<days>\d+)\ days?,?\ \+?)?     # pandas and Python
    (?:1899-12-3[01][\ T])?                   # a spreadsheet's day 0
    (?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>[0-5]?\d{_FRACTION})
    (?:\s?(?P<meridiem>[ap])m)?""",
    re.VERBOSE | re.IGNORECASE,
)
_ISO_DURATION = re.compile(
    rf"P(?:(?P<days>\d+)D)?T(?=\d)(?:(?P<hours>\d+)H)?(?:(?P<minutes>\d+)M)?"
    rf"(?:(?P<seconds>\d+{_FRACTION})S)?"
)
_UNIT_SECONDS = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
# The common case, which cannot be mistaken for thousands.
_PLAIN_DECIMAL = re.compile(r"[0-9]{1,15}(?:\.[0-9]{1,2})?")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d{1,2})?")
# Digit groups are unambiguous if a space separates them, if their mark repeats, or if the other
# mark follows.
_GROUPED = re.compile(
    r"""[+-]?[1-9]\d{0,2}
    (?:(?:[\s'\u2019]\d{3})+
    | ([.,])\d{3}(?:(?:\1\d{3})+ | (?=(?!\1)[.,])))
    (?!\d|\1)""",
    re.VERBOSE,
)
_GROUP_SEPARATOR = re.compile(r"[^\d+-]")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_NUMBER_CHARACTERS = re.compile(r"[\d\s.,:'\u2019eE+-]+")
# The minus sign, and the full-width forms that Chinese and Japanese input methods type.
_ASCII_FORMS = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in range(ord("+"), ord(":") + 1)}
_MAX_FRAME_DIGITS = 15


@dataclass(frozen=True)
class DecimalMarks:
    """The decimal marks that the columns of an entire table use, whichever rows are parsed."""

    by_column: Mapping[str, set[str]] = field(default_factory=dict)
    default: frozenset[str] = frozenset(".")

    @classmethod
    def from_table(cls, table: Table, columns: Set[str]) -> DecimalMarks:
        by_column = {
            name: find_decimal_marks(table.iterate_cells(index))
            for index, name in enumerate(table.columns)
            if name in columns
        }
        # Spreadsheets separate cells by semicolons in the locales where 1.250 means 1250.
        return cls(by_column, frozenset() if table.separator == ";" else cls.default)

    def get_marks(self, columns: Iterable[str]) -> set[str]:
        marks = {mark for name in columns for mark in self.by_column.get(name, ())}
        return marks or set(self.default)


def find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks that ``cells`` use unambiguously, unlike the comma in ``1,250``."""
    marks: set[str] = set()
    for cell in set(cells):
        text = _normalize_characters(cell)
        has_new_mark = ("." in text and "." not in marks) or ("," in text and "," not in marks)
        if not has_new_mark:
            continue
        if _NUMBER_CHARACTERS.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text):
            marks.update(mark for mark in ".," if mark in _remove_grouping(text))
    return marks


def reject_ambiguous_durations(table: Table, columns: Collection[str]) -> None:
    """A spreadsheet stores a typed 1:02 as one hour and two minutes."""
    durations = [
        cell
        for index, name in enumerate(table.columns)
        if name in columns
        for cell in table.iterate_cells(index)
        if cell.count(":") == 2 and cell != "0:00:00"
    ]
    if durations and all(cell.endswith(":00") for cell in durations):
        raise UserError(
            f"all its times are whole minutes, such as {durations[0]}. A spreadsheet stores a "
            "typed 1:02 as 1:02:00, so these could mean minutes and seconds. Write them as "
            "numbers of seconds"
        )


def _normalize_characters(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(_ASCII_FORMS)


def _remove_grouping(text: str) -> str:
    if grouped := _GROUPED.match(text):
        return _GROUP_SEPARATOR.sub("", grouped[0]) + text[grouped.end() :]
    return text


def _require_finite(number: float, cell: str) -> float:
    if not math.isfinite(number):
        raise ValueError(f"{cell!r} is too large for a floating-point number")
    return number


def parse_decimal(cell: str, decimal_marks: set[str]) -> float:
    """Parse a number. ``1,250`` or ``1.250`` needs its mark to be the only of ``decimal_marks``."""
    text = _remove_grouping(_normalize_characters(cell))
    if not _DECIMAL.fullmatch(text):
        raise ValueError(f"{cell!r} is not a number such as 62.5, or a time such as 00:01:02.5")
    match = _MAYBE_THOUSANDS.fullmatch(text)
    if match and {match[1]} != decimal_marks:
        raise ValueError(
            f"{cell!r} could be a fraction or thousands; write "
            f"{text.replace(',', '.')}0 or {text.replace(match[1], '')}"
        )
    return _require_finite(float(text.replace(",", ".")), cell)


def parse_seconds(cell: str, decimal_marks: set[str]) -> float:
    """Seconds, ``[hours:]minutes:seconds``, or a duration as spreadsheets and pandas write it."""
    if _PLAIN_DECIMAL.fullmatch(cell):
        return float(cell)
    text = _normalize_characters(cell)
    is_negative = text.startswith("-")
    text = text.removeprefix("-")
    match = _TIMESTAMP.fullmatch(text) or _ISO_DURATION.fullmatch(text)
    if not match:
        return parse_decimal(cell, decimal_marks)
    amounts = {unit: float((match[unit] or "0").replace(",", ".")) for unit in _UNIT_SECONDS}
    if meridiem := match.groupdict().get("meridiem"):
        if not match["hours"]:
            raise ValueError(f"{cell!r} is a time of day without seconds; write seconds instead")
        # A 12-hour format shows a duration of 5 s as 12:00:05 AM.
        amounts["hours"] %= 12
        if meridiem in "pP":
            amounts["hours"] += 12
    if is_negative and match.re is _TIMESTAMP and match["days"]:
        # In "-1 day, 23:59:59.75" the sign belongs to the days alone.
        amounts["days"] *= -1
        is_negative = False
    seconds = sum(_UNIT_SECONDS[unit] * amount for unit, amount in amounts.items())
    return _require_finite(-seconds if is_negative else seconds, cell)


def parse_frame(cell: str) -> int:
    if cell.isascii() and cell.isdigit() and len(cell) <= _MAX_FRAME_DIGITS:
        return int(cell)
    with suppress(ValueError):
        number = parse_decimal(cell, {".", ","})
        if 0 <= number < 10**_MAX_FRAME_DIGITS and number.is_integer():
            return int(number)
    raise ValueError(f"{cell!r} is not a frame number; write digits alone, counting from 0")
