"""Readouts, which extract the order of the frames from the backbone features.

Axes: B clips, T frames, C channels, S values of one frame.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.settings import EncoderSpec

_FRAME_WIDTH = 96
_MAX_PATTERNS = 256
_INITIAL_GATE = 0.1


class MotionReadout(nn.Module):
    """Adds the order of the frames, which a mean of class tokens discards, to the feature.

    The pooled feature passes through a gate, since posture and objects identify most activities.
    """

    def __init__(self, spec: EncoderSpec, dropout: float) -> None:
        super().__init__()
        self.width = spec.feature_width
        self.num_steps = spec.num_steps
        self.mean = nn.Buffer(torch.zeros(spec.backbone_width))
        self.std = nn.Buffer(torch.ones(spec.backbone_width))
        self.dropout = nn.Dropout(dropout)
        self.per_frame = nn.Linear(spec.step_width, _FRAME_WIDTH)
        self.in_order = nn.Linear(self.num_steps * _FRAME_WIDTH, self.width)
        self.gate = nn.Parameter(torch.full((1,), _INITIAL_GATE))
        self.norm = nn.LayerNorm(self.width)

    def fit_standardization(self, backbone_features: Tensor) -> None:
        """Compute the statistics of training clips. All frames use the same motion statistics."""
        feature = backbone_features[:, : self.width]
        motion = backbone_features[:, self.width :]
        motion_std = motion.reshape(-1, self.per_frame.in_features).square().mean(0).sqrt()
        self.mean[: self.width] = feature.mean(0)
        self.std.copy_(torch.cat([feature.std(0, correction=0), motion_std.repeat(self.num_steps)]))
        self.std.clamp_(min=1e-3)

    def standardize_features(self, backbone_features: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled feature ``(B, C)``, and each frame's motion ``(B, T, S)``."""
        standardized = ((backbone_features - self.mean) / self.std).to(self.gate.dtype)
        feature = standardized[:, : self.width]
        motion = standardized[:, self.width :].unflatten(1, (self.num_steps, -1))
        return feature, motion

    def forward(self, feature: Tensor, motion: Tensor) -> Tensor:
        frames = self.per_frame(self.dropout(motion))
        return self.norm(self.in_order(frames.flatten(1)) + self.gate * feature)


class WindowReadout(nn.Module):
    """The embedding of a window that may be misaligned with its action.

    ``MotionReadout`` learns at which frame each movement occurs, and is confidently wrong after a
    shift of one or two frames. This readout convolves patterns over the frames and max-pools them.
    """

    def __init__(self, spec: EncoderSpec, dropout: float) -> None:
        super().__init__()
        num_patterns = min(2 * spec.feature_width, _MAX_PATTERNS)
        self.radius = max(spec.num_steps // 2 - 1, 1)
        self.dropout = nn.Dropout(dropout)
        self.per_frame = nn.Linear(spec.step_width, _FRAME_WIDTH)
        self.patterns = nn.Linear((2 * self.radius + 1) * _FRAME_WIDTH, num_patterns)
        self.still = nn.Linear(spec.feature_width, num_patterns)
        self.norm = nn.LayerNorm(num_patterns)
        self.output = nn.Linear(num_patterns, spec.embedding_width)

    def forward(self, feature: Tensor, motion: Tensor) -> Tensor:
        frames = F.pad(self.per_frame(self.dropout(motion)), (0, 0, self.radius, self.radius))
        neighborhoods = frames.unfold(1, 2 * self.radius + 1, 1).flatten(2)
        matches = F.gelu(self.patterns(neighborhoods)).amax(1) + _INITIAL_GATE * self.still(feature)
        return F.normalize(self.output(self.norm(matches)).float(), dim=-1)
