"""A clip of a time series: the samples of named channels, with their timestamps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_CHANNELS = 4096
MAX_CLIP_SAMPLES = 1_000_000
MAX_CLIP_VALUES = 20_000_000

_MAX_LISTED_CHANNELS = 8


class Channel(NamedTuple):
    """``name`` is normalized and has no unit, such as ``gyroscope_x``. ``unit`` may be empty.

    A file without a header names its channels by index, from ``0``. An array with several axes of
    channels joins their indices, such as ``4_2``.
    """

    name: str
    unit: str = ""


class Series(NamedTuple):
    """``values`` is float32 ``(samples, channels)``, with NaN for an empty cell.

    ``timestamps`` is float64, never decreases, and counts seconds from the recording's first
    sample. ``start`` and ``seconds`` are the clip's start and duration. Both are ``None`` in a
    recording without timestamps or a sample rate, whose ``timestamps`` count its samples.
    ``warning`` is what the user should know about the recording.
    """

    channels: tuple[Channel, ...]
    timestamps: np.ndarray
    values: np.ndarray
    start: float | None = None
    seconds: float | None = None
    warning: str = ""


def _format_names(names: Sequence[str]) -> str:
    listing = ", ".join(names[:_MAX_LISTED_CHANNELS])
    if len(names) > _MAX_LISTED_CHANNELS:
        listing += f" and {len(names) - _MAX_LISTED_CHANNELS} more"
    return listing


def is_named_by_index(channels: Sequence[Channel]) -> bool:
    return all(name.replace("_", "").isdigit() for name, _ in channels)


def describe_channel_mismatch(actual: Sequence[Channel], expected: Sequence[Channel]) -> str:
    """Why a clip with the channels ``actual`` cannot be used, or nothing if it can.

    The order, extra channels and an unstated unit make no difference. Channels that are named by
    index must agree in number, because an extra one could have shifted the others.
    """
    if len(actual) != len(expected) and is_named_by_index([*actual, *expected]):
        return f"it has {len(actual)} unnamed channels, where {len(expected)} are expected"
    actual_units = dict(actual)
    if missing_names := [name for name, _ in expected if name not in actual_units]:
        return (
            f"it lacks the channel(s) {_format_names(missing_names)}; "
            f"it has {_format_names(list(actual_units))}"
        )
    for name, unit in expected:
        if unit and actual_units[name] not in ("", unit):
            return f"the unit of its channel {name} is {actual_units[name]}, but {unit} is expected"
    return ""
