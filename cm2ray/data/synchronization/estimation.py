"""One pair of activity curves: the sensor's clock, or why it cannot be found.

docs/sync.md gives the data on which the thresholds were chosen.
"""

from typing import Literal, NamedTuple

from cm2ray.data.synchronization.activity import STEPS_PER_SECOND, Activity
from cm2ray.data.synchronization.correlation import Correlation, measure_correlation
from cm2ray.data.synchronization.features import Features, compute_features
from cm2ray.data.synchronization.fitting import ClockFit, fit_clock
from cm2ray.data.synchronization.search import PEAK_WIDTH_SECONDS, Peak, find_peak
from cm2ray.data.timing import Clock

type Verdict = Literal["aligned", "shifted", "undecided", "unrelated"]

MIN_SECONDS = 20
STRONG_COEFFICIENT = 0.55

_SEARCH_SECONDS = 65
_WIDE_SEARCH_SECONDS = 600
_MIN_PROMINENCE = 1.4
# A peak with the first z-score is clear. With the second, its coefficient must be strong.
_CLEAR_Z_SCORE = 8
_MIN_Z_SCORE = 6
# The absence of a peak means something only within these limits.
_MIN_SAMPLE_COUNT = 70
_MIN_CONTRAST = 0.2
_MAX_PERIODICITY = 0.65
_MAX_UNRELATED_COEFFICIENT = 0.4
_MAX_STATED_Z_SCORE = 2.5
# Two sensors respond to one event at slightly different times, less so if their curves are alike.
_OFFSET_TOLERANCE_SECONDS = 0.15
_ALIKE_OFFSET_TOLERANCE_SECONDS = 0.08
_ALIKE_COEFFICIENT = 0.8
_DRIFT_TOLERANCE_SECONDS = 0.12
_SIGNIFICANT_ERROR_COUNT = 4
_MAX_OFFSET_ERROR_SECONDS = 0.125
# A shorter overlap has too few stretches for the drift's standard error.
_MIN_DRIFT_SECONDS = 60


class Estimate(NamedTuple):
    """``clock`` gives the sensor's time from the reference recording's, if the peak is clear.

    ``deviation_seconds`` is its greatest distance from the stated clock. ``stated_z_score`` is
    the correlation's under the stated clock. ``reason`` explains a verdict without a clock.
    """

    verdict: Verdict
    reason: str = ""
    clock: Clock | None = None
    deviation_seconds: float = 0
    coefficient: float = 0
    stated_z_score: float = 0


class _Match(NamedTuple):
    peak: Peak
    correlation: Correlation

    def is_clear(self, min_z_score: float) -> bool:
        coefficient = self.correlation.coefficient
        required_z_score = min_z_score if coefficient >= STRONG_COEFFICIENT else _CLEAR_Z_SCORE
        is_significant = self.correlation.z_score >= required_z_score
        return is_significant and self.peak.prominence >= _MIN_PROMINENCE


def round_clock(clock: Clock) -> Clock:
    """Each rounding error stays within 5 ms over a day. Adding 0 removes the sign of -0.0."""
    return Clock(round(clock.offset, 2) + 0, round(clock.drift, 7) + 0)


def _find_match(reference: Features, sensor: Features, center: float, radius: float) -> _Match:
    peak = find_peak(reference.values, sensor.values, center, radius)
    if peak is None:
        return _Match(Peak(Clock(), 0), Correlation())
    return _Match(peak, measure_correlation(reference, sensor, peak.clock))


def _find_clear_or_nearby_match(reference: Features, sensor: Features, stated: Clock) -> _Match:
    """The wider search has more chances of a coincidence, so it needs the higher z-score."""
    match = _find_match(reference, sensor, stated.offset, _SEARCH_SECONDS)
    if match.is_clear(_MIN_Z_SCORE):
        return match
    radius = abs(stated.offset) / 2 + _WIDE_SEARCH_SECONDS
    wide_match = _find_match(reference, sensor, stated.offset / 2, radius)
    return wide_match if wide_match.is_clear(_CLEAR_Z_SCORE) else match


