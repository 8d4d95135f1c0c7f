"""Times in an uncut recording: its annotations, its sensors' clocks, and its windows.

A row's times are on one reference clock, which is that of its first sensor.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from cm2ray.errors import UserError
from cm2ray.signals.spans import MAX_CLIP_SECONDS, Span

BACKGROUND = "background"
MAX_WINDOWS = 500_000
STEPS_PER_WINDOW = 3
# A sensor is used in a window if its recording covers this fraction of the window.
MIN_COVERAGE = 0.75
_MIN_SECONDS = 0.01

# What the time between annotations is.
Gaps = Literal["background", "ignore"]


class Annotation(NamedTuple):
    """A labelled range, in seconds. ``end`` is after ``start``."""

    start: float
    end: float
    label: str


class Clock(NamedTuple):
    """How a sensor's time follows from the reference time. A ``drift`` of 0.001 is 0.1%."""

    offset: float = 0
    drift: float = 0

    def to_sensor_time(self, seconds: float) -> float:
        return self.offset + (1 + self.drift) * seconds

    def to_reference_time(self, seconds: float) -> float:
        return (seconds - self.offset) / (1 + self.drift)

    def locate_window(self, start: float, end: float, sensor_seconds: float) -> Span | None:
        """The span of a sensor's file for a window, or ``None`` if it covers too little of that."""
        sensor_start = max(self.to_sensor_time(start), 0)
        sensor_end = min(self.to_sensor_time(end), sensor_seconds)
        if sensor_end - sensor_start < MIN_COVERAGE * (end - start):
            return None
        return Span(round(sensor_start, 6), round(sensor_end, 6), "seconds")


class Window(NamedTuple):
    """The range, on the reference clock, that a clip takes from the manifest's ``row``.

    ``is_ignored`` says that its middle lies between annotations, in time that trains nothing.
    """

    row: int
    start: float
    end: float
    is_ignored: bool = False


class WindowLayout(NamedTuple):
    """How a manifest's uncut recordings become clips. ``window`` and ``step`` are in seconds."""

    window: float
    step: float
    gaps: Gaps


def validate_window_lengths(window: float | None, step: float | None) -> None:
    for name, seconds in (("window", window), ("step", step)):
        if seconds is not None and not _MIN_SECONDS <= seconds <= MAX_CLIP_SECONDS:
            raise UserError(
                f"{name} must be from {_MIN_SECONDS} to {MAX_CLIP_SECONDS} s, not {seconds}"
            )


def compute_windows(seconds: float, window: float, step: float) -> np.ndarray:
    """The start and end of each window. The last window ends with the recording."""
    last_start = max(seconds - window, 0)
    count = math.ceil(last_start / step - 1e-6)
    if count >= MAX_WINDOWS:
        raise UserError(
            f"{seconds:.0f} s at a step of {step:g} s make {count + 1} windows; "
            f"the limit is {MAX_WINDOWS}. Give a longer step"
        )
    starts = np.append(np.arange(count) * step, last_start)
    return np.stack([starts, np.minimum(starts + window, seconds)], 1).round(6)
