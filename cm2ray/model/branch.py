"""A branch: the network that turns one sensor's inputs, and its sides' features, into scores.

A method decides what a branch is made of. All other code sees only this interface.
This module imports no torch, because an exported model's branches implement it too.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from cm2ray.evaluation.scores import SideSubset
from cm2ray.model.metadata import SideMetadata

if TYPE_CHECKING:
    from torch import nn

    from cm2ray.model.weights import WeightStore

# By side modality, each clip's ``(steps, features)``. An empty array means that it has none.
SideFeatures = Mapping[str, Sequence[np.ndarray]]


class BranchOutput(NamedTuple):
    """Both kinds of scores are ``(clips, side subsets, outputs)``.

    ``window_scores`` are for sliding windows, which may be out of step with an action.
    ``embeddings`` are ``(clips, width)``, with the last side subset. ``features`` are the same
    for the input of the head.
    """

    scores: np.ndarray
    window_scores: np.ndarray
    embeddings: np.ndarray
    features: np.ndarray

    @classmethod
    def concatenate(cls, outputs: Sequence[BranchOutput]) -> BranchOutput:
        return cls(*map(np.concatenate, zip(*outputs, strict=True)))

    def get_scores(self, sliding_window: bool) -> np.ndarray:
        return self.window_scores if sliding_window else self.scores


def stack_side_features(
    side: SideMetadata, features: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """The clips' features, with zeros for a clip that has none, and which clips have them."""
    zeros = np.zeros((side.spec.steps, side.spec.width), np.float32)
    stacked = np.stack([values if values.size else zeros for values in features])
    return stacked, np.array([values.size > 0 for values in features])


class ExportGraph(NamedTuple):
    """``module`` takes a list: the inputs, then each side's features and its mask of presence.

    ``side_statistics`` has the mean and standard deviation of each side's features.
    ``frame_modules`` are the two methods of a ``FrameBranch``, which take a list of one input.
    """

    module: nn.Module
    output_names: tuple[str, ...]
    side_statistics: Mapping[str, tuple[np.ndarray, np.ndarray]]
    frame_modules: tuple[nn.Module, nn.Module] | None = None


class Branch(Protocol):
    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        """Score one batch in float32. Raises ``UserError`` if a score is not finite."""


class FrameBranch(Protocol):
    """A camera's branch in two parts, if its backbone encodes each frame separately."""

    def encode_frames(self, frames: np.ndarray) -> np.ndarray:
        """A vector for each clip of one frame."""

    def score_frames(self, vectors: np.ndarray) -> BranchOutput:
        """Score clips from their frames' vectors, as ``(clips, frames, width)``."""


class TorchBranch(Branch, Protocol):
    def build_export_graph(self) -> ExportGraph: ...


class BranchBuilder(Protocol):
    """A picklable description from which any process can load a branch."""

    def build_branch(self, weights: WeightStore, device: str) -> TorchBranch: ...
