"""The cells of a time series' table: numbers, missing values and text."""

import math
import re

from cm2ray.signals.channel_names import is_known_unit
from cm2ray.signals.numbers import parse_decimal

MISSING_CELLS = frozenset(
    ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "-", "--", "?")
)
_INFINITE_CELLS = frozenset(("inf", "+inf", "-inf", "infinity", "-infinity", "∞", "-∞"))
_BOOLEAN_CELLS = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(
    r"[+\-\u2212]?(?:\d+|\d{1,3}(?:[.,'\u2019\xa0\u202f ]\d{3})+|(?=[.,]\d))"
    r"(?:\.\d*|,\d+)?(?:[eE][+\-\u2212]?\d+)?"
)
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]+)?")
_DECORATED_NUMBER = re.compile(r"[(+\-\u2212]*\d[\d.,\uff0e]*(?:[);\-]|\s*(?P<unit>\D.*))?")
_TIME = re.compile(r"(?<!\d)\d{1,2}:\d\d|^P(?:\d+D)?T\d|^\d{8}T\d{6}|^\d{4}-\d\d-\d\d$")


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_CELLS or cell.lower() in _INFINITE_CELLS


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None or cell.lower() in _BOOLEAN_CELLS


def is_time(cell: str) -> bool:
    """Whether ``cell`` has a date, a time of day or a duration."""
    return _TIME.search(cell) is not None


def is_text(cell: str) -> bool:
    return not (is_number(cell) or is_missing(cell) or is_time(cell))


def resembles_number(cell: str) -> bool:
    """Whether ``cell`` is a number in any notation, such as ``(0.5)``, ``0.5-`` or ``0.5 g``."""
    match = _DECORATED_NUMBER.fullmatch(cell)
    return is_number(cell) or (match is not None and is_known_unit(match["unit"] or "-"))


def parse_value(cell: str, decimal_marks: set[str]) -> float:
    """NaN for a missing value. Raises ``ValueError`` for text."""
    if "." in decimal_marks and _PLAIN_NUMBER.fullmatch(cell):
        return float(cell)
    if is_missing(cell):
        return math.nan
    if cell.lower() in _BOOLEAN_CELLS:
        return _BOOLEAN_CELLS[cell.lower()]
    if not is_number(cell):
        raise ValueError(f"{cell[:40]!r} is not a number")
    return parse_decimal(cell, decimal_marks)
