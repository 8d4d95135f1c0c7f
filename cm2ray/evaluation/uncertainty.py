"""Confidence intervals of accuracies, and the calibration of a model's confidence."""

from typing import NamedTuple

import numpy as np

_Z_95 = 1.959964
_NUM_BINS = 10


class Estimate(NamedTuple):
    """A percentage with its 95% interval."""

    value: float
    low: float
    high: float


def _compute_wilson_interval(fraction: float, count: float) -> Estimate:
    correction = _Z_95**2 / count
    center = fraction + correction / 2
    half_width = np.sqrt(correction * fraction * (1 - fraction) + correction**2 / 4)
    low = (center - half_width) / (1 + correction)
    high = (center + half_width) / (1 + correction)
    return Estimate(100 * fraction, 100 * max(low, 0), 100 * min(high, 1))


def estimate_top1(correct: np.ndarray) -> Estimate:
    return _compute_wilson_interval(correct.mean(), len(correct))


def estimate_mean1(correct: np.ndarray, labels: np.ndarray) -> Estimate:
    """Mean recall. Its interval uses Kish's effective sample size, as class sizes differ."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(classes, correct) / counts
    effective_count = len(counts) ** 2 / (1 / counts).sum()
    return _compute_wilson_interval(recalls.mean(), effective_count)


class Reliability(NamedTuple):
    """Clips in ten bins of confidence, leaving out the empty ones."""

    confidence: np.ndarray
    accuracy: np.ndarray
    counts: np.ndarray

    @property
    def error(self) -> float:
        """The expected calibration error, in points."""
        return 100 * float(np.average(abs(self.confidence - self.accuracy), weights=self.counts))


def compute_reliability(confidence: np.ndarray, correct: np.ndarray) -> Reliability:
    edges = np.linspace(0, 1, _NUM_BINS + 1)[1:-1]
    _, bins, counts = np.unique(
        np.searchsorted(edges, confidence), return_inverse=True, return_counts=True
    )
    mean_confidence = np.bincount(bins, confidence) / counts
    accuracy = np.bincount(bins, correct) / counts
    return Reliability(mean_confidence, accuracy, counts)
