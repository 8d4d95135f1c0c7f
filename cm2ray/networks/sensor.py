"""One sensor's network: backbone, readout and projection head.

The backbone maps a clip to a flat vector of backbone features. A frozen backbone's features are
stored once, and the rest of the network then trains on the stored features.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.backbone import BackboneOutput
from cm2ray.networks.compact import CompactEncoder
from cm2ray.networks.readouts import MotionReadout, WindowReadout
from cm2ray.networks.registry import BACKBONES
from cm2ray.networks.rest import select_central_steps
from cm2ray.networks.series import SeriesEncoder
from cm2ray.networks.settings import (
    EncoderSpec,
    Regularization,
    ScratchArchitecture,
    SeriesArchitecture,
)
from cm2ray.networks.temporal import ScratchBackbone

_BACKBONE_PREFIX = "trunk.backbone."


class Projection(nn.Module):
    """The paper's "projection head": a two-layer perceptron. Gives unit rows in float32."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(in_width, in_width)
        self.output = nn.Linear(in_width, out_width)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = F.gelu(self.hidden(rows.to(self.hidden.weight.dtype)))
        return F.normalize(self.output(hidden).float(), dim=-1)


class VideoBackbone(nn.Module):
    """uint8 RGB frames ``(B, T, H, W, 3)`` to backbone features ``(B, spec.backbone_width)``."""

    def __init__(
        self,
        spec: EncoderSpec,
        weights: Mapping[str, Tensor],
        regularization: Regularization | None = None,
    ) -> None:
        """The backbone uses the tensors of ``weights`` without copying them."""
        super().__init__()
        self.spec = spec
        architecture = spec.architecture
        assert not isinstance(architecture, ScratchArchitecture)
        with torch.device("meta"):
            self.backbone = BACKBONES[architecture.type].build_module(architecture, regularization)
        self.backbone.load_state_dict(weights, assign=True)
        self.compilable = self.backbone.supports_compile
        self.adapters = nn.ModuleList()
        if spec.adapters:
            self.adapters.extend(self.backbone.build_adapters(spec.adapters))
        if self.adapters:
            self.backbone.requires_grad_(False)
        mean = torch.tensor(architecture.pixel_mean)
        std = torch.tensor(architecture.pixel_std)
        self.scale = nn.Buffer(1 / (255 * std), persistent=False)
        self.shift = nn.Buffer(-mean / std, persistent=False)

    def forward(self, frames_BTHWC: Tensor, present_B: Tensor | None = None) -> Tensor:
        return self._join_outputs(*self._run_backbone(frames_BTHWC, present_B))

    def encode_frames(self, frames_BTHWC: Tensor) -> Tensor:
        """A vector for each clip of one frame, which ``combine_frames`` takes."""
        feature, frame_tokens = self._run_backbone(frames_BTHWC, None)
        assert frame_tokens is not None
        return torch.cat([feature, frame_tokens[:, 0]], 1)

    def combine_frames(self, vectors_BTD: Tensor) -> Tensor:
        """The result of ``forward``, if the spec has ``encodes_frames_separately``."""
        features_BTC = vectors_BTD[..., : self.spec.feature_width]
        frame_tokens = vectors_BTD[..., self.spec.feature_width :]
        feature = self.backbone.pool_frames(features_BTC, frame_tokens)
        return self._join_outputs(feature, frame_tokens)

    def _run_backbone(self, frames_BTHWC: Tensor, present_B: Tensor | None) -> BackboneOutput:
        pixels = torch.addcmul(self.shift, frames_BTHWC.to(self.scale.dtype), self.scale)
        kept_BTK = None
        if self.spec.kept_patches is not None:
            kept_BTK = self.backbone.select_patches(frames_BTHWC, self.spec.kept_patches)
        return self.backbone(pixels, present_B, kept_BTK, self.adapters)

    def _join_outputs(self, feature: Tensor, frame_tokens: Tensor | None) -> Tensor:
        if frame_tokens is None or not self.spec.motion_readout:
            return feature
        motion = frame_tokens - frame_tokens.mean(1, keepdim=True)
        return torch.cat([feature, motion.flatten(1)], 1)


