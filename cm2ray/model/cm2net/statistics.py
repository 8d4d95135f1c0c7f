"""What a model keeps of a sensor's training clips: a Gaussian for each class's features.

Axes: N clips, K classes, D features.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore


class ClassStatistics(NamedTuple):
    """``scatter_DD`` sums the outer products of the clips' deviations from their class's mean."""

    counts_K: Tensor
    means_KD: Tensor
    scatter_DD: Tensor

    @classmethod
    def from_features(
        cls, features_ND: Tensor, classes_N: Tensor, class_count: int
    ) -> ClassStatistics:
        counts_K = torch.bincount(classes_N, minlength=class_count).float()
        sums_KD = torch.zeros(class_count, features_ND.shape[1])
        sums_KD.index_add_(0, classes_N, features_ND)
        means_KD = sums_KD / counts_K.clamp(min=1)[:, None]
        deviations_ND = features_ND - means_KD[classes_N]
        return cls(counts_K, means_KD, deviations_ND.T @ deviations_ND)

    @classmethod
    def load(cls, weights: WeightStore, file: WeightFile) -> ClassStatistics:
        return cls(**weights.load_state_dict(file))

    def save(self, weights: WeightStore) -> WeightFile:
        return weights.save_state_dict("statistics", self._asdict())

    @property
    def covariance_DD(self) -> Tensor:
        """All classes share it."""
        degrees_of_freedom = self.counts_K.sum() - self.counts_K.count_nonzero()
        return self.scatter_DD / degrees_of_freedom.clamp(min=1)

    def pad_classes(self, class_count: int) -> ClassStatistics:
        """With no clips for each added class."""
        added_count = class_count - len(self.counts_K)
        counts_K = torch.cat([self.counts_K, torch.zeros(added_count)])
        means_KD = torch.cat([self.means_KD, torch.zeros(added_count, self.means_KD.shape[1])])
        return ClassStatistics(counts_K, means_KD, self.scatter_DD)

    def merge(self, other: ClassStatistics) -> ClassStatistics:
        """The statistics of the clips of both."""
        counts_K = self.counts_K + other.counts_K
        fractions_K1 = (other.counts_K / counts_K.clamp(min=1))[:, None]
        shifts_KD = other.means_KD - self.means_KD
        between_DD = (self.counts_K[:, None] * fractions_K1 * shifts_KD).T @ shifts_KD
        means_KD = self.means_KD + fractions_K1 * shifts_KD
        return ClassStatistics(counts_K, means_KD, self.scatter_DD + other.scatter_DD + between_DD)
