"""Audacity's label files: a start, an end and a label between tabs, with no header."""

import re

from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError

_SECONDS = r" *(-?[0-9]{1,15}(?:[.,][0-9]*)?) *"
_LABEL_LINE = re.compile(rf"{_SECONDS}\t{_SECONDS}(?:\t([^\t]*))?")
# In the extended format, a line that starts with a backslash gives a label's frequencies.
_FREQUENCY_PREFIX = "\\"


def is_audacity(lines: list[str]) -> bool:
    """``lines`` are stripped."""
    return bool(_LABEL_LINE.fullmatch(next(filter(None, lines), "")))


def parse_audacity(lines: list[str]) -> list[Annotation]:
    annotations = []
    for number, line in enumerate(lines, start=1):
        if not line or line.startswith(_FREQUENCY_PREFIX):
            continue
        match = _LABEL_LINE.fullmatch(line)
        if not match:
            raise UserError(
                f"line {number} is not a start, an end and a label between tabs: {line[:80]!r}"
            )
        start = float(match[1].replace(",", "."))
        end = float(match[2].replace(",", "."))
        if end < start:
            raise UserError(f"line {number} ends at {match[2]}, before its start at {match[1]}")
        annotations.append(Annotation(start, end, match[3] or ""))
    return annotations
