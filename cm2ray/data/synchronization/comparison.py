"""Estimating a manifest's pairs, with each sensor's other pairs as evidence.

Recordings that do not correlate are unrelated only if their two sensors normally do correlate.
"""

import math
import posixpath
from itertools import product
from typing import NamedTuple

from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.synchronization.activity import Activity
from cm2ray.data.synchronization.activity_cache import ActivityCache
from cm2ray.data.synchronization.estimation import STRONG_COEFFICIENT, Estimate, estimate_clock
from cm2ray.data.synchronization.pairs import Pair, format_rows
from cm2ray.data.timing import Clock
from cm2ray.errors import prefix_user_errors

# This many pairs show how two sensors normally correlate.
_MIN_PEER_COUNT = 3
_MIN_STRONG_FRACTION = 0.75
_MIN_POOLED_Z_SCORE = 4
_MAX_SWAPPED_REFERENCES = 2
_MAX_SWAPPED_RECORDINGS = 50


class Comparison(NamedTuple):
    """``seconds`` and ``reference_seconds`` are the durations of the pair's recordings."""

    pair: Pair
    estimate: Estimate
    reference_seconds: float
    seconds: float
    measures_motion: bool

    @property
    def is_strong(self) -> bool:
        return self.estimate.clock is not None and self.estimate.coefficient >= STRONG_COEFFICIENT


class PairComparer:
    def __init__(self, manifest: Manifest, cache: ActivityCache) -> None:
        self._kinds = manifest.kinds
        self._cache = cache

    def compare_pair(self, pair: Pair) -> Comparison:
        """Raises ``UserError`` for an unreadable file. Pass the results to ``review_verdicts``."""
        reference = self._load_reference(pair)
        activity = self._load_sensor(pair)
        if (stated_clock := pair.stated_clock) is None:
            estimate = Estimate("undecided", "the rows state different offsets or drifts")
        else:
            estimate = estimate_clock(reference, activity, stated_clock)
        measures_motion = reference.measures_motion and activity.measures_motion
        return Comparison(pair, estimate, reference.seconds, activity.seconds, measures_motion)

    def review_verdicts(self, comparisons: list[Comparison]) -> list[Comparison]:
        """Turn ``unrelated`` into ``undecided`` for sensors that need not correlate."""
        groups: dict[tuple[str, str], list[Comparison]] = {}
        for comparison in comparisons:
            groups.setdefault(comparison.pair.sensors, []).append(comparison)
        rejecting_sensors = {
            sensors for sensors, group in groups.items() if self._expects_correlation(group)
        }
        reviewed = []
        for comparison in comparisons:
            estimate = comparison.estimate
            if estimate.verdict == "unrelated" and comparison.pair.sensors not in rejecting_sensors:
                reason = f"{estimate.reason}, which may be normal for these sensors"
                estimate = estimate._replace(verdict="undecided", reason=reason)
            reviewed.append(comparison._replace(estimate=estimate))
        return reviewed

    def _load_reference(self, pair: Pair) -> Activity:
        with prefix_user_errors(pair.reference_recording.uri):
            kind = self._kinds[pair.reference_sensor]
            return self._cache.load_activity(pair.reference_recording, kind)

    def _load_sensor(self, pair: Pair) -> Activity:
        with prefix_user_errors(pair.recording.uri):
            return self._cache.load_activity(pair.recording, self._kinds[pair.sensor])

    def _expects_correlation(self, group: list[Comparison]) -> bool:
        """``group`` has all pairs of two sensors."""
        unmatched_pairs = [item.pair for item in group if item.estimate.verdict == "unrelated"]
        if not unmatched_pairs:
            return False
        strong_count = sum(item.is_strong for item in group)
        if strong_count >= max(_MIN_PEER_COUNT, _MIN_STRONG_FRACTION * len(group)):
            return True
        if not all(item.measures_motion for item in group) or _correlates_weakly(group):
            return False
        has_camera = any(self._kinds[sensor] == "video" for sensor in group[0].pair.sensors)
        if has_camera and not strong_count and len(group) >= _MIN_PEER_COUNT:
            # A camera need not see what moves the other sensor, such as the road from a cabin.
            return self._has_swapped_recordings(unmatched_pairs)
        return True

    def _has_swapped_recordings(self, pairs: list[Pair]) -> bool:
        """Whether one pair's reference correlates strongly with another pair's recording."""
        candidates = product(pairs[:_MAX_SWAPPED_REFERENCES], pairs[:_MAX_SWAPPED_RECORDINGS])
        for pair, other_pair in candidates:
            reference = self._load_reference(pair)
            estimate = estimate_clock(reference, self._load_sensor(other_pair), Clock())
            if estimate.clock is not None and estimate.coefficient >= STRONG_COEFFICIENT:
                return True
        return False


def _correlates_weakly(group: list[Comparison]) -> bool:
    """Whether weak peaks prevail, or the pairs without a strong one correlate when pooled."""
    estimates = [item.estimate for item in group if not item.is_strong]
    weak_count = sum(estimate.clock is not None for estimate in estimates)
    if weak_count > sum(item.is_strong for item in group):
        return True
    total = sum(estimate.stated_z_score for estimate in estimates if estimate.clock is None)
    return total / math.sqrt(len(estimates)) >= _MIN_POOLED_Z_SCORE


def list_unrelated_problems(comparisons: list[Comparison], advice: str = "") -> list[Problem]:
    problems = []
    for pair in (item.pair for item in comparisons if item.estimate.verdict == "unrelated"):
        message = (
            f"{pair.sensor} ({posixpath.basename(pair.recording.uri)}) and "
            f"{pair.reference_sensor} ({posixpath.basename(pair.reference_recording.uri)}) seem "
            "unrelated: their activities correlate at no offset."
        )
        if len(pair.clips) > 1:
            message += f" They are paired in {format_rows(pair.clips)}."
        message += f" Check the pairing and the sample rates{advice}"
        problems.append(Problem(pair.clips[0].row, message))
    return problems
