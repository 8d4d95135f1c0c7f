"""The targets of unlabelled clips: the teachers' scores, corrected by similar clips.

The constants were chosen on the training subjects of UTD-MHAD, at four degrees of class imbalance.

Axes: N clips, K classes, D features.
"""

import math

import numpy as np
from scipy import sparse
from scipy.special import log_softmax, softmax

from cm2ray.training.loss_settings import TRANSFER_TAU

_MAX_NEIGHBOR_COUNT = 7
# What the neighbors add to a class's logit if all of them agree on it.
_NEIGHBOR_LOGIT = 8
# The weight of the teachers' scores in the similarity of two clips. The student's input has 1.
_SCORE_WEIGHT = 0.6
_DESCRIPTOR_GAIN = 3
# Neighbors are searched in blocks of this many clips, so that the time is linear in their number.
_BLOCK_SIZE = 4096
_VOTING_ROUNDS = 6
_BALANCING_ROUNDS = 15
# On new people, a teacher misjudges how common a class is by about this fraction of the mean.
_FREQUENCY_ERROR = 0.4
# Each pair is for classes that are far from equally common, and for those that seem to be.
_MAX_BIASES = (1, 2)
_BIAS_DECAYS = (0.8, 0.9)


def _normalize_rows(features_ND: np.ndarray) -> np.ndarray:
    centered = features_ND - features_ND.mean(0)
    return centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(min=1e-12)


def _build_features(scores_NK: np.ndarray, descriptors_ND: np.ndarray) -> np.ndarray:
    size = np.sqrt(np.square(descriptors_ND).mean()) or 1
    compressed_ND = np.arcsinh(_DESCRIPTOR_GAIN * descriptors_ND / size)
    return np.hstack([_normalize_rows(compressed_ND), _SCORE_WEIGHT * _normalize_rows(scores_NK)])


def _find_mutual_neighbors(features_ND: np.ndarray, count: int) -> sparse.csr_array:
    """``(N, N)``, with 1 for two clips that are among each other's ``count`` nearest."""
    clip_count = len(features_ND)
    block_count = math.ceil(clip_count / _BLOCK_SIZE)
    neighbors = np.zeros((clip_count, count), int)
    for start in range(block_count):
        rows = np.arange(start, clip_count, block_count)
        distances = -(features_ND[rows] @ features_ND[rows].T)
        np.fill_diagonal(distances, np.inf)
        neighbors[rows] = rows[np.argpartition(distances, count)[:, :count]]
    coordinates = np.arange(clip_count).repeat(count), neighbors.ravel()
    ones = np.ones(neighbors.size, np.float32)
    edges = sparse.csr_array((ones, coordinates), shape=(clip_count, clip_count))
    return edges * edges.T


class _ClassBalancer:
    """Biases that move the classes towards their estimated frequencies.

    The estimate is the teachers' frequencies, without as much of their spread as the teachers'
    errors could explain. The more spread remains, the less the biases may do.
    """

    def __init__(self, logits_NK: np.ndarray) -> None:
        class_count = logits_NK.shape[1]
        deviations_K = class_count * softmax(logits_NK, 1).mean(0) - 1
        variance = max(float(np.square(deviations_K).mean()), _FREQUENCY_ERROR**2)
        error_fraction = _FREQUENCY_ERROR**2 / variance
        self._frequencies_K = (1 + (1 - error_fraction) * deviations_K) / class_count
        self._max_bias = float(np.interp(error_fraction**2, (0, 1), _MAX_BIASES))
        self._decay = float(np.interp(error_fraction**2, (0, 1), _BIAS_DECAYS))
        self._biases_K = np.zeros_like(deviations_K)

    def add_biases(self, logits_NK: np.ndarray) -> np.ndarray:
        for _ in range(_BALANCING_ROUNDS):
            actual_K = softmax(logits_NK + self._biases_K, 1).mean(0)
            biases_K = self._decay * (self._biases_K - np.log(actual_K / self._frequencies_K))
            self._biases_K = biases_K.clip(-self._max_bias, self._max_bias)
        return logits_NK + self._biases_K


def refine_teacher_scores(scores_NK: np.ndarray, descriptors_ND: np.ndarray) -> np.ndarray:
    """New scores, whose softmax at ``TRANSFER_TAU`` is each clip's target.

    ``descriptors_ND`` come from the student's sensor, which does not share the teachers' errors.
    """
    clip_count, class_count = scores_NK.shape
    neighbor_count = min(_MAX_NEIGHBOR_COUNT, 2 * clip_count // class_count, clip_count // 4)
    if not neighbor_count:
        return scores_NK
    neighbors = _find_mutual_neighbors(_build_features(scores_NK, descriptors_ND), neighbor_count)
    teacher_logits_NK = logits_NK = scores_NK / TRANSFER_TAU
    balancer = _ClassBalancer(teacher_logits_NK)
    for _ in range(_VOTING_ROUNDS):
        votes_NK = neighbors @ softmax(logits_NK, 1) / neighbor_count
        logits_NK = balancer.add_biases(teacher_logits_NK + _NEIGHBOR_LOGIT * votes_NK)
    return TRANSFER_TAU * log_softmax(logits_NK, 1)
