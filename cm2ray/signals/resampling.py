"""From a clip's samples, with uneven rates, gaps and lost tracking, to a fixed number of steps.

Axes: N samples, C channels, T steps, K points in a step.
"""

import math

import numpy as np

from cm2ray.signals.channel_groups import find_vectors
from cm2ray.signals.series import Series
from cm2ray.signals.stored_series import StoredSeries

_MIN_POINTS_PER_STEP = 4
# An interval is a gap if it exceeds both this many median intervals and this fraction of the clip.
_GAP_INTERVALS = 8
_GAP_FRACTION = 0.25
# Readings that come this near to zero, as a fraction of their median length, may also reach it.
_NEAR_ZERO_FRACTION = 0.25
_MIN_NONZERO_FRACTION = 0.9


def _find_lost_samples(values_NC: np.ndarray) -> np.ndarray:
    """The rows of zeros that a tracker writes when it loses its target.

    A gyroscope at rest gives zeros too, but its other readings come near to zero. A row of
    switches also does, but most of its other values are zero as well.
    """
    is_zero_N = (values_NC == 0).all(1)
    readings_NC = np.nan_to_num(values_NC[~is_zero_N & ~np.isnan(values_NC).all(1)])
    if not is_zero_N.any() or not len(readings_NC):
        return np.zeros_like(is_zero_N)
    lengths_N = np.linalg.norm(readings_NC, axis=1)
    avoids_zero = lengths_N.min() > _NEAR_ZERO_FRACTION * np.median(lengths_N)
    is_dense = np.count_nonzero(readings_NC) >= _MIN_NONZERO_FRACTION * readings_NC.size
    return is_zero_N & avoids_zero & is_dense


def mask_lost_tracking(series: Series) -> np.ndarray:
    """The values with NaN for each lost vector, and for each row in which all are lost."""
    values_NC = series.values
    if values_NC.all():
        return values_NC
    values_NC = values_NC.copy()
    groups = [list(vector) for vector in find_vectors(series.channels)]
    if len(series.channels) > 2:
        groups.insert(0, list(range(len(series.channels))))
    has_zero_C = (values_NC == 0).any(0)
    for group in groups:
        if has_zero_C[group].all():
            values_NC[np.ix_(_find_lost_samples(values_NC[:, group]), group)] = np.nan
    return values_NC


def _measure_coverage(timestamps: np.ndarray, start: float, duration: float) -> float:
    if not len(timestamps):
        return 0
    intervals = np.diff(timestamps)
    usual_interval = float(np.median(intervals)) if len(intervals) else 0
    max_interval = max(_GAP_INTERVALS * usual_interval, _GAP_FRACTION * duration)
    intervals = np.diff(timestamps, prepend=start, append=start + duration)
    return max(1 - float(intervals[intervals > max_interval].sum()) / duration, 0)


def resample_series(series: Series, step_count: int) -> StoredSeries:
    """Interpolate each channel linearly between its readings, and summarize equal parts of it.

    The standard deviation keeps the strength of a vibration that is faster than the steps.
    """
    timestamps_N = series.timestamps
    start = series.start
    duration = series.seconds
    if start is None or not duration:
        start = float(timestamps_N[0]) if len(timestamps_N) else 0
        duration = max(len(timestamps_N), 1)
    values_NC = mask_lost_tracking(series)
    is_reading_NC = ~np.isnan(values_NC)
    point_count = max(math.ceil(len(timestamps_N) / step_count), _MIN_POINTS_PER_STEP)
    points = np.linspace(start, start + duration, step_count * point_count, endpoint=False)
    points_TK = points.reshape(step_count, point_count)
    resampled_CTK = np.full((len(series.channels), *points_TK.shape), np.nan, np.float32)
    for index in np.flatnonzero(is_reading_NC.any(0)):
        rows = is_reading_NC[:, index]
        resampled_CTK[index] = np.interp(points_TK, timestamps_N[rows], values_NC[rows, index])
    # Sums in float32 would add rounding noise to a small change on a large offset.
    means_CT = resampled_CTK.mean(2, dtype=np.float64)
    deviations_CT = resampled_CTK.std(2, dtype=np.float64)
    values = np.stack([means_CT.T, deviations_CT.T], 1).astype(np.float32)
    coverage = _measure_coverage(timestamps_N[is_reading_NC.any(1)], start, duration)
    return StoredSeries(
        values, series.channels, round(coverage, 3), series.seconds, series.start, series.warning
    )
