"""High dynamic range frames as a player shows them on a standard display.

The transfer functions are those of ITU-R BT.2100, and the reference white is BT.2408's. FFmpeg's
scaler can do the same, but takes 3 s for each file to build its table.
"""

from functools import cache

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

_REFERENCE_WHITE_NITS = 203
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_DISPLAY_GAMMA = 2.4
# Light up to this fraction of the reference white is unchanged. Brighter light is compressed.
_KNEE = 0.5
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    np.float32,
)


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


@cache
def _build_light_table(is_hlg: bool) -> np.ndarray:
    """The linear light of each 16-bit code, from 0 to 1."""
    signal = np.linspace(0, 1, 2**16)
    if is_hlg:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        light = ratio ** (8192 / 1305)
    return light.astype(np.float32)


def map_tones(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """uint8 BT.709 RGB from the uint16 RGB ``pixels`` of the HDR ``frame``."""
    is_hlg = frame.color_trc == ColorTrc.ARIB_STD_B67
    light = _build_light_table(is_hlg).take(pixels)
    if is_hlg:
        luminance = light @ _BT2020_LUMINANCE
        light *= luminance[..., None] ** (_HLG_SYSTEM_GAMMA - 1)
    light *= (_HLG_PEAK_NITS if is_hlg else _PQ_PEAK_NITS) / _REFERENCE_WHITE_NITS
    if frame.color_primaries != ColorPrimaries.BT709:
        light = (light @ _BT2020_TO_BT709.T).clip(0, None)
    # One gain for the three channels keeps the hue.
    peak = light.max(axis=2, keepdims=True).clip(_KNEE, None)
    excess = (peak - _KNEE) / (1 - _KNEE)
    light *= (_KNEE + (1 - _KNEE) * excess / (1 + excess)) / peak
    return (255 * light ** (1 / _DISPLAY_GAMMA)).round().astype(np.uint8)
