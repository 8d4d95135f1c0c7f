"""Refining a coarse clock from the offsets of several stretches, with standard errors."""

from typing import NamedTuple

import numpy as np

from cm2ray.data.synchronization.activity import STEPS_PER_SECOND
from cm2ray.data.synchronization.features import find_overlap, resample_values
from cm2ray.data.timing import Clock

_MIN_STRETCH_STEPS = 12 * STEPS_PER_SECOND
_MIN_STRETCH_COUNT = 4
_MAX_STRETCH_COUNT = 48
_MAX_LAG_STEPS = 12
_REWEIGHTING_COUNT = 5
# Offsets that miss the line by this many median residuals get half of their weight.
_OUTLIER_SCALE = 3.5
_MIN_RESIDUAL_SECONDS = 0.01


class ClockFit(NamedTuple):
    """A line through the stretches' offsets, between two reference times.

    ``mean_offset`` is its offset at ``center``. The errors are standard errors.
    """

    start: float
    end: float
    center: float
    mean_offset: float
    drift: float
    offset_error: float
    drift_error: float

    @property
    def clock(self) -> Clock:
        return Clock(self.mean_offset - self.drift * self.center, self.drift)


class _StretchOffset(NamedTuple):
    seconds: float
    offset: float
    weight: float


def _measure_offsets(
    reference: np.ndarray, sensor: np.ndarray, clock: Clock, overlap: range
) -> list[_StretchOffset]:
    """One offset for each stretch whose correlation has a peak near ``clock``."""
    padded_steps = np.arange(overlap.start - _MAX_LAG_STEPS, overlap.stop + _MAX_LAG_STEPS)
    resampled = resample_values(sensor, clock, padded_steps)
    stretch_count = np.clip(
        len(overlap) // _MIN_STRETCH_STEPS, _MIN_STRETCH_COUNT, _MAX_STRETCH_COUNT
    )
    offsets = []
    for indices in np.array_split(np.arange(len(overlap)), stretch_count):
        stretch = reference[overlap.start + indices]
        context = resampled[indices[0] : indices[-1] + 2 * _MAX_LAG_STEPS + 1]
        # Normalizing each lag keeps an event at the stretch's edge from pulling the peak.
        energies = np.correlate(context**2, np.ones_like(stretch))
        correlations = np.correlate(context, stretch) / np.sqrt(energies + 1e-6)
        index = int(correlations.argmax())
        if index in (0, 2 * _MAX_LAG_STEPS) or correlations[index] <= 0:
            continue
        before, peak, after = correlations[index - 1 : index + 2].tolist()
        curvature = 2 * peak - before - after
        lag = index - _MAX_LAG_STEPS + (after - before) / (2 * curvature)
        seconds = (overlap.start + indices.mean()) / STEPS_PER_SECOND
        offset = clock.to_sensor_time(seconds + lag / STEPS_PER_SECOND) - seconds
        offsets.append(_StretchOffset(seconds, offset, peak * curvature))
    return offsets


def _fit_line(
    times: np.ndarray, offsets: np.ndarray, weights: np.ndarray, overlap: range
) -> ClockFit:
    """Weighted least squares. Each residual counts as if its stretch had been left out."""
    weights = weights / weights.sum()
    center = weights @ times
    deviations = times - center
    slope_weights = weights * deviations / (weights @ deviations**2)
    mean_offset = weights @ offsets
    drift = slope_weights @ offsets
    leverages = weights + slope_weights * deviations
    residuals = (offsets - mean_offset - drift * deviations) / np.maximum(1 - leverages, 0.01)
    return ClockFit(
        start=overlap.start / STEPS_PER_SECOND,
        end=overlap.stop / STEPS_PER_SECOND,
        center=float(center),
        mean_offset=float(mean_offset),
        drift=float(drift),
        offset_error=float(np.linalg.norm(weights * residuals)),
        drift_error=float(np.linalg.norm(slope_weights * residuals)),
    )


def fit_clock(reference: np.ndarray, sensor: np.ndarray, coarse_clock: Clock) -> ClockFit | None:
    """It is ``None`` if too few stretches have a peak near ``coarse_clock``."""
    overlap = find_overlap(reference, sensor, coarse_clock)
    if len(overlap) < _MIN_STRETCH_STEPS:
        return None
    stretch_offsets = _measure_offsets(reference, sensor, coarse_clock, overlap)
    if len(stretch_offsets) < _MIN_STRETCH_COUNT - 1:
        return None
    times, offsets, weights = np.transpose(stretch_offsets)
    fit = _fit_line(times, offsets, weights, overlap)
    for _ in range(_REWEIGHTING_COUNT):
        residuals = offsets - fit.clock.offset - fit.drift * times
        scale = _OUTLIER_SCALE * max(np.median(np.abs(residuals)), _MIN_RESIDUAL_SECONDS)
        fit = _fit_line(times, offsets, weights / (1 + (residuals / scale) ** 2), overlap)
    return fit
