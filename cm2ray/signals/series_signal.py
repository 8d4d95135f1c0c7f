"""The signal of a sensor that writes a table of channels, such as a wristband or a tracker."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import TypeAdapter

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.signals.channel_names import parse_channel
from cm2ray.signals.durations import read_duration
from cm2ray.signals.recordings import Recording
from cm2ray.signals.resampling import resample_series
from cm2ray.signals.series import Channel, Series, describe_channel_mismatch
from cm2ray.signals.series_profile import SeriesProfile, name_channels
from cm2ray.signals.series_reading import (
    convert_series_array,
    read_series,
)
from cm2ray.signals.settings import Augmentation
from cm2ray.signals.signal import IdleState, Sampling, SpanClips, StreamWindow
from cm2ray.signals.spans import Span, UnreadableClipError
from cm2ray.signals.stored_series import StoredSeries

_STORE_VERSION = 1
_MIN_COVERAGE = 0.5


@dataclass(frozen=True)
class ResampledSignal:
    """The part of ``Signal`` that tables and audio share. A clip has ``steps`` rows of channels.

    The network augments these clips itself, a batch at a time.
    """

    steps: int
    profile: SeriesProfile | None = None
    kind: Literal["series", "audio"] = "series"

    @property
    def store_key(self) -> str:
        return storage.compute_digest([_STORE_VERSION, self.kind, self.steps])

    @property
    def phase_count(self) -> int:
        return 1

    @property
    def fitted_profile(self) -> SeriesProfile:
        assert self.profile, "the normalization is not fitted"
        return self.profile

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.steps, 2, len(self.fitted_profile.channels)

    @property
    def input_dtype(self) -> np.dtype:
        return np.dtype(np.float32)

    @property
    def normalization(self) -> dict[str, Any] | None:
        return asdict(self.profile) if self.profile else None

    def get_metadata_fields(self) -> dict[str, Any]:
        return {"series": self}

    def parse_clip(self, content: bytes) -> StoredSeries:
        return StoredSeries.from_bytes(content)

    def fit_normalization(self, clips: Sequence[StoredSeries]) -> Self:
        return replace(self, profile=SeriesProfile.from_clips(clips))

    def with_normalization(self, normalization: Any) -> Self:
        return replace(self, profile=TypeAdapter(SeriesProfile).validate_python(normalization))

    def describe_normalization(self) -> str:
        return f"{len(self.fitted_profile.channels)} channels"

    def get_encoding(self, clip: StoredSeries) -> tuple[Channel, ...]:
        return clip.channels

    def describe_encoding_mismatch(
        self, sensor: str, actual: Sequence[Channel], expected: Sequence[Channel]
    ) -> str:
        return describe_channel_mismatch(name_channels(actual, expected), expected)

    def preprocess_clip(
        self,
        clip: StoredSeries,
        augmentation: Augmentation | None = None,
        rng: np.random.Generator | None = None,
    ) -> np.ndarray:
        return self.fitted_profile.arrange_values(clip)

    def build_graph_input(self, clip: StoredSeries) -> np.ndarray:
        return self.preprocess_clip(clip)

    def reduce_inputs(self, inputs: np.ndarray) -> np.ndarray:
        return inputs[:, 0] * self.fitted_profile.change_factors

    def draw_inputs(self, inputs: np.ndarray, tile_count: int, tile_size: int) -> np.ndarray:
        from cm2ray.signals.curves import draw_curves

        return draw_curves(inputs[:, 0], tile_count * tile_size, tile_size)


@dataclass(frozen=True)
class SeriesSignal(ResampledSignal):
    """A ``Signal``."""

    kind: Literal["series"] = "series"

    def read_clips(
        self, recording: Recording, spans: set[Span], sampling: Sampling
    ) -> Iterator[SpanClips[StoredSeries]]:
        """One sample sees the entire clip, so ``sampling`` makes no difference."""
        for span, series in read_series(recording, spans):
            if isinstance(series, UnreadableClipError):
                yield span, series
            else:
                yield span, [resample_series(series, self.steps)]

    def read_duration(self, recording: Recording) -> float | None:
        return read_duration(recording, "series")

    def convert_array(self, array: np.ndarray, sample_rate: float | None = None) -> StoredSeries:
        series = convert_series_array(array, sample_rate)
        channel_count = len(self.fitted_profile.channels)
        if not array.dtype.names and len(series.channels) != channel_count:
            raise UserError(
                f"the array is {array.shape}; give (samples, {channel_count}), with the channels "
                f"{self._list_channel_names()}"
            )
        return resample_series(series, self.steps)

    def create_frame_encoder(self, sample_rate: float | None) -> Callable[[Any], np.ndarray]:
        return self._convert_sample

    def build_clip(self, window: StreamWindow) -> StoredSeries:
        channels = self.fitted_profile.channels
        values = np.stack(window.frames)
        series = Series(channels, window.timestamps, values, window.start, window.seconds)
        return resample_series(series, self.steps)

    def validate_clip(self, clip: StoredSeries) -> None:
        if description := self.fitted_profile.describe_channel_mismatch(clip):
            raise UserError(description)
        mismatch = self.fitted_profile.find_magnitude_mismatch(clip)
        if mismatch and mismatch.is_certain:
            raise UserError(mismatch.description)

    def describe_anomaly(self, clip: StoredSeries) -> str:
        mismatch = self.fitted_profile.find_magnitude_mismatch(clip)
        return mismatch.description if mismatch else ""

    def find_idle_state(self, clip: StoredSeries) -> IdleState | None:
        if clip.coverage < _MIN_COVERAGE:
            return "missing"
        has_change = (np.ptp(clip.values[:, 0], axis=0) > 0).any() or (clip.values[:, 1] > 0).any()
        return None if has_change else "constant"

    def _list_channel_names(self) -> str:
        return ", ".join(channel.name for channel in self.fitted_profile.channels)

    def _convert_sample(self, sample: Any) -> np.ndarray:
        """One number for each channel, from a mapping by name or a sequence in order."""
        channels = self.fitted_profile.channels
        if isinstance(sample, Mapping):
            named_channels = [parse_channel(str(header)) for header in sample]
            if description := describe_channel_mismatch(named_channels, channels):
                raise UserError(description)
            names = (channel.name for channel in named_channels)
            values_by_name = dict(zip(names, sample.values(), strict=True))
            sample = [values_by_name[channel.name] for channel in channels]
        try:
            values = np.array(sample, np.float32).reshape(len(channels))
        except TypeError, ValueError:
            raise UserError(
                f"give one sample: a number for each of {self._list_channel_names()}"
            ) from None
        return np.where(np.isfinite(values), values, np.nan)
