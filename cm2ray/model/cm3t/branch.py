"""CM3T's adapted Video Swin as a branch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from cm2ray.evaluation.scores import SideSubset, get_subset_name, require_finite
from cm2ray.model.branch import BranchOutput, ExportGraph, SideFeatures, stack_side_features
from cm2ray.model.cm3t.metadata import AdaptedNetworkMetadata, CM3TMetadata
from cm2ray.model.metadata import SideMetadata
from cm2ray.model.weights import WeightStore
from cm2ray.networks.adapted import AdaptedSwin, SideInput
from cm2ray.networks.float32 import use_ieee_float32


class _FlatInputs(nn.Module):
    def __init__(self, network: AdaptedSwin) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        sides = list(map(SideInput, inputs[1::2], inputs[2::2], strict=True))
        scores, _ = self.network(inputs[0], sides)
        return scores


class AdaptedBranch:
    def __init__(self, network: AdaptedSwin, sides: Sequence[SideMetadata], device: str) -> None:
        self._network = network.to(device)
        self._sides = sides
        self._device = device

    @torch.inference_mode()
    @use_ieee_float32()
    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        frames = torch.from_numpy(inputs).to(self._device)
        side_inputs = {
            side.name: self._convert_side(side, side_features[side.name])
            for side in self._sides
            if side.name in side_features
        }
        subset_scores = []
        for subset in side_subsets:
            sides = [side_inputs[s.name] if s.name in subset else None for s in self._sides]
            outputs, embeddings = self._network(frames, sides)
            subset_scores.append(outputs)
        scores = torch.stack(subset_scores, 1).cpu().numpy()
        require_finite(scores, get_subset_name(["the video", *side_subsets[-1]]))
        features = embeddings.cpu().numpy()
        return BranchOutput(scores, scores, features, features)

    def build_export_graph(self) -> ExportGraph:
        statistics = {
            side.name: (plugins.encoder.mean.numpy(), plugins.encoder.std.numpy())
            for side, plugins in zip(self._sides, self._network.sides, strict=True)
        }
        return ExportGraph(_FlatInputs(self._network), ("scores",), statistics)

    def _convert_side(self, side: SideMetadata, features: Sequence[np.ndarray]) -> SideInput:
        arrays = stack_side_features(side, features)
        return SideInput(*(torch.from_numpy(array).to(self._device) for array in arrays))


@dataclass(frozen=True)
class AdaptedBranchBuilder:
    network: AdaptedNetworkMetadata

    @classmethod
    def from_metadata(cls, metadata: CM3TMetadata, name: str) -> AdaptedBranchBuilder:
        return cls(metadata.network)

    def build_branch(self, weights: WeightStore, device: str) -> AdaptedBranch:
        metadata = self.network
        side_specs = [side.spec for side in metadata.sides]
        network = AdaptedSwin(metadata.spec, side_specs, weights.load_state_dict(metadata.trunk))
        network.video.load_state_dict(weights.load_state_dict(metadata.plugins))
        for plugins, side in zip(network.sides, metadata.sides, strict=True):
            plugins.load_state_dict(weights.load_state_dict(side.plugins))
        return AdaptedBranch(network.requires_grad_(False).eval(), metadata.sides, device)
