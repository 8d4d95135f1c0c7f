"""How strongly two curves correlate under a clock, and how unlikely that is by chance."""

import math
from typing import NamedTuple

import numpy as np

from cm2ray.data.synchronization.activity import STEPS_PER_SECOND
from cm2ray.data.synchronization.features import Features, find_overlap, resample_values
from cm2ray.data.timing import Clock

_BLOCK_STEPS = 5 * STEPS_PER_SECOND
_DEPENDENCE_STEPS = 10 * STEPS_PER_SECOND
# The z-score of a coefficient near 1 would be unbounded, however few the events.
_MAX_COEFFICIENT = 0.95


class Correlation(NamedTuple):
    """``sample_count`` is the number of independent samples that the overlap is worth."""

    coefficient: float = 0
    sample_count: float = 0

    @property
    def z_score(self) -> float:
        """By Fisher's transformation. It is about standard normal for unrelated curves."""
        coefficient = min(max(self.coefficient, -_MAX_COEFFICIENT), _MAX_COEFFICIENT)
        return math.atanh(coefficient) * math.sqrt(self.sample_count)


def _count_active_steps(values: np.ndarray) -> float:
    """The number of steps over which the energy is spread. Long rest does not count."""
    energies = np.add.reduceat(values**2, np.arange(0, len(values), _BLOCK_STEPS))
    block_count = energies.sum() ** 2 / (energies @ energies)
    return min(float(block_count) * _BLOCK_STEPS, len(values))


def measure_correlation(reference: Features, sensor: Features, clock: Clock) -> Correlation:
    overlap = find_overlap(reference.values, sensor.values, clock)
    steps = np.arange(overlap.start, overlap.stop)
    reference_values = reference.values[steps].astype(float)
    sensor_values = resample_values(sensor.values, clock, steps).astype(float)
    norm = np.linalg.norm(reference_values) * np.linalg.norm(sensor_values)
    if norm < 1:
        return Correlation()
    # Bartlett's formula gives the number of steps that count as one independent sample.
    products = reference.autocorrelation * sensor.autocorrelation
    dependent_steps = max(2 * float(products[:_DEPENDENCE_STEPS].sum()) - 1, 1)
    active_steps = min(_count_active_steps(reference_values), _count_active_steps(sensor_values))
    coefficient = float(reference_values @ sensor_values / norm)
    return Correlation(coefficient, active_steps / dependent_steps)
