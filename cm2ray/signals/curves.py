"""Drawing the channels of a time series as curves."""

import cv2
import numpy as np

_MAX_CURVES = 12
_MARGIN_PIXELS = 3
_BACKGROUND_GRAY = 245
# OpenCV takes coordinates with this many fractional bits.
_SUBPIXEL_BITS = 4
# Okabe and Ito's palette, which color-blind readers can distinguish.
_COLORS = ((0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 86, 86))


def _reduce_steps(values: np.ndarray, width: int) -> np.ndarray:
    """Keep the minimum and the maximum of each pixel column, so that no peak is lost."""
    if len(values) <= 2 * width:
        return values
    starts = np.arange(width) * len(values) // width
    extremes = [np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]
    return np.stack(extremes, axis=1).reshape(2 * width, -1)


def _draw_curve(image: np.ndarray, values: np.ndarray, color: tuple[int, int, int]) -> None:
    height, width, _ = image.shape
    indices = np.flatnonzero(np.isfinite(values))
    if not len(indices):
        return
    finite_values = values[indices]
    extent = np.ptp(finite_values) or 1
    middle = (finite_values.max() + finite_values.min()) / 2
    x = indices * (width - 1) / max(len(values) - 1, 1)
    y = (height - 1) / 2 - (finite_values - middle) / extent * (height - 1 - 2 * _MARGIN_PIXELS)
    points = np.round(np.column_stack([x, y]) * 2**_SUBPIXEL_BITS).astype(np.int32)
    segments = np.split(points, np.flatnonzero(np.diff(indices) > 1) + 1)
    # A segment of one point is drawn only if the point is repeated.
    segments = [np.vstack([segment, segment[-1:]]) for segment in segments]
    cv2.polylines(image, segments, False, color, 1, cv2.LINE_AA, _SUBPIXEL_BITS)


def draw_curves(values: np.ndarray, width: int, height: int) -> np.ndarray:
    """uint8 RGB ``(height, width, 3)`` from ``(steps, channels)``. NaN leaves a gap.

    Each channel is scaled to the image's height. Of many channels, those with the largest range
    are drawn.
    """
    image = np.full((height, width, 3), _BACKGROUND_GRAY, np.uint8)
    if not values.size:
        return image
    values = _reduce_steps(values, width).astype(np.float64)
    extents = np.nan_to_num(np.fmax.reduce(values) - np.fmin.reduce(values))
    for index in sorted(np.argsort(-extents, kind="stable")[:_MAX_CURVES]):
        _draw_curve(image, values[:, index], _COLORS[index % len(_COLORS)])
    return image
