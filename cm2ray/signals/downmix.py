"""Mixing any number of audio channels to one."""

import numpy as np


def downmix_channels(channels_CN: np.ndarray) -> np.ndarray:
    """The sum of all channels, at the level of the loudest one.

    The layout is ignored, because a recorder's microphones are no surround channels. A channel
    that would cancel the others is inverted, as a microphone with reversed polarity needs.
    """
    if len(channels_CN) == 1 or not np.isfinite(channels_CN).all():
        return channels_CN.sum(0)
    mix = np.zeros(channels_CN.shape[1])
    max_level = max_peak = 0.0
    for channel in channels_CN:
        # A constant offset says nothing about polarity or level.
        centered = channel - channel.mean(dtype=float)
        mix += centered if np.dot(mix, centered) >= 0 else -centered
        max_level = max(max_level, centered.std())
        max_peak = max(max_peak, np.abs(centered).max())
    if mix.std() > 0:
        mix *= min(max_level / mix.std(), max_peak / np.abs(mix).max())
    return mix.astype(np.float32)
