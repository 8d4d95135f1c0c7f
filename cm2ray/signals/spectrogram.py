"""Audio as a time series: the logarithm of its energy in bands of the mel scale.

Axes: N frames, F frequencies, C bands.
"""

from functools import cache

import numpy as np

from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.series import Channel

BANDS = tuple(Channel(f"band_{index}", "log energy") for index in range(40))
FRAME_RATE = 100

_FRAME_LENGTH = 400
_FFT_LENGTH = 512
_MIN_FREQUENCY = 50
# The mel scale is logarithmic in the frequency plus this many hertz.
_MEL_OFFSET = 700
# The energy 60 dB below a clip's peak, so that digital silence is no outlier.
_FLOOR_FRACTION = 1e-6
_FRAMES_PER_BLOCK = 4096


@cache
def _build_filters() -> np.ndarray:
    """``(F, C)`` triangles, each from the center of one neighbor to that of the other."""
    limits = _MIN_FREQUENCY + _MEL_OFFSET, SAMPLE_RATE / 2 + _MEL_OFFSET
    edges = np.geomspace(*limits, len(BANDS) + 2) - _MEL_OFFSET
    frequencies_F = np.fft.rfftfreq(_FFT_LENGTH, 1 / SAMPLE_RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(frequencies_F, corner, [0, 1, 0]) for corner in corners], 1)


def compute_spectrogram(samples: np.ndarray) -> np.ndarray:
    """``(N, C)`` from mono audio at ``SAMPLE_RATE``. Its mean is 0, whatever the gain."""
    padded = np.pad(samples - samples.mean(), _FRAME_LENGTH // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _FRAME_LENGTH)
    frames = frames[:: SAMPLE_RATE // FRAME_RATE]
    blocks = []
    for start in range(0, len(frames), _FRAMES_PER_BLOCK):
        block = frames[start : start + _FRAMES_PER_BLOCK] * np.hanning(_FRAME_LENGTH)
        blocks.append(np.abs(np.fft.rfft(block, _FFT_LENGTH)) ** 2 @ _build_filters())
    energy_NC = np.concatenate(blocks)
    floor = max(_FLOOR_FRACTION * energy_NC.max(), np.finfo(float).tiny)
    levels_NC = np.log(energy_NC + floor)
    return (levels_NC - levels_NC.mean()).astype(np.float32)
