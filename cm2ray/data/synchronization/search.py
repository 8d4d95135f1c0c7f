"""The coarse search for the clock under which two curves correlate best.

Drift smears the peak of one long cross-correlation. So short stretches are correlated one by
one, and each candidate clock sums their correlations along a line through time and lag.
Axes: S stretches, L lags.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import signal

from cm2ray.data.synchronization.activity import STEPS_PER_SECOND
from cm2ray.data.timing import Clock

MAX_DRIFT = 0.002
# Lags that are closer than this to a peak belong to it.
PEAK_WIDTH_SECONDS = 1.5

_STRETCH_STEPS = 20 * STEPS_PER_SECOND
_MAX_STRETCH_COUNT = 128
# Neighbouring candidates for the drift differ by this many steps at the last stretch.
_DRIFT_RESOLUTION_STEPS = 4


class Peak(NamedTuple):
    """``prominence`` is the ratio of its correlation to that of the best unrelated clock."""

    clock: Clock
    prominence: float


class _Line(NamedTuple):
    """``lag_indices`` has its position in each stretch's correlations."""

    total: float
    drift: float
    lag_indices: np.ndarray


def _select_stretches(reference: np.ndarray, first_step: int, stop_step: int) -> np.ndarray:
    """The first step of each stretch. A long recording gives the most active one of each part."""
    starts = np.arange(first_step, stop_step, _STRETCH_STEPS)
    if len(starts) <= _MAX_STRETCH_COUNT:
        return starts
    energies = np.add.reduceat(reference[:stop_step] ** 2, starts)
    parts = np.array_split(np.arange(len(starts)), _MAX_STRETCH_COUNT)
    return starts[[part[energies[part].argmax()] for part in parts]]


def _slice_with_padding(values: np.ndarray, start: int, length: int) -> np.ndarray:
    indices = np.arange(start, start + length)
    is_inside = (indices >= 0) & (indices < len(values))
    return np.where(is_inside, values.take(indices, mode="clip"), 0)


def _correlate_stretches(
    reference: np.ndarray, sensor: np.ndarray, starts: np.ndarray, lags: range
) -> np.ndarray:
    rows = []
    for start in starts:
        stretch = _slice_with_padding(reference, start, _STRETCH_STEPS)
        context = _slice_with_padding(sensor, start + lags.start, _STRETCH_STEPS + len(lags) - 1)
        rows.append(signal.correlate(context, stretch, "valid", "fft"))
    return np.stack(rows)


def _find_best_line(correlations_SL: np.ndarray, midpoints: np.ndarray, margin: int) -> _Line:
    """``margin`` is the number of lags at each end that only a drift can reach."""
    offset_count = correlations_SL.shape[1] - 2 * margin
    drift_count = math.ceil(MAX_DRIFT * (midpoints[-1] - midpoints[0]) / _DRIFT_RESOLUTION_STEPS)
    lines = []
    for drift in np.arange(-drift_count, drift_count + 1) * MAX_DRIFT / max(drift_count, 1):
        shifts = margin + np.round(drift * midpoints).astype(int)
        totals = np.zeros(offset_count, np.float32)
        for row, shift in zip(correlations_SL, shifts, strict=True):
            totals += row[shift : shift + offset_count]
        index = totals.argmax()
        lines.append(_Line(float(totals[index]), float(drift), shifts + index))
    return max(lines, key=lambda line: line.total)


def find_peak(
    reference: np.ndarray, sensor: np.ndarray, center_seconds: float, radius_seconds: float
) -> Peak | None:
    """Try the offsets within ``radius_seconds``. It is ``None`` if none gives an overlap."""
    margin = math.ceil(MAX_DRIFT * (len(reference) + _STRETCH_STEPS))
    center = round(center_seconds * STEPS_PER_SECOND)
    radius = round(radius_seconds * STEPS_PER_SECOND) + margin
    lags = range(center - radius, center + radius + 1)
    stop_step = min(len(reference), len(sensor) - lags.start)
    starts = _select_stretches(reference, max(-lags.stop, 0), stop_step)
    if not len(starts):
        return None
    midpoints = starts + _STRETCH_STEPS // 2
    correlations_SL = _correlate_stretches(reference, sensor, starts, lags)
    best_line = _find_best_line(correlations_SL, midpoints, margin)
    if best_line.total <= 0:
        return None

    distances_SL = np.abs(np.arange(len(lags)) - best_line.lag_indices[:, None])
    correlations_SL[distances_SL <= PEAK_WIDTH_SECONDS * STEPS_PER_SECOND] = 0
    second_line = _find_best_line(correlations_SL, midpoints, margin)
    first_lag = lags[best_line.lag_indices[0]]
    offset = (first_lag - best_line.drift * midpoints[0]) / STEPS_PER_SECOND
    prominence = best_line.total / max(second_line.total, 1)
    return Peak(Clock(float(offset), best_line.drift), prominence)
