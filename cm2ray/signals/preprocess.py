"""From stored frames to an encoder's input: one path for training, evaluation and prediction."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cm2ray.errors import UserError
from cm2ray.signals.settings import Augmentation
from cm2ray.signals.stored_clip import StoredClip

ValueRange = tuple[int, int]

# The lowest reading stays visibly apart from 0, which means no reading.
_MIN_GRAY_LEVEL = 48
_MAX_ASPECT_RATIO = 1.15


class View(NamedTuple):
    """A crop, as fractions of the stored frame, a gain and a flip. The default changes nothing."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0
    gain: float = 1.0
    flip: bool = False

    def get_crop_box(self, size: int) -> tuple[int, int, int, int]:
        """The crop's top, left, height and width in a frame of ``size`` pixels."""
        top = round(self.top * size)
        left = round(self.left * size)
        height = max(round(self.height * size), 1)
        width = max(round(self.width * size), 1)
        return top, left, min(height, size - top), min(width, size - left)


def sample_view(settings: Augmentation, rng: np.random.Generator) -> View:
    area = rng.uniform(settings.min_area, 1)
    max_log_ratio = min(math.log(_MAX_ASPECT_RATIO), math.log(1 / area))
    aspect_ratio = math.exp(rng.uniform(-max_log_ratio, max_log_ratio))
    width = math.sqrt(area * aspect_ratio)
    height = math.sqrt(area / aspect_ratio)
    return View(
        left=rng.random() * (1 - width),
        top=rng.random() * (1 - height),
        width=width,
        height=height,
        gain=1 + rng.uniform(-settings.brightness, settings.brightness),
        flip=settings.flip and rng.random() < 0.5,
    )


def fit_value_range(clips: Iterable[StoredClip]) -> ValueRange:
    """The range of a 16-bit sensor's readings, without zeros and outliers.

    The ends are rounded outward to about a sixteenth of the range. Other training clips from the
    same sensor then tend to give the same range, so that stored features are reused.
    """
    counts = np.zeros(2**16, np.int64)
    for clip in clips:
        counts += np.bincount(np.ravel(clip.decode_frames()), minlength=len(counts))
    counts[0] = 0
    if not counts.any():
        return 0, len(counts) - 1
    cumulative_fractions = np.cumsum(counts) / counts.sum()
    low, high = map(int, np.searchsorted(cumulative_fractions, [0.001, 0.999]))
    step = 2 ** max((high - low).bit_length() - 4, 0)
    return low // step * step, (high // step + 1) * step


@lru_cache(maxsize=16)
def build_gray_levels(value_range: ValueRange) -> np.ndarray:
    """The 8-bit level of each 16-bit value."""
    levels = np.interp(np.arange(2**16), value_range, (_MIN_GRAY_LEVEL, 255))
    levels[0] = 0
    return levels.round().astype(np.uint8)


def describe_bit_depth_mismatch(sensor: str, is_16_bit: bool) -> str:
    actual_bits, expected_bits = (16, 8) if is_16_bit else (8, 16)
    return f"it has {actual_bits}-bit frames, but the other {sensor} clips are {expected_bits}-bit"


def require_bit_depth(clip: StoredClip, value_range: ValueRange | None) -> None:
    if clip.is_16_bit != (value_range is not None):
        actual_bits, expected_bits = (16, 8) if clip.is_16_bit else (8, 16)
        raise UserError(
            f"it has {actual_bits}-bit frames, but the sensor's are {expected_bits}-bit"
        )


def preprocess_frames(
    clip: StoredClip, size: int, value_range: ValueRange | None, view: View | None = None
) -> np.ndarray:
    """The clip as uint8 RGB of shape ``(frames, size, size, 3)``."""
    import cv2

    require_bit_depth(clip, value_range)
    # The exact method gives the same pixels on every processor, and in an exported model.
    interpolation = cv2.INTER_LINEAR if view else cv2.INTER_LINEAR_EXACT
    view = view or View()
    top, left, height, width = view.get_crop_box(clip.size)
    result = np.empty((len(clip.frames), size, size, 3), np.uint8)
    for target, frame in zip(result, clip.decode_frames(), strict=True):
        crop = frame[top : top + height, left : left + width]
        if value_range is None:
            cv2.resize(crop, (size, size), dst=target, interpolation=interpolation)
        else:
            levels = build_gray_levels(value_range).take(crop)
            gray = cv2.resize(levels, (size, size), interpolation=interpolation)
            cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB, dst=target)
        if view.gain != 1:
            cv2.convertScaleAbs(target, dst=target, alpha=view.gain)
        if view.flip:
            cv2.flip(target, 1, dst=target)
    return result