class ScratchTrunk(nn.Module):
    """Passes a signal's inputs unchanged to a small encoder, which normalizes them itself.

    The last backbone feature is the result of the encoder's ``RestDetector``.
    """

    def __init__(self, architecture: ScratchArchitecture, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.backbone: ScratchBackbone
        # Drawing these few weights is quicker than the imports that the meta device causes.
        with torch.random.fork_rng([]):
            if isinstance(architecture, SeriesArchitecture):
                self.backbone = SeriesEncoder(architecture)
            else:
                self.backbone = CompactEncoder(architecture)
        self.backbone.load_state_dict(weights, assign=True)

    def forward(self, inputs: Tensor, present_B: Tensor | None = None) -> Tensor:
        features_BC = self.backbone(inputs, present_B).feature
        activities_B = self.backbone.measure_activities(select_central_steps(inputs))
        action_weights_B = self.backbone.rest(activities_B, present_B)
        return torch.cat([features_BC, action_weights_B[:, None].to(features_BC.dtype)], 1)


Trunk = VideoBackbone | ScratchTrunk


def build_trunk(
    spec: EncoderSpec, weights: Mapping[str, Tensor], regularization: Regularization | None = None
) -> Trunk:
    if isinstance(spec.architecture, ScratchArchitecture):
        return ScratchTrunk(spec.architecture, weights)
    return VideoBackbone(spec, weights, regularization)


class SensorEmbeddings(NamedTuple):
    """The feature f of Eq. 4, and the embedding v of Eq. 1 for a clip and for a sliding window.

    Embeddings have unit length, in float32. That of a window at rest is 0, which favors no class.
    """

    feature: Tensor
    embedding: Tensor
    window_embedding: Tensor


class Sensor(nn.Module):
    """The input is frames, or stored backbone features if ``backbone`` is ``None``."""

    def __init__(
        self, spec: EncoderSpec, backbone: Trunk | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.trunk = backbone
        self.detects_rest = spec.detects_rest
        self.readout = MotionReadout(spec, dropout) if spec.motion_readout else None
        self.head = Projection(spec.feature_width, spec.embedding_width)
        with torch.random.fork_rng([]):
            self.window = WindowReadout(spec, dropout) if spec.motion_readout else None

    def forward(self, inputs: Tensor, present: Tensor | None = None) -> SensorEmbeddings:
        return self.embed_features(self.trunk(inputs, present) if self.trunk else inputs)

    def embed_features(self, backbone_features: Tensor) -> SensorEmbeddings:
        if self.detects_rest:
            feature, action_weights = backbone_features[:, :-1], backbone_features[:, -1:]
            embedding = self.head(feature)
            return SensorEmbeddings(feature, embedding, embedding * action_weights)
        if not (self.readout and self.window):
            embedding = self.head(backbone_features)
            return SensorEmbeddings(backbone_features, embedding, embedding)
        pooled, motion = self.readout.standardize_features(backbone_features)
        feature = self.readout(pooled, motion)
        embedding = self.head(feature)
        # Only the window readout learns from the windows' loss.
        window_embedding = self.window(pooled.detach(), motion.detach())
        return SensorEmbeddings(feature, embedding, window_embedding)

    def get_head_weights(self) -> dict[str, Tensor]:
        """The state without the backbone, which is saved separately for reuse by other sensors."""
        return _exclude_prefix(self.state_dict(), _BACKBONE_PREFIX)

    def load_head_weights(self, weights: Mapping[str, Tensor]) -> None:
        if self.trunk:
            self.load_state_dict(
                {**self.trunk.backbone.state_dict(prefix=_BACKBONE_PREFIX), **weights}
            )
        else:
            self.load_state_dict(_exclude_prefix(weights, "trunk."))


def _exclude_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if not key.startswith(prefix)}
