"""The 1-D encoder of time series and audio. It normalizes and augments its own inputs.

Axes: B clips, T steps, C channels, V vectors.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cm2ray.networks.settings import SeriesArchitecture
from cm2ray.networks.temporal import (
    ScratchBackbone,
    TemporalNetwork,
    mix_clips,
    sample_time_warp,
    sample_uniform,
)

_LAYERS = ((64, 5, 2, 1), (64, 5, 1, 1), (96, 3, 2, 1), (96, 3, 1, 2), (128, 3, 1, 2))
_MIN_VARIANCE = 0.01
_NOISE_VARIANCE = 0.003
_VELOCITY_WEIGHT = 3
_MAX_LEVEL = 6
# A level identifies a person as easily as an action, so it starts with little weight.
_LEVEL_WEIGHT = 0.3
# From this count on, vectors are taken as the points of one body.
_MIN_POINT_COUNT = 8

_MAX_CUT = 0.15
_MAX_WARP = 0.15
_MAX_LOG_GAIN = 0.3
_LEVEL_NOISE = 0.7
_MAX_BAND_SHIFT = 1


class _Variation(NamedTuple):
    """How much one action differs between people, for a family of sensors.

    A clip's changes are divided by their size to the power of ``strength_exponent``.
    """

    rotation_radians: float
    max_channel_log_gain: float
    strength_exponent: float
    max_mixed_fraction: float


# A worn device sits at another angle on each person, and people move with unequal force.
_DEVICE_VARIATION = _Variation(0.275, 0.3, 0.7, 0.6)
_POINT_VARIATION = _Variation(0.125, 0.1, 0, 0.45)
_SPECTRUM_VARIATION = _Variation(0, 0.1, 0.7, 0.45)


def _interpolate(values: Tensor, axis: int, positions: Tensor) -> Tensor:
    """``positions`` are fractional indices along ``axis``, and broadcast to ``values``."""
    last_index = values.shape[axis] - 1
    positions = positions.clamp(0, last_index)
    lower = positions.long()
    upper = (lower + 1).clamp(max=last_index)
    lower_values = values.gather(axis, lower.expand_as(values))
    upper_values = values.gather(axis, upper.expand_as(values))
    return torch.lerp(lower_values, upper_values, positions - lower)


def _sample_rotations(like_B: Tensor, radians: float) -> Tensor:
    """``(B, 3, 3)``: a small rotation about a random axis for each clip."""
    generator = torch.randn(len(like_B), 3, 3, device=like_B.device).triu(1) * radians
    skew = generator - generator.mT
    # Rodrigues' formula. torch.matrix_exp would synchronize a GPU.
    angle = torch.linalg.matrix_norm(generator, keepdim=True)
    identity = torch.eye(3, device=like_B.device)
    second_order = torch.sinc(angle / (2 * torch.pi)) ** 2 / 2 * (skew @ skew)
    return identity + torch.sinc(angle / torch.pi) * skew + second_order


class SeriesEncoder(ScratchBackbone):
    """Takes ``(B, T, 2, C)``: each step's mean and standard deviation, in the sensor's own units.

    The layers see a clip's mean, its level, apart from the changes around it. A position is then
    readable wherever the person stands, and gravity still tells sitting from lying.
    """

    def __init__(self, architecture: SeriesArchitecture) -> None:
        super().__init__()
        channel_count = architecture.channel_count
        self.is_spectrum = architecture.is_spectrum
        triples = [vector for vector in architecture.vectors if len(vector) == 3]
        self.has_points = len(triples) >= _MIN_POINT_COUNT
        self.variation = _POINT_VARIATION if self.has_points else _DEVICE_VARIATION
        if self.is_spectrum:
            self.variation = _SPECTRUM_VARIATION
        self.triples = nn.Buffer(torch.tensor(triples, dtype=torch.long).view(-1, 3))
        self.center = nn.Buffer(torch.zeros(channel_count))
        self.level_factor = nn.Buffer(torch.ones(channel_count))
        self.change_factor = nn.Buffer(torch.ones(channel_count))
        plane_count = 4 if self.has_points else 3
        self.temporal = TemporalNetwork(plane_count * channel_count, _LAYERS)

    def set_normalization(
        self, center: Tensor, level_factor: Tensor, change_factor: Tensor
    ) -> None:
        self.center.copy_(center)
        self.level_factor.copy_(level_factor)
        self.change_factor.copy_(change_factor)

    def encode_clips(self, inputs: Tensor) -> Tensor:
        # Values in the sensor's own units would lose their changes in 16 bits.
        with torch.autocast(inputs.device.type, enabled=False):
            planes_BTC = self._build_planes(self._warp_clips(inputs) if self.training else inputs)
        if self.training:
            planes_BTC = mix_clips(planes_BTC, self.variation.max_mixed_fraction)
        return self.temporal(planes_BTC.mT)

    def measure_activities(self, inputs: Tensor) -> Tensor:
        means_BTC, deviations_BTC = inputs.unbind(2)
        changes_BTC = means_BTC - means_BTC.mean(1, keepdim=True)
        variances_BTC = (changes_BTC.square() + deviations_BTC.square()) * self.change_factor**2
        return variances_BTC.mean((1, 2)) + _NOISE_VARIANCE

    def _warp_clips(self, inputs: Tensor) -> Tensor:
        clip_count, step_count, _, channel_count = inputs.shape
        positions_BT = sample_time_warp(inputs, step_count, _MAX_CUT, _MAX_WARP) * step_count - 0.5
        inputs = _interpolate(inputs, 1, positions_BT[:, :, None, None])
        if self.is_spectrum:
            shifts = _MAX_BAND_SHIFT * sample_uniform(inputs, clip_count, 1, 1, 1)
            return _interpolate(inputs, 3, torch.arange(channel_count).to(shifts) + shifts)
        if len(self.triples):
            inputs[:, :, 0, self.triples] = self._rotate_vectors(inputs[:, :, 0, self.triples])
        return inputs

    def _rotate_vectors(self, vectors_BTV3: Tensor) -> Tensor:
        """All turn together, as when a device is worn at another angle.

        Points turn about their usual positions, since the origin may be a distant camera.
        """
        pivots_V3 = self.center[self.triples] * self.has_points
        rotations = _sample_rotations(vectors_BTV3, self.variation.rotation_radians)
        rotated = (vectors_BTV3 - pivots_V3).flatten(1, 2) @ rotations
        return rotated.view_as(vectors_BTV3) + pivots_V3

    def _build_planes(self, inputs: Tensor) -> Tensor:
        means_BTC, deviations_BTC = inputs.unbind(2)
        clip_means = means_BTC.mean(1, keepdim=True)
        levels = (clip_means - self.center) * self.level_factor
        changes = torch.stack([means_BTC - clip_means, deviations_BTC], 2) * self.change_factor
        if self.training:
            clip_count, _, channel_count = levels.shape
            max_log_gain = self.variation.max_channel_log_gain
            clip_gains = _MAX_LOG_GAIN * sample_uniform(inputs, clip_count, 1, 1, 1)
            channel_gains = max_log_gain * sample_uniform(inputs, clip_count, 1, 1, channel_count)
            changes = changes * (clip_gains + channel_gains).exp()
            levels = levels + _LEVEL_NOISE * torch.randn_like(levels)
        variances = changes.square().sum(2, keepdim=True).mean((1, 3), keepdim=True)
        changes = changes / (variances + _MIN_VARIANCE) ** (self.variation.strength_exponent / 2)
        levels = _LEVEL_WEIGHT * levels.clamp(-_MAX_LEVEL, _MAX_LEVEL)
        changes_BTC, spreads_BTC = changes.asinh().unbind(2)
        planes = [changes_BTC, spreads_BTC, levels.expand_as(means_BTC)]
        if self.has_points:
            planes.append(_VELOCITY_WEIGHT * changes_BTC.diff(dim=1, prepend=changes_BTC[:, :1]))
        return torch.cat(planes, 2)
