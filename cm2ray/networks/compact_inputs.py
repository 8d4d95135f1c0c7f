"""From frames to the compact encoder's planes: cropped to the subject, normalized and augmented.

Axes: B clips, T frames or steps, C channels, H and W pixels of a frame, S pixels of a crop.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.settings import CompactArchitecture
from cm2ray.networks.subject_box import Box, locate_subject
from cm2ray.networks.temporal import mix_clips, sample_time_warp, sample_uniform

PLANE_COUNT = 5

# With fewer steps than frames, a warp in time still finds a frame for each step.
_STEPS_PER_FRAME = 0.75
# In gray levels: the unit of a reading's distance from the clip's mean, and a floor on contrast.
_RELIEF_UNIT = 24
_MIN_CONTRAST = 8
_MAX_RELIEF = 1.5
_CHANGE_GAIN = 2

_MAX_CUT = 0.15
_MAX_WARP = 0.15
_MAX_LOG_ZOOM = 0.12
_MAX_LOG_STRETCH = 0.08
_MAX_ROTATION_RADIANS = 0.08
_MAX_SHIFT = 0.08
_MAX_LOG_GAIN = 0.25
_MAX_MIXED_FRACTION = 0.3


class CompactInputs(nn.Module):
    """Augments in training mode, with the same changes for all frames of a clip.

    A step's planes are its three colors, its change from the step before, and its difference from
    the clip's mean.
    """

    def __init__(self, architecture: CompactArchitecture) -> None:
        super().__init__()
        self.is_16_bit = architecture.is_16_bit
        self.crop_size = architecture.crop_size

    def forward(self, frames_BTHWC: Tensor) -> tuple[Tensor, Tensor]:
        """Planes ``(B, T, 5, S, S)`` from uint8 frames, and each crop's center and size."""
        box = locate_subject(frames_BTHWC[..., 1], self.is_16_bit)
        if self.training:
            box = _jitter_box(box)
        grid = self._build_grid(box)
        if self.is_16_bit:
            values_BTCSS = self._crop_readings(frames_BTHWC[..., :1], grid)
        else:
            values_BTCSS = self._crop_colors(frames_BTHWC, grid)
        values_BTCSS = self._resample_steps(values_BTCSS)
        gray = values_BTCSS.mean(2, keepdim=True)
        previous = torch.cat([gray[:, :1], gray[:, :-1]], 1)
        changes = torch.cat([gray - previous, gray - gray.mean(1, keepdim=True)], 2)
        changes = 2 * F.softsign(_CHANGE_GAIN * changes)
        colors = values_BTCSS.expand(-1, -1, 3, -1, -1) / 3
        planes_BTCSS = torch.cat([colors, changes], 2)
        if self.training:
            planes_BTCSS = mix_clips(planes_BTCSS, _MAX_MIXED_FRACTION)
        return planes_BTCSS, torch.cat(box, 1)

    def _build_grid(self, box: Box) -> Tensor:
        """``(B, S, S, 2)``: the position in the frame of each pixel of the crop."""
        center_B2, half_size_B2 = box
        indices = torch.arange(self.crop_size, device=center_B2.device)
        offsets = (2 * indices + 1) / self.crop_size - 1
        grid = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), 2)
        if self.training:
            angles = _MAX_ROTATION_RADIANS * sample_uniform(grid, len(center_B2), 1, 1, 1)
            quarter_turned = torch.stack([-grid[..., 1], grid[..., 0]], 2)
            grid = grid * angles.cos() + quarter_turned * angles.sin()
        return center_B2[:, None, None] + half_size_B2[:, None, None] * grid

    def _crop_colors(self, frames_BTHWC: Tensor, grid: Tensor) -> Tensor:
        """With a mean of 0 and about unit contrast in each clip."""
        crops = _sample_pixels(frames_BTHWC.movedim(4, 2).contiguous().float(), grid)
        crops = crops - crops.mean((1, 2, 3, 4), keepdim=True)
        contrast = crops.square().mean((1, 2, 3, 4), keepdim=True).sqrt()
        return crops * (self._sample_gains(crops) / (contrast + _MIN_CONTRAST))

    def _crop_readings(self, frames_BTHWC: Tensor, grid: Tensor) -> Tensor:
        """0 without a reading, 1 at the clip's mean reading, and more for a lower one."""
        levels = frames_BTHWC.movedim(4, 2).float()
        weighted_levels = _sample_pixels(levels, grid)
        coverage = _sample_pixels(levels.clamp_(max=1), grid)
        total_coverage = coverage.sum((1, 2, 3, 4), keepdim=True).clamp(min=1)
        mean_level = weighted_levels.sum((1, 2, 3, 4), keepdim=True) / total_coverage
        # Dividing by the coverage keeps missing readings out of the pixels at an outline.
        relief = (mean_level - weighted_levels / coverage.clamp(min=1e-6)) / _RELIEF_UNIT
        relief = _MAX_RELIEF * F.softsign(relief * self._sample_gains(relief))
        return coverage * (1 + relief)

    def _sample_gains(self, crops_BTCSS: Tensor) -> Tensor | float:
        if not self.training:
            return 1.0
        clip_count, _, channel_count, _, _ = crops_BTCSS.shape
        shape = clip_count, 1, channel_count, 1, 1
        return (_MAX_LOG_GAIN * sample_uniform(crops_BTCSS, *shape)).exp()

    def _resample_steps(self, crops_BTCSS: Tensor) -> Tensor:
        """Each step interpolates between two frames."""
        frame_count = crops_BTCSS.shape[1]
        step_count = math.ceil(_STEPS_PER_FRAME * frame_count)
        indices = torch.arange(frame_count, device=crops_BTCSS.device)
        if self.training:
            fractions = sample_time_warp(crops_BTCSS, step_count, _MAX_CUT, _MAX_WARP)
        else:
            mean_cut = _MAX_CUT / 4
            fractions = mean_cut + (indices[:step_count] + 0.5) / step_count * (1 - 2 * mean_cut)
        positions = (fractions * frame_count - 0.5).clamp(0, frame_count - 1)
        weights = (1 - (positions[..., None] - indices).abs()).clamp(min=0)
        return (weights @ crops_BTCSS.flatten(2)).unflatten(2, crops_BTCSS.shape[2:])


def _jitter_box(box: Box) -> Box:
    center_B2, half_size_B2 = box
    clip_count = len(center_B2)
    log_zoom_B1 = _MAX_LOG_ZOOM * sample_uniform(center_B2, clip_count, 1)
    log_stretch_B2 = _MAX_LOG_STRETCH * sample_uniform(center_B2, clip_count, 2)
    shift_B2 = _MAX_SHIFT * sample_uniform(center_B2, clip_count, 2)
    scale_B2 = (log_zoom_B1 + log_stretch_B2).exp()
    return Box(center_B2 + half_size_B2 * shift_B2, half_size_B2 * scale_B2)


def _sample_pixels(frames_BTCHW: Tensor, grid: Tensor) -> Tensor:
    planes = frames_BTCHW.flatten(1, 2)
    crops = F.grid_sample(planes, grid, padding_mode="border", align_corners=False)
    return crops.unflatten(1, frames_BTCHW.shape[1:3])
