"""Which columns of a table are channels, which are time, and which are neither."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice, pairwise
from typing import Literal, NamedTuple

import numpy as np

from cm2ray.signals import series_cells
from cm2ray.signals.series import MAX_CHANNELS, Channel
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.time_units import SECONDS_BY_UNIT

# The roles of the columns are decided from this many rows.
SAMPLED_ROW_COUNT = 64

_Role = Literal["channel", "time", "counter", "metadata", "text"]

_ID_SUFFIX = "(_?(id|idx|index|no|nr|num|number|name|code|type|count|counter))?"
_PERSON = "subject|subj|participant|person|user|patient|volunteer|performer|actor|driver"
# The first match counts. A `possible_` role holds only if the cells agree.
_NAME_PATTERNS = {
    "time": r"(date_?)?time(_?stamps?)?(_?(s|secs?|seconds|[mun]s|utc))?|date|sampletimefine",
    "metadata": (
        r"(.*_)?(labels?|class|annotations?)(_.*)?|ground_?truth|gt|id|"
        rf"(activity|action|gesture|exercise|category|target|class|label|{_PERSON}|trial|"
        rf"session|recording|experiment|clip|split|marker|event|comments?|notes?){_ID_SUFFIX}|"
        r"(device|sensor)_?(id|name)|year|month|day|hour|minute|time_?zone.*|nsecs|nanosec|"
        r"utc_(nano|year|month|day|hour|minute|second|valid)|sampletimecoarse"
    ),
    "counter": (
        r"(packet_?|sample_?|frame_?)?counter|unnamed_\d+|index_level_\d+|level_0|"
        rf"(sub_?)?(frame|packet|row|seq|sequence){_ID_SUFFIX}"
    ),
    "possible_counter": rf"(sample|index|idx|count|step|tick|record|line|no|nr|n|i)s?{_ID_SUFFIX}|",
    "possible_time": (
        r".*(time|stamp|epoch|elapsed).*|(t|ts|unix|utc|clock|zeit|temps|tiempo|tempo|时间|時間)(_.*)?|"
        r"s|[mun]s|m?secs?|(milli|micro|nano)?seconds?|millis|micros|nanos"
    ),
}
_SOURCE_NAME = re.compile(
    rf"(sensor|device|source|signal|channel|joint|landmark|keypoint|variable|can|tag|body|"
    rf"type|name|id){_ID_SUFFIX}"
)
_INTERVAL_NAME = re.compile(r"(start|begin|onset|end|stop|offset|duration)(_?(time|frame|s|ms))?")
_MIN_EPOCH_SECONDS = 1e9
_MIN_ROWS_FOR_PATTERNS = 16


class NoSeriesError(UnreadableClipError):
    """The file holds something else than a time series, such as text or annotations."""


class ColumnRoles(NamedTuple):
    """The indices of the columns that are read. ``channels`` belongs to ``channel_indices``."""

    channels: tuple[Channel, ...]
    channel_indices: list[int]
    time_indices: list[int]
    counter_index: int | None
    warnings: list[str]


def require_channel_count(channel_count: int) -> None:
    if channel_count > MAX_CHANNELS:
        raise UnreadableClipError(f"it has {channel_count} channels; the limit is {MAX_CHANNELS}")


@lru_cache(MAX_CHANNELS)
def _match_name(column: Channel) -> str:
    name, unit = column
    role = next((role for role, names in _NAME_PATTERNS.items() if re.fullmatch(names, name)), "")
    # `T (°C)` is no time, and `Activity (counts)` is no label.
    if role != "time" and unit and unit not in SECONDS_BY_UNIT and unit not in ("n", "txt", "#"):
        return role if "time" in name else ""
    return role


def _parse_numbers(cells: list[str]) -> np.ndarray:
    numbers = []
    for cell in cells:
        with suppress(ValueError):
            numbers.append(float(cell.replace(",", ".").replace("\u2212", "-")))
    return np.array(list(filter(math.isfinite, numbers)))


def _is_increasing(cells: list[str]) -> bool:
    """A few rows may be out of order, and values may repeat."""
    steps = np.diff(_parse_numbers(cells))
    return bool(np.sum(steps > 0) > 3 * np.sum(steps < 0) or not np.any(steps))


def _is_strictly_increasing(cells: list[str]) -> bool:
    steps = np.diff(_parse_numbers(cells))
    return bool(np.sum(steps > 0) > 3 * np.sum(steps <= 0))


def _is_counter(cells: list[str]) -> bool:
    """Whether most steps are the same positive integer."""
    steps = np.diff(_parse_numbers(cells))
    if not len(steps):
        return False
    step = np.sort(steps)[(len(steps) - 1) // 2]
    is_regular = 2 * np.sum(steps == step) > len(steps) > 2 or step == 1
    return bool(is_regular and step >= 1 and step.is_integer())


def _is_epoch_time(cells: list[str]) -> bool:
    numbers = _parse_numbers(cells)
    return len(numbers) > 0 and numbers.min() >= _MIN_EPOCH_SECONDS and _is_increasing(cells)


def _classify_column(
    column: Channel, cells: list[str], has_header: bool, has_named_time: bool
) -> _Role:
    name_role = _match_name(column)
    if name_role == "metadata":
        return "metadata"
    present_cells = (cell for cell in cells if not series_cells.is_missing(cell))
    first_cells = list(islice(present_cells, 3))
    if first_cells and not any(map(series_cells.is_number, first_cells)):
        if name_role == "time" or all(map(series_cells.is_time, first_cells)):
            return "time"
        if not any(map(series_cells.resembles_number, cells)):
            return "text"
    if not has_header:
        return "time" if column.name == "0" and _is_epoch_time(cells) else "channel"
    if name_role == "possible_time" and has_named_time and len(column.name) <= 2:
        # Beside `time`, `T` is usually a temperature.
        return "time" if _is_strictly_increasing(cells) else "channel"
    if name_role == "time" or (name_role == "possible_time" and _is_increasing(cells)):
        return "time" if first_cells else "metadata"
    if name_role == "counter" or (name_role == "possible_counter" and _is_counter(cells)):
        return "counter"
    return "channel" if column.name or first_cells else "metadata"


def _reject_interleaved_sources(column: Channel, cells: list[str]) -> None:
    change_count = sum(before != after for before, after in pairwise(cells))
    has_few_values = 2 * len(set(cells)) <= len(cells)
    if len(cells) >= _MIN_ROWS_FOR_PATTERNS and has_few_values and 3 * change_count > len(cells):
        raise UnreadableClipError(
            f"its rows alternate between several values of the column {column.name!r}. Give each "
            "sensor its own file, or each channel its own column"
        )


def _reject_intervals(
    columns: Sequence[Channel],
    indices: dict[_Role, list[int]],
    get_cells: Callable[[int], list[str]],
) -> None:
    """An annotation file has a start, an end and a label in each row."""
    names = [columns[index].name for index in [*indices["time"], *indices["channel"]][:2]]
    has_intervals = len(names) == 2 and all(map(_INTERVAL_NAME.fullmatch, names))
    if names == ["0", "1"] and len(indices["channel"]) == 2 and indices.get("text"):
        starts, ends = (_parse_numbers(get_cells(index)) for index in (0, 1))
        has_intervals = len(starts) == len(ends) and bool(np.all(starts <= ends))
        has_intervals = has_intervals and _is_increasing(get_cells(1))
    if has_intervals:
        raise NoSeriesError("its rows are intervals with a start and an end, not samples")


def _validate_channels(channels: Sequence[Channel]) -> None:
    if not channels:
        raise NoSeriesError("it has no column of numbers besides times, counters and labels")
    require_channel_count(len(channels))
    for name, count in Counter(name for name, _ in channels).items():
        if count > 1:
            raise UnreadableClipError(f"{count} columns are named {name!r}")


def assign_roles(
    columns: Sequence[Channel], get_cells: Callable[[int], list[str]], has_header: bool = True
) -> ColumnRoles:
    """``get_cells`` gives a column's first cells as text, by the column's index."""
    indices: dict[_Role, list[int]] = {"channel": [], "time": [], "counter": []}
    warnings = []
    has_named_time = "time" in map(_match_name, columns)
    for index, column in enumerate(columns):
        cells = get_cells(index)
        role = _classify_column(column, cells, has_header, has_named_time)
        if index == 0 and role == "channel" and not column.name:
            # pandas writes no name above its index, which need not be consecutive.
            role = "counter"
        indices.setdefault(role, []).append(index)
        if role in ("text", "metadata") and _SOURCE_NAME.fullmatch(column.name):
            _reject_interleaved_sources(column, cells)
        if role == "text" and re.match(r"[-+(\[$€£]*\s?\d", cells[0]):
            warnings.append(f"the column {column.name!r} is skipped: {cells[0]!r} is no number")
    _reject_intervals(columns, indices, get_cells)
    channels = tuple(
        Channel(columns[index].name or str(index), columns[index].unit)
        for index in indices["channel"]
    )
    if not has_header:
        channels = tuple(Channel(str(index)) for index in range(len(channels)))
    _validate_channels(channels)
    if not has_header and not indices["time"]:
        steps = np.diff(_parse_numbers(get_cells(0)))
        if len(steps) >= _MIN_ROWS_FOR_PATTERNS and np.all(steps > 0):
            warnings.append(
                "its first column only increases, but is read as a channel. If it is the time, "
                "add a header row that names it 'time'"
            )
    counter_index = next(iter(indices["counter"]), None)
    return ColumnRoles(channels, indices["channel"], indices["time"], counter_index, warnings)
