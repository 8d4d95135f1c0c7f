"""The unit of a column of numeric timestamps."""

import re

import numpy as np

from cm2ray.signals.channel_names import normalize_unit
from cm2ray.signals.series import Channel
from cm2ray.signals.spans import UnreadableClipError

SECONDS_BY_UNIT = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "h": 3600}

_INFERRED_UNITS = ("s", "ms", "us", "ns")
_XSENS_TICK_SECONDS = 1e-4
# Seconds since 1970, from 2001 to 2096. The uptime in a smaller unit can be as large, but then
# gives a longer interval.
_EPOCH_RANGE = (1e9, 4e9)
_MAX_EPOCH_INTERVAL_SECONDS = 300
# From 2 kHz to 0.5 Hz.
_PLAUSIBLE_INTERVALS = (5e-4, 2)
_MIN_INTERVAL_SECONDS = 2e-5
_MAX_RATE_RATIO = 3


def compute_median_interval(timestamps: np.ndarray) -> float:
    """The median step between the distinct timestamps, or 0 if there is only one."""
    steps = np.diff(np.sort(timestamps))
    steps = steps[steps > 0]
    return float(np.median(steps)) if len(steps) else 0.0


def find_stated_unit(column: Channel) -> float | None:
    """The seconds in one unit, if the header gives it, as ``Time (ms)`` and ``time_ms`` do."""
    if column.name == "sampletimefine":
        return _XSENS_TICK_SECONDS
    tokens = re.sub("(time_?stamp|time|epoch|elapsed)s?(?![a-z])|timestamp|time", "_", column.name)
    for token in [column.unit, *reversed(tokens.split("_"))]:
        if seconds := SECONDS_BY_UNIT.get(normalize_unit(token)):
            return seconds
    return None


def _match_sample_rate(timestamps: np.ndarray, sample_rate: float) -> float | None:
    step = compute_median_interval(timestamps)
    distinct_fraction = len(np.unique(timestamps)) / len(timestamps)
    if step == 1 and distinct_fraction == 1:
        # The column counts samples.
        return 1 / sample_rate
    for unit in _INFERRED_UNITS:
        ratio = step * distinct_fraction * SECONDS_BY_UNIT[unit] * sample_rate
        if 1 / _MAX_RATE_RATIO < ratio < _MAX_RATE_RATIO:
            return SECONDS_BY_UNIT[unit]
    return None


def infer_unit(column: Channel, timestamps: np.ndarray, sample_rate: float | None) -> float:
    """The seconds in one unit of ``timestamps``, which are finite and not all equal."""
    if seconds := find_stated_unit(column):
        return seconds
    if sample_rate and (seconds := _match_sample_rate(timestamps, sample_rate)):
        return seconds
    step = compute_median_interval(timestamps)
    for unit in _INFERRED_UNITS:
        seconds = SECONDS_BY_UNIT[unit]
        is_epoch = _EPOCH_RANGE[0] <= timestamps[0] * seconds < _EPOCH_RANGE[1]
        if is_epoch and step * seconds <= _MAX_EPOCH_INTERVAL_SECONDS:
            return seconds
    if _MIN_INTERVAL_SECONDS <= step < 1:
        return 1
    shortest, longest = _PLAUSIBLE_INTERVALS
    units = [
        unit for unit in _INFERRED_UNITS if shortest <= step * SECONDS_BY_UNIT[unit] <= longest
    ]
    if len(units) == 1:
        return SECONDS_BY_UNIT[units[0]]
    candidates = f"could be in {' or '.join(units)}" if units else "has an unknown unit"
    raise UnreadableClipError(
        f"the column {column.name!r} advances by {step:g} a row, and {candidates}. Put the unit "
        f"into its header, as in '{column.name} (ms)', or give SENSOR_sample_rate"
    )
