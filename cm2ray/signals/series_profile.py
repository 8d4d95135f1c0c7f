"""What a time-series sensor learns about its channels from the training clips.

Axes: B clips, T steps, C channels, G groups of channels.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cm2ray.signals.channel_groups import find_vectors, group_channels
from cm2ray.signals.channel_scales import fit_channel_factors
from cm2ray.signals.series import Channel, describe_channel_mismatch, is_named_by_index
from cm2ray.signals.stored_series import StoredSeries

# A vector is steady if its magnitude varies less than this between clips, and if its mean over a
# typical clip makes up this fraction of it, as gravity does. It cannot vanish at rest.
_MAX_STEADY_RATIO = 4
_MIN_OFFSET_FRACTION = 0.5
# A clip's magnitude may lie this factor outside the training clips' range.
_MAGNITUDE_TOLERANCE = 3


class MagnitudeMismatch(NamedTuple):
    """``is_certain`` says that no movement explains it, so the unit must differ."""

    description: str
    is_certain: bool


def name_channels(actual: Sequence[Channel], expected: Sequence[Channel]) -> Sequence[Channel]:
    """Channels without names are taken in the order of ``expected``, if their counts agree."""
    is_positional = len(actual) == len(expected) and is_named_by_index(actual)
    return expected if is_positional else actual


def select_channels(clip: StoredSeries, channels: Sequence[Channel]) -> np.ndarray:
    """The clip's values for ``channels``, in that order. It must have all of them."""
    if clip.channels == channels:
        return clip.values
    indices = {
        name: index for index, (name, _) in enumerate(name_channels(clip.channels, channels))
    }
    return clip.values[..., [indices[channel.name] for channel in channels]]


def _measure_magnitudes(values: np.ndarray, channels: tuple[Channel, ...]) -> np.ndarray:
    """The root mean square of each group's length, from ``(..., T, 2, C)`` to ``(..., G)``."""
    squares = np.square(values, dtype=np.float64).sum(-2).mean(-2)
    sums = [squares[..., group].sum(-1) for group in map(list, group_channels(channels))]
    return np.sqrt(np.stack(sums, -1))


def _fill_gaps(values: np.ndarray, means_C: ArrayLike) -> np.ndarray:
    """``values`` is ``(..., 2, C)``. A channel without readings rests at its mean."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values.copy()
    return np.where(is_missing, np.array([means_C, np.zeros_like(means_C)], np.float32), values)


@dataclass(frozen=True)
class SeriesProfile:
    """``means`` stand in for a channel without readings.

    ``magnitudes`` has the lowest and the highest that training saw for each of ``group_channels``,
    and ``offsets`` has the median length of its mean over a clip, as a fraction of the magnitude.
    The factors are those of ``fit_channel_factors``.
    """

    channels: tuple[Channel, ...]
    means: tuple[float, ...]
    magnitudes: tuple[tuple[float, float], ...]
    offsets: tuple[float, ...]
    level_factors: tuple[float, ...]
    change_factors: tuple[float, ...]

    @classmethod
    def from_clips(cls, clips: Sequence[StoredSeries]) -> SeriesProfile:
        """It has the channels that all ``clips`` have, in their most common order."""
        layouts = Counter(clip.channels for clip in clips)
        [(commonest, _)] = layouts.most_common(1)
        names = [{name for name, _ in name_channels(layout, commonest)} for layout in layouts]
        shared_names = set.intersection(*names)
        channels = tuple(channel for channel in commonest if channel.name in shared_names)
        values = np.stack([select_channels(clip, channels) for clip in clips])
        means_C = np.ma.masked_invalid(values[:, :, 0]).mean((0, 1), np.float64).filled(0)
        magnitudes_BG = np.ma.masked_invalid(_measure_magnitudes(values, channels))
        ranges_G2 = np.ma.stack([magnitudes_BG.min(0), magnitudes_BG.max(0)], 1).filled(0)
        clip_means = values.mean(1, keepdims=True) * np.array([[1], [0]])
        offsets_G = np.ma.median(_measure_magnitudes(clip_means, channels) / magnitudes_BG, axis=0)
        level_factors, change_factors = fit_channel_factors(_fill_gaps(values, means_C), channels)
        return cls(
            channels,
            tuple(means_C.tolist()),
            tuple(map(tuple, ranges_G2.tolist())),
            tuple(offsets_G.filled(0).tolist()),
            tuple(level_factors.tolist()),
            tuple(change_factors.tolist()),
        )

    def describe_channel_mismatch(self, clip: StoredSeries) -> str:
        return describe_channel_mismatch(name_channels(clip.channels, self.channels), self.channels)

    def find_magnitude_mismatch(self, clip: StoredSeries) -> MagnitudeMismatch | None:
        """Most files do not state their unit, but another unit changes the size of all values."""
        magnitudes_G = _measure_magnitudes(select_channels(clip, self.channels), self.channels)
        vectors = find_vectors(self.channels)
        mismatches = []
        for index, group in enumerate(group_channels(self.channels)):
            magnitude = magnitudes_G[index]
            low, high = self.magnitudes[index]
            is_too_low = 0 < magnitude < low / _MAGNITUDE_TOLERANCE
            if not (is_too_low or magnitude > high * _MAGNITUDE_TOLERANCE > 0):
                continue
            names = ", ".join(self.channels[member].name for member in group)
            description = (
                f"the magnitude of {names} is {magnitude:.3g}, but it was {low:.3g} to {high:.3g} "
                "in the training clips. Check that the unit is the same"
            )
            has_offset = group in vectors and self.offsets[index] >= _MIN_OFFSET_FRACTION
            is_steady = has_offset and high <= _MAX_STEADY_RATIO * low
            mismatches.append(MagnitudeMismatch(description, is_steady))
        return max(mismatches, key=lambda mismatch: mismatch.is_certain, default=None)

    def arrange_values(self, clip: StoredSeries) -> np.ndarray:
        """The clip's values in the order of ``channels``, with no NaN."""
        return _fill_gaps(select_channels(clip, self.channels), self.means)
