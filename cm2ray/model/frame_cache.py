"""Scoring overlapping windows without encoding their common frames again."""

from collections.abc import Sequence

import numpy as np

from cm2ray.evaluation.scores import SideSubset
from cm2ray.model.branch import BranchOutput, FrameBranch, SideFeatures


class FrameCachingBranch:
    """A ``Branch`` that keeps the vectors of its last call's frames, by their pixels."""

    def __init__(self, branch: FrameBranch) -> None:
        self._branch = branch
        self._vectors: dict[bytes, np.ndarray] = {}

    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        frames = inputs.reshape(-1, 1, *inputs.shape[2:])
        keys = [frame.tobytes() for frame in frames]
        vectors = {key: self._vectors[key] for key in keys if key in self._vectors}
        new_indices = {key: index for index, key in enumerate(keys) if key not in vectors}
        if new_indices:
            new_vectors = self._branch.encode_frames(frames[list(new_indices.values())])
            vectors.update(zip(new_indices, new_vectors, strict=True))
        self._vectors = vectors
        stacked = np.stack([vectors[key] for key in keys])
        return self._branch.score_frames(stacked.reshape(*inputs.shape[:2], -1))
