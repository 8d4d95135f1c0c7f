"""Ranking unlabelled clips by the expected gain from a label.

Axes: N clips, K classes, D features, S sensors.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import rankdata

REASONS = ("low confidence", "sensors disagree", "unlike the training clips")
# The search compares each pair of this many clips, or of twice as many as are requested.
_CANDIDATE_COUNT = 4000
_REASON_WEIGHTS = np.array([1, 1, 0.5])
# A clip covers another by their cosine similarity to this power.
_SIMILARITY_EXPONENT = 2
_DUPLICATE_SIMILARITY = 0.99


def measure_needs(
    probabilities_NK: np.ndarray, probabilities_SNK: np.ndarray, distances_N: np.ndarray
) -> np.ndarray:
    """A column for each of ``REASONS``. A sensor that a clip lacks has NaN probabilities."""
    second_N, first_N = np.partition(probabilities_NK, -2, 1)[:, -2:].T
    disagreement_N = 1 - np.nanmin(probabilities_SNK, 0).sum(1)
    ranks_N = (rankdata(distances_N, "min") - 1) / len(distances_N)
    return _REASON_WEIGHTS * np.column_stack([1 - first_N + second_N, disagreement_N, ranks_N**2])


def select_clips(
    needs_N: np.ndarray,
    features_ND: np.ndarray,
    count: int,
    find_overlaps: Callable[[int], Sequence[int]],
) -> list[int]:
    """Up to ``count`` indices, best first. Each covers the most need that earlier ones left.

    ``find_overlaps`` gives the clips that share recorded time with one. Neither those nor its
    near-duplicates follow it.
    """
    candidates = np.argsort(-needs_N, kind="stable")[: max(_CANDIDATE_COUNT, 2 * count)]
    unit_ND = features_ND[candidates].astype(np.float32)
    unit_ND -= features_ND.mean(0, np.float32)
    unit_ND /= np.linalg.norm(unit_ND, axis=1, keepdims=True).clip(min=1e-12)
    similarities_NN = unit_ND @ unit_ND.T
    np.fill_diagonal(similarities_NN, 1)
    is_duplicate_NN = similarities_NN >= _DUPLICATE_SIMILARITY
    uncovered_NN = similarities_NN.clip(min=0) ** _SIMILARITY_EXPONENT
    weights_N = needs_N[candidates].astype(np.float32)
    is_available_N = np.ones(len(candidates), bool)
    selected: list[int] = []
    while len(selected) < count and is_available_N.any():
        best = np.where(is_available_N, uncovered_NN @ weights_N, -1).argmax()
        selected.append(int(candidates[best]))
        uncovered_NN -= uncovered_NN[best].copy()
        uncovered_NN.clip(min=0, out=uncovered_NN)
        is_available_N &= ~is_duplicate_NN[best] & ~np.isin(candidates, find_overlaps(selected[-1]))
    return selected
