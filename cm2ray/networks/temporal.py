"""What the small encoders that train from scratch share: their layers and augmentation in time.

Axes: B clips, T steps, C channels.
"""

import math
from abc import abstractmethod

import torch
from torch import Tensor, nn

from cm2ray.networks.backbone import Backbone, BackboneOutput
from cm2ray.networks.batch_norm import GroupBatchNorm, has_other_workers
from cm2ray.networks.rest import RestDetector

_DROP_PROBABILITY = 0.2


def sample_uniform(like: Tensor, *shape: int) -> Tensor:
    """Random values from -1 to 1 on the device of ``like``."""
    return 2 * torch.rand(shape, device=like.device) - 1


def sample_time_warp(like_B: Tensor, step_count: int, max_cut: float, max_warp: float) -> Tensor:
    """``(B, T)`` positions as fractions of each clip, at a speed that changes smoothly.

    Each end is cut by up to ``max_cut``, or extended by half of that.
    """
    clip_count = len(like_B)
    positions = (torch.arange(step_count, device=like_B.device) + 0.5) / step_count
    slow_wave = sample_uniform(like_B, clip_count, 1) * torch.sin(math.pi * positions)
    fast_wave = sample_uniform(like_B, clip_count, 1) * torch.sin(2 * math.pi * positions) / 2
    warped_BT = positions + max_warp * (slow_wave + fast_wave)
    start_B, end_B = max_cut * (0.25 + 0.75 * sample_uniform(like_B, 2, clip_count, 1))
    return start_B + warped_BT * (1 - start_B - end_B)


def mix_clips(clips: Tensor, max_fraction: float) -> Tensor:
    """Blend each clip with a little of its neighbor in the batch. It keeps its own target."""
    shape = (len(clips),) + (1,) * (clips.ndim - 1)
    fractions = max_fraction * torch.rand(shape, dtype=clips.dtype, device=clips.device) ** 2
    return torch.lerp(clips, clips.roll(1, 0), fractions)


class TemporalNetwork(nn.Module):
    """1-D convolutions from ``(B, C, T)`` to three features for each channel of the last layer.

    They are its mean, its maximum, and whether it comes early or late. Each of ``layers`` is a
    width, a kernel size, a stride and a dilation.
    """

    def __init__(self, in_width: int, layers: tuple[tuple[int, int, int, int], ...]) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for width, kernel_size, stride, dilation in layers:
            padding = dilation * (kernel_size // 2)
            convolution = nn.Conv1d(
                in_width, width, kernel_size, stride, padding, dilation, bias=False
            )
            self.layers.extend([convolution, GroupBatchNorm(width), nn.GELU()])
            in_width = width
        self.dropout = nn.Dropout(_DROP_PROBABILITY)

    def forward(self, inputs_BCT: Tensor) -> Tensor:
        features_BCT = self.layers(inputs_BCT.to(next(self.parameters()).dtype))
        ramp_T = torch.linspace(-2, 2, features_BCT.shape[2], device=features_BCT.device)
        trend_BC = (features_BCT * ramp_T.to(features_BCT.dtype)).mean(2)
        return self.dropout(torch.cat([features_BCT.mean(2), features_BCT.amax(2), trend_BC], 1))


class ScratchBackbone(Backbone):
    """A backbone with ``GroupBatchNorm``, whose ``encode_clips`` augments in training mode."""

    def __init__(self) -> None:
        super().__init__()
        self.rest = RestDetector()

    @abstractmethod
    def encode_clips(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def measure_activities(self, inputs: Tensor) -> Tensor:
        """How much each clip changes, in float32, plus a floor at the level of noise."""

    @torch.no_grad()
    def encode_augmented_clips(self, inputs: Tensor) -> Tensor:
        """With training's augmentation, but with the layers as in evaluation."""
        for layer in self.modules():
            layer.training = not isinstance(layer, GroupBatchNorm | nn.Dropout)
        features = self.encode_clips(inputs)
        self.eval()
        return features

    def forward(
        self,
        inputs: Tensor,
        present_B: Tensor | None = None,
        kept_BTK: Tensor | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> BackboneOutput:
        """Training mode requires ``present_B``."""
        if not self.training:
            return BackboneOutput(self.encode_clips(inputs))
        assert present_B is not None
        layers = [layer for layer in self.modules() if isinstance(layer, GroupBatchNorm)]
        if inputs.is_cpu and not has_other_workers():
            # Removing the padding is faster than masking it, but would synchronize a GPU.
            features = self.encode_clips(inputs[present_B])
            return BackboneOutput(features[(present_B.cumsum(0) - 1).clamp(min=0)])
        for layer in layers:
            layer.present_B = present_B
        features = self.encode_clips(inputs)
        for layer in layers:
            layer.update_running_statistics()
        return BackboneOutput(features)
