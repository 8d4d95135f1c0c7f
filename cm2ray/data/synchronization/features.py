"""Activity curves in a form that can be correlated between any two kinds of sensor."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

from cm2ray.data.synchronization.activity import STEPS_PER_SECOND
from cm2ray.data.timing import Clock

_SMOOTHING_SECONDS = 0.1
# Changes below this fraction of the mean activity count as rest.
_REST_FRACTION = 0.1
_TREND_SECONDS = 1.5
_GAIN_SECONDS = 2
# The gain is limited by this fraction of the curve's variance, so that rest stays near 0.
_MIN_VARIANCE_FRACTION = 0.5
_MAX_AUTOCORRELATION_SECONDS = 60


class Features(NamedTuple):
    """``values`` has a variance of 1, or is all 0. ``autocorrelation`` starts at lag 0.

    ``contrast`` is the standard deviation of the detrended logarithm of the activity.
    """

    values: np.ndarray
    autocorrelation: np.ndarray
    contrast: float


def _smooth_curve(values: np.ndarray, is_known: np.ndarray, sigma_seconds: float) -> np.ndarray:
    """A Gaussian mean of the known steps."""
    sigma = sigma_seconds * STEPS_PER_SECOND
    totals = ndimage.gaussian_filter1d(np.where(is_known, values, 0), sigma, truncate=3)
    weights = ndimage.gaussian_filter1d(is_known.astype(np.float32), sigma, truncate=3)
    return totals / np.maximum(weights, 1e-6)


def _compute_autocorrelation(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, (0, _MAX_AUTOCORRELATION_SECONDS * STEPS_PER_SECOND))
    products = signal.correlate(padded, values, "valid", "fft")
    return products / max(products[0], 1)


def compute_features(curve: np.ndarray) -> Features:
    """The logarithm removes a sensor's gain, and detrending removes what lasts many seconds."""
    is_known = np.isfinite(curve)
    values = np.zeros(max(len(curve), 1), np.float32)
    contrast = 0.0
    if (curve[is_known] > 0).any():
        smoothed = _smooth_curve(curve / curve[is_known].mean(), is_known, _SMOOTHING_SECONDS)
        logarithm = np.log(smoothed + _REST_FRACTION)
        values = logarithm - _smooth_curve(logarithm, is_known, _TREND_SECONDS)
        values[~is_known] = 0
        contrast = float(values[is_known].std())
    if contrast > 0:
        # With a local gain, a few strong events that coincide by chance do not make a peak.
        local_variance = _smooth_curve(values**2, is_known, _GAIN_SECONDS)
        values /= np.sqrt(local_variance + _MIN_VARIANCE_FRACTION * contrast**2)
        values /= np.sqrt(np.mean(values[is_known] ** 2))
    return Features(values, _compute_autocorrelation(values), contrast)


def resample_values(values: np.ndarray, clock: Clock, steps: np.ndarray) -> np.ndarray:
    """A sensor's ``values`` at the reference clock's ``steps``, and 0 outside its recording."""
    positions = clock.offset * STEPS_PER_SECOND + (1 + clock.drift) * steps
    return np.interp(positions, np.arange(len(values)), values, 0, 0).astype(np.float32)


def find_overlap(reference: np.ndarray, sensor: np.ndarray, clock: Clock) -> range:
    """The reference's steps that the sensor's recording covers."""
    start = clock.to_reference_time(0) * STEPS_PER_SECOND
    stop = clock.to_reference_time(len(sensor) / STEPS_PER_SECOND) * STEPS_PER_SECOND
    return range(max(round(start), 0), min(round(stop), len(reference)))
