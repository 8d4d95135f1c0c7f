"""The order of the files of one recording, from the numbers or the times in their names."""

import posixpath
import re
from collections.abc import Collection
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cm2ray.signals.spans import UnreadableClipError

_NUMBER = re.compile(r"[0-9]+")
_LAST_NUMBER = re.compile(r"(?<![0-9])([0-9]+)[^0-9]*$")
# Seconds since 1970, from 2001 to 2096, with a fraction or in a smaller unit.
_EPOCH_TIME = re.compile(
    r"(?<![0-9.])(?P<seconds>[1-3][0-9]{9})"
    r"(?P<fraction>\.[0-9]+|_?(?:[0-9]{3}){1,3})?(?![0-9])"
)
_DATE_TIME = re.compile(
    r"(?<![0-9])((?:19|20)[0-9]{2})" + r"[-_.:T ]?([0-9]{2})" * 5
    + r"(?P<fraction>\.[0-9]+|[-_:]?(?:[0-9]{3}){1,3})?(?![0-9])"
)  # fmt: skip
_RELATIVE_TIME = re.compile(r"(?<![0-9.])(?P<seconds>[0-9]+)(?P<fraction>\.[0-9]+)(?![0-9.])")
_NANOSECOND_DIGITS = 9
# A field that makes files closer in time than this is a counter, not a fraction of a second.
_MIN_INTERVAL_SECONDS = 0.0015


class FileSeries(NamedTuple):
    """``seconds`` has each file's time from the first, if the names give times."""

    names: list[str]
    seconds: np.ndarray | None = None


def order_files(names: Collection[str], has_frame_rate: bool = False) -> FileSeries:
    """Reject any naming that could shift frame indices.

    With ``has_frame_rate``, evenly spaced times count as plain numbers.
    """
    timed_series = _order_by_time(names, _EPOCH_TIME) or _order_by_time(names, _DATE_TIME)
    try:
        numbered_series = FileSeries(_order_by_number(names))
    except UnreadableClipError:
        timed_series = timed_series or _order_by_time(names, _RELATIVE_TIME)
        if timed_series is None:
            raise
        return timed_series
    if timed_series is None or (has_frame_rate and timed_series.names == numbered_series.names):
        return numbered_series
    return timed_series


def _get_stem(name: str) -> str:
    return posixpath.splitext(name)[0]


def _order_by_number(names: Collection[str]) -> list[str]:
    numbered = []
    series = {}
    for name in sorted(names, reverse=True):
        stem = _get_stem(name)
        if not (match := _LAST_NUMBER.search(stem)):
            raise UnreadableClipError(f"{name} in this directory of frames has no number")
        numbered.append((int(match[1]), name))
        series[stem[: match.start(1)], stem[match.end(1) :]] = name
    if len(series) > 1:
        first, second = sorted(series.values())[:2]
        pattern = "*".join(min(series)) + posixpath.splitext(first)[1]
        raise UnreadableClipError(
            f"the directory holds more than one series of files: {first}, {second}. Choose one "
            f"with a pattern, such as DIRECTORY/{pattern}"
        )
    numbered.sort()
    increments = [after - before for (before, _), (after, _) in pairwise(numbered)]
    expected_increment = min(increments, default=1)
    ordered = [name for _, name in numbered]
    for increment, (previous_name, name) in zip(increments, pairwise(ordered), strict=True):
        if increment == 0 or increment != expected_increment:
            raise UnreadableClipError(
                f"the files are not evenly numbered: {name} follows {previous_name}"
            )
    return ordered


def _parse_nanoseconds(match: re.Match[str]) -> int:
    if match.re is _DATE_TIME:
        year, month, day, hour, minute, second = map(int, match.groups()[:6])
        seconds = int(datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp())
    else:
        seconds = int(match["seconds"])
    digits = (match["fraction"] or "").lstrip("-_:.")[:_NANOSECOND_DIGITS]
    return seconds * 10**_NANOSECOND_DIGITS + int(digits.ljust(_NANOSECOND_DIGITS, "0"))


def _order_by_time(names: Collection[str], pattern: re.Pattern[str]) -> FileSeries | None:
    """``None`` unless the files are one series, and each has its own time."""
    timed_names = []
    remainders = []
    for name in names:
        stem = _get_stem(name)
        if not (match := pattern.search(stem)):
            return None
        try:
            timed_names.append((_parse_nanoseconds(match), name))
        except ValueError:
            return None
        remainders.append(f"{stem[: match.start()]}/{stem[match.end() :]}")
    if len(names) < 2 or not _is_one_series(remainders):
        return None
    timed_names.sort()
    first_time, _ = timed_names[0]
    seconds = np.array([(time - first_time) / 10**_NANOSECOND_DIGITS for time, _ in timed_names])
    intervals = np.diff(seconds)
    if not intervals.all() or np.median(intervals) < _MIN_INTERVAL_SECONDS:
        return None
    return FileSeries([name for _, name in timed_names], seconds)


def _is_one_series(remainders: list[str]) -> bool:
    """Whether the names' other parts are equal, apart from numbers that differ in every file."""
    if len({_NUMBER.sub("0", remainder) for remainder in remainders}) > 1:
        return False
    fields = zip(*map(_NUMBER.findall, remainders), strict=True)
    return all(len(set(values)) in (1, len(remainders)) for values in fields)
