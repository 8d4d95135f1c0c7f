"""How a worker builds CM3T's stage from stored weights, and what is kept of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cm2ray.data.task import Task
from cm2ray.model.cm3t.metadata import AdaptedNetworkMetadata
from cm2ray.model.metadata import ExtractorSpec, SideMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore
from cm2ray.networks.adapted import AdaptedSwin, SidePlugins
from cm2ray.networks.plugin_settings import AdaptedSpec, BackboneSettings, SideSpec
from cm2ray.signals.readers import FeatureStore
from cm2ray.signals.recordings import ClipRef
from cm2ray.training.cm3t import AdaptStage


@dataclass(frozen=True)
class NewSide:
    """``sample`` are the training clips by which the side's features are standardized."""

    name: str
    extractor: ExtractorSpec
    from_video: bool
    by_speaker: bool
    spec: SideSpec
    features: FeatureStore
    sample: tuple[ClipRef, ...]
    carried_weights: WeightFile | None

    def initialize_plugins(self, plugins: SidePlugins, weights: WeightStore) -> None:
        if self.carried_weights:
            _carry_cross_attention(plugins, weights.load_state_dict(self.carried_weights))
        sample = np.stack(list(map(self.features.read_view, self.sample)))
        plugins.encoder.fit_standardization(torch.from_numpy(sample))

    def export_plugins(self, plugins: SidePlugins, weights: WeightStore) -> SideMetadata:
        return SideMetadata(
            name=self.name,
            extractor=self.extractor,
            from_video=self.from_video,
            by_speaker=self.by_speaker,
            spec=self.spec,
            plugins=weights.save_state_dict("side", plugins.state_dict()),
        )


@dataclass(frozen=True)
class AdaptationModuleBuilder:
    """``base_plugins`` are a base's adapters and head. They stay frozen, as ``base_sides`` do."""

    spec: AdaptedSpec
    backbone_file: WeightFile
    base_plugins: WeightFile | None
    base_sides: tuple[SideMetadata, ...]
    new_sides: tuple[NewSide, ...]
    task: Task
    backbone: BackboneSettings
    side_dropout: float
    activation_checkpointing: bool
    seed: int

    def build_module(self, weights: WeightStore) -> AdaptStage:
        torch.manual_seed(self.seed)
        network = AdaptedSwin(
            self.spec,
            [side.spec for side in self.base_sides] + [side.spec for side in self.new_sides],
            weights.load_state_dict(self.backbone_file),
            self.backbone.drop_path,
            self.backbone.head_dropout,
        )
        network.trunk.requires_grad_(self._trains_backbone)
        network.trunk.activation_checkpointing = self.activation_checkpointing
        if self.base_plugins:
            network.video.requires_grad_(False)
            network.video.load_state_dict(weights.load_state_dict(self.base_plugins))
        for plugins, base_side in zip(network.sides, self.base_sides, strict=False):
            plugins.requires_grad_(False)
            plugins.load_state_dict(weights.load_state_dict(base_side.plugins))
        for plugins, side in self._pair_new_sides(network):
            side.initialize_plugins(plugins, weights)
        return AdaptStage(network, self.task.kind, self.task.heads, self.side_dropout)

    @torch.no_grad()
    def export_weights(self, trained: dict[str, Tensor], weights: WeightStore) -> dict[str, Any]:
        stage = self.build_module(weights)
        stage.load_state_dict(trained, strict=False)
        network = stage.network
        pairs = self._pair_new_sides(network)
        new_sides = [side.export_plugins(plugins, weights) for plugins, side in pairs]
        backbone_file = self.backbone_file
        if self._trains_backbone:
            backbone_file = weights.save_state_dict("trunk", network.trunk.state_dict())
        plugins = self.base_plugins or weights.save_state_dict(
            "plugins", network.video.state_dict()
        )
        metadata = AdaptedNetworkMetadata(
            spec=self.spec,
            trunk=backbone_file,
            plugins=plugins,
            sides=[*self.base_sides, *new_sides],
        )
        trainable = (tensor for tensor in network.parameters() if tensor.requires_grad)
        return {
            "network": metadata.model_dump(mode="json"),
            "parameters": sum(map(Tensor.numel, trainable)),
            "backbone_parameters": sum(map(Tensor.numel, network.trunk.parameters())),
        }

    @property
    def _trains_backbone(self) -> bool:
        return self.backbone.tuning == "full" and not self.base_plugins

    def _pair_new_sides(self, network: AdaptedSwin) -> list[tuple[SidePlugins, NewSide]]:
        return list(zip(network.sides[len(self.base_sides) :], self.new_sides, strict=True))


def _carry_cross_attention(plugins: SidePlugins, trained: Mapping[str, Tensor]) -> None:
    """Load trained cross-attention and freeze it. Only its small adapters and gates still train."""
    state_dict = plugins.state_dict()
    for key in state_dict.keys() & trained.keys():
        tensor = trained[key]
        shape = state_dict[key].shape
        if key.endswith(".spread") and tensor.shape != shape:
            volume = F.interpolate(tensor.movedim(-1, 0)[None], shape[:3], mode="trilinear")
            tensor = volume[0].movedim(0, -1)
        state_dict[key] = tensor
    plugins.load_state_dict(state_dict)
    for name, parameter in plugins.named_parameters():
        parameter.requires_grad_(".adapter." in name or ".gate." in name)
