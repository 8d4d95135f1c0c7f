"""Where a clip's subject is: around its motion, or around its readings if there is no background.

The box is a continuous function of the pixels, so an exported graph finds the same one.

Axes: B clips, T frames, H and W pixels. Pairs are (x, y), and a frame spans -1 to 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_MAP_SIZE = 32
# A pixel with this standard deviation over time, in gray levels, counts as a quarter moving.
_MOTION_THRESHOLD = 5
# The weight of a still pixel. Without any motion, the box is the entire frame.
_MIN_WEIGHT = 1e-4
# Between these fractions of pixels with a reading, the box passes from the readings to the motion.
_SEGMENTED_COVERAGE = 0.3
_FULL_COVERAGE = 0.5
# In standard deviations of the weighted positions. Hands reach higher than most of the body.
_HALF_SIZE = 2.1
_HEADROOM = 0.25
_MIN_HALF_SIZE = 0.15
_MIN_ASPECT_RATIO = 0.6


class Box(NamedTuple):
    center_B2: Tensor
    half_size_B2: Tensor


def locate_subject(levels_BTHW: Tensor, is_16_bit: bool) -> Box:
    """One box for all frames of each clip. If ``is_16_bit``, a level of 0 means no reading."""
    stride = max(levels_BTHW.shape[2] // _MAP_SIZE, 1)
    positions = (torch.arange(levels_BTHW.shape[2], device=levels_BTHW.device) + 0.5) * 2
    positions = positions[::stride] / len(positions) - 1
    levels_BTHW = levels_BTHW[:, :, ::stride, ::stride].float()
    valid_BTHW = levels_BTHW.clamp(max=1) if is_16_bit else torch.ones_like(levels_BTHW)
    weights_BHW = _normalize_weights(_measure_motion(levels_BTHW, valid_BTHW))
    if is_16_bit:
        readings_BHW = valid_BTHW.mean(1)
        coverage = readings_BHW.mean((1, 2), keepdim=True)
        fraction = (_FULL_COVERAGE - coverage) / (_FULL_COVERAGE - _SEGMENTED_COVERAGE)
        weights_BHW = weights_BHW.lerp(_normalize_weights(readings_BHW), fraction.clamp(0.0, 1.0))
    return _fit_box(weights_BHW, positions)


def _measure_motion(levels_BTHW: Tensor, valid_BTHW: Tensor) -> Tensor:
    """From 0 for a still pixel to 1. A reading that only comes and goes is still."""
    counts_BHW = valid_BTHW.sum(1).clamp(min=1)
    means_BHW = levels_BTHW.sum(1) / counts_BHW
    deviations_BTHW = (levels_BTHW - means_BHW[:, None]) * valid_BTHW
    variances_BHW = deviations_BTHW.square().sum(1) / counts_BHW
    return (variances_BHW / (variances_BHW + _MOTION_THRESHOLD**2)).square()


def _normalize_weights(weights_BHW: Tensor) -> Tensor:
    weights_BHW = weights_BHW + _MIN_WEIGHT
    return weights_BHW / weights_BHW.sum((1, 2), keepdim=True)


def _fit_box(weights_BHW: Tensor, positions: Tensor) -> Box:
    marginals = torch.stack([weights_BHW.sum(1), weights_BHW.sum(2)], 1)
    mean_B2 = (marginals * positions).sum(2)
    deviation_B2 = (marginals * (positions - mean_B2[:, :, None]).square()).sum(2).sqrt()
    half_size_B2 = (_HALF_SIZE * deviation_B2).clamp(_MIN_HALF_SIZE, 1.0)
    half_size_B2 = half_size_B2.maximum(_MIN_ASPECT_RATIO * half_size_B2.amax(1, keepdim=True))
    center_B2 = torch.stack([mean_B2[:, 0], mean_B2[:, 1] - _HEADROOM * deviation_B2[:, 1]], 1)
    # A small box may overhang the frame's edge, and one as large as the frame is the frame.
    max_offset_B2 = 1 - half_size_B2.square()
    return Box(center_B2.clamp(-max_offset_B2, max_offset_B2), half_size_B2)
