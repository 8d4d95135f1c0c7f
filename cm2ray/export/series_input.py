"""The input of an exported graph for a time series or audio: a clip's resampled channels."""

from typing import Any

import numpy as np
from torch import nn

from cm2ray.signals.series_signal import ResampledSignal
from cm2ray.signals.stored_series import StoredSeries


class SeriesInput:
    """A ``GraphInput``."""

    name = "series"

    def __init__(self, signal: ResampledSignal) -> None:
        self._signal = signal

    def build_preprocessing(self) -> nn.Module:
        return nn.Identity()

    def generate_clip(self, rng: np.random.Generator) -> StoredSeries:
        profile = self._signal.fitted_profile
        noise = rng.standard_normal(self._signal.input_shape)
        size = max(high for _, high in profile.magnitudes) / 10
        means = profile.means + size * noise[:, 0].cumsum(0) / self._signal.steps**0.5
        values = np.stack([means, size * np.abs(noise[:, 1]) / 10], 1).astype(np.float32)
        return StoredSeries(values, profile.channels)

    def describe(self) -> dict[str, Any]:
        profile = self._signal.fitted_profile
        return {
            "kind": self._signal.kind,
            "steps": self._signal.steps,
            "channels": [channel.name for channel in profile.channels],
            "units": [channel.unit for channel in profile.channels],
            "means": profile.means,
        }