def _select_value(estimate: float, stated: float, tolerance: float) -> float:
    """The stated value or else 0, if ``estimate`` does not differ from it significantly."""
    for value in (stated, 0):
        if abs(estimate - value) <= tolerance:
            return value
    return estimate


def _select_clock(fit: ClockFit, stated: Clock, coefficient: float) -> Clock:
    drift_tolerance = max(
        _DRIFT_TOLERANCE_SECONDS / (fit.end - fit.start),
        _SIGNIFICANT_ERROR_COUNT * fit.drift_error,
    )
    drift = stated.drift
    if fit.end - fit.start >= _MIN_DRIFT_SECONDS:
        drift = _select_value(fit.drift, stated.drift, drift_tolerance)
    offset_tolerance = _OFFSET_TOLERANCE_SECONDS
    if coefficient >= _ALIKE_COEFFICIENT:
        offset_tolerance = _ALIKE_OFFSET_TOLERANCE_SECONDS
    offset_tolerance = max(offset_tolerance, _SIGNIFICANT_ERROR_COUNT * fit.offset_error)
    offset = _select_value(fit.mean_offset - drift * fit.center, stated.offset, offset_tolerance)
    clock = Clock(offset, drift)
    return stated if clock == stated else round_clock(clock)


def _measure_periodicity(features: Features) -> float:
    return float(features.autocorrelation[round(PEAK_WIDTH_SECONDS * STEPS_PER_SECOND) :].max())


def _explain_doubt(
    reference: Features, sensor: Features, correlation: Correlation, stated_z_score: float
) -> str:
    """Why curves without a clear peak may still be related, or nothing if they are not."""
    if min(reference.contrast, sensor.contrast) < _MIN_CONTRAST:
        return "the activity of one recording hardly varies"
    if max(_measure_periodicity(reference), _measure_periodicity(sensor)) > _MAX_PERIODICITY:
        return "the activity is periodic"
    if correlation.sample_count < _MIN_SAMPLE_COUNT:
        return "the recordings have too little activity"
    if correlation.z_score >= _MIN_Z_SCORE or correlation.coefficient > _MAX_UNRELATED_COEFFICIENT:
        return "the correlation has no single clear peak"
    if stated_z_score >= _MAX_STATED_Z_SCORE:
        return "the activities correlate only weakly"
    return ""


def estimate_clock(reference: Activity, sensor: Activity, stated: Clock) -> Estimate:
    """``unrelated`` only says that the curves do not correlate. Some sensors never do."""
    seconds = min(reference.seconds, sensor.seconds)
    if not seconds:
        return Estimate("undecided", "a recording has no timestamps, frame rate or sample rate")
    if seconds < MIN_SECONDS:
        return Estimate("undecided", f"a recording is shorter than {MIN_SECONDS} s")
    reference_features = compute_features(reference.values)
    sensor_features = compute_features(sensor.values)
    match = _find_clear_or_nearby_match(reference_features, sensor_features, stated)
    coefficient = round(match.correlation.coefficient, 2)
    stated_z_score = measure_correlation(reference_features, sensor_features, stated).z_score
    estimate = Estimate("undecided", coefficient=coefficient, stated_z_score=stated_z_score)
    if not match.is_clear(_MIN_Z_SCORE):
        doubt = _explain_doubt(
            reference_features, sensor_features, match.correlation, stated_z_score
        )
        if doubt:
            return estimate._replace(reason=doubt)
        return estimate._replace(verdict="unrelated", reason="the activities do not correlate")

    fit = fit_clock(reference_features.values, sensor_features.values, match.peak.clock)
    if fit is None or fit.offset_error > _MAX_OFFSET_ERROR_SECONDS:
        return estimate._replace(reason="the stretches do not agree on an offset")
    clock = _select_clock(fit, stated, coefficient)
    deviation_seconds = max(
        abs(clock.to_sensor_time(time) - stated.to_sensor_time(time))
        for time in (fit.start, fit.end)
    )
    verdict: Verdict = "shifted" if any(clock) else "aligned"
    return estimate._replace(verdict=verdict, clock=clock, deviation_seconds=deviation_seconds)
