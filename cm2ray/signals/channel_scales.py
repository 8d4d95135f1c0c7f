"""The scales that bring a time series' channels to a similar size.

Standardizing each channel alone would amplify the jitter of one that hardly moves, such as a hip
beside a hand. So channels that seem to have one unit share one scale.

Axes: B clips, T steps, C channels.
"""

import numpy as np

from cm2ray.signals.channel_groups import group_channels
from cm2ray.signals.series import Channel

# Groups of channels share a scale if each is within this factor of the next larger one.
_MAX_NEIGHBOR_RATIO = 2.5
# A shared scale exceeds a group's own by no more than this factor.
_MAX_ATTENUATION = 10


def _share_scales(variances_C: np.ndarray, channels: tuple[Channel, ...]) -> np.ndarray:
    group_scales_C = np.zeros(len(channels))
    indices_by_unit: dict[str, list[int]] = {}
    for group in map(list, group_channels(channels)):
        group_scales_C[group] = np.sqrt(variances_C[group].mean())
        indices_by_unit.setdefault(channels[group[0]].unit, []).extend(group)
    shared_scales_C = np.zeros(len(channels))
    for unit, indices in indices_by_unit.items():
        ordered = np.array(sorted(indices, key=group_scales_C.__getitem__))
        scales = group_scales_C[ordered]
        is_jump = scales[1:] > _MAX_NEIGHBOR_RATIO * scales[:-1]
        # A stated unit needs no guess.
        for cluster in [ordered] if unit else np.split(ordered, np.flatnonzero(is_jump) + 1):
            shared_scales_C[cluster] = np.sqrt(variances_C[cluster].mean())
    return np.minimum(shared_scales_C, _MAX_ATTENUATION * group_scales_C)


def fit_channel_factors(inputs: np.ndarray, channels: tuple[Channel, ...]) -> np.ndarray:
    """``(2, C)``: the factors for a clip's mean, and for the changes within a clip.

    ``inputs`` is ``(B, T, 2, C)``. A channel that never changes gets 0.
    """
    means_BTC = inputs[:, :, 0].astype(np.float64)
    fast_variances_C = np.square(inputs[:, :, 1], dtype=np.float64).mean((0, 1))
    change_variances_C = means_BTC.var(1).mean(0) + fast_variances_C
    total_variances_C = means_BTC.var((0, 1)) + fast_variances_C
    level_scales_C = _share_scales(total_variances_C, channels)
    scales = np.stack([level_scales_C, _share_scales(change_variances_C, channels)])
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
