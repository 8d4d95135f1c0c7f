"""The signal of a microphone: an audio file, or a video's audio track."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from cm2ray.errors import UserError
from cm2ray.signals.audio import read_audio
from cm2ray.signals.audio_decoding import SAMPLE_RATE, resample_samples
from cm2ray.signals.downmix import downmix_channels
from cm2ray.signals.durations import read_duration
from cm2ray.signals.liveness import is_silent
from cm2ray.signals.recordings import Recording
from cm2ray.signals.resampling import resample_series
from cm2ray.signals.series import Series
from cm2ray.signals.series_signal import ResampledSignal
from cm2ray.signals.signal import IdleState, Sampling, SpanClips, StreamWindow
from cm2ray.signals.spans import MAX_CLIP_SECONDS, Span, UnreadableClipError
from cm2ray.signals.spectrogram import BANDS, FRAME_RATE, compute_spectrogram
from cm2ray.signals.stored_series import StoredSeries

_MAX_CHANNELS = 64
_SAMPLE_RATE_RANGE = (1000, 768_000)


@dataclass(frozen=True)
class AudioSignal(ResampledSignal):
    """A ``Signal``, whose channels are the bands of a spectrogram."""

    kind: Literal["audio"] = "audio"

    def read_clips(
        self, recording: Recording, spans: set[Span], sampling: Sampling
    ) -> Iterator[SpanClips[StoredSeries]]:
        for span, samples in read_audio(recording, spans):
            if samples is None:
                yield span, UnreadableClipError("it has no audio track")
            elif isinstance(samples, UnreadableClipError):
                yield span, samples
            else:
                yield span, [self._convert_samples(samples, SAMPLE_RATE)]

    def read_duration(self, recording: Recording) -> float | None:
        return read_duration(recording, "audio")

    def convert_array(self, array: np.ndarray, sample_rate: float | None = None) -> StoredSeries:
        samples, sample_rate = _convert_block(sample_rate, array)
        if len(samples) > MAX_CLIP_SECONDS * sample_rate:
            raise UserError(f"the audio is longer than {MAX_CLIP_SECONDS} s")
        return self._convert_samples(samples, sample_rate)

    def create_frame_encoder(self, sample_rate: float | None) -> Callable[[Any], Any]:
        return partial(_convert_block, sample_rate)

    def build_clip(self, window: StreamWindow) -> StoredSeries:
        """Blocks are joined end to end, because their timestamps are less exact than samples."""
        blocks, sample_rates = zip(*window.frames, strict=True)
        return self._convert_samples(np.concatenate(blocks), sample_rates[0])

    def validate_clip(self, clip: StoredSeries) -> None:
        """Any audio is resampled to the same bands, at the same level."""

    def describe_anomaly(self, clip: StoredSeries) -> str:
        return ""

    def find_idle_state(self, clip: StoredSeries) -> IdleState | None:
        return None if clip.coverage else "silent"

    def _convert_samples(self, samples: np.ndarray, sample_rate: int) -> StoredSeries:
        if sample_rate != SAMPLE_RATE:
            samples = resample_samples(samples, sample_rate)
        levels = compute_spectrogram(samples)
        timestamps = np.arange(len(levels)) / FRAME_RATE
        series = Series(BANDS, timestamps, levels, 0, len(samples) / SAMPLE_RATE)
        clip = resample_series(series, self.steps)
        return clip._replace(coverage=0 if is_silent(samples) else 1)


def _convert_block(sample_rate: float | None, block: Any) -> tuple[np.ndarray, int]:
    """Mono float32 samples and their rate, from ``(samples,)`` or ``(samples, channels)``."""
    low, high = _SAMPLE_RATE_RANGE
    if sample_rate is None or not low <= sample_rate <= high:
        raise UserError(
            f"audio in an array needs the sensor's sample rate, from {low} to {high}, such as "
            "mic_sample_rate=48000 for the sensor mic"
        )
    if not isinstance(block, np.ndarray):
        raise UserError(f"give a NumPy array, not {type(block).__name__}")
    has_valid_shape = block.ndim == 1 or (block.ndim == 2 and block.shape[1] <= _MAX_CHANNELS)
    if not (has_valid_shape and block.size and block.dtype.kind in "if"):
        raise UserError(
            f"the array is {block.dtype} {block.shape}; give (samples,) or (samples, channels), "
            "as floats or signed integers"
        )
    if not np.isfinite(block).all():
        raise UserError("the array has values that are not finite")
    samples_CN = block.reshape(len(block), -1).T.astype(np.float32)
    if block.dtype.kind == "i":
        samples_CN /= np.iinfo(block.dtype).max
    return downmix_channels(samples_CN), round(sample_rate)
