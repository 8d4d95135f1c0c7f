"""CM3T's side modalities that are NumPy arrays of features."""

import numpy as np

from cm2ray.data.side_alignment import SideRange
from cm2ray.signals.series_arrays import open_array
from cm2ray.signals.spans import Timeline, UnreadableClipError, select_middle

MAX_ARRAY_WIDTH = 16_384


def open_side_array(path: str) -> np.ndarray:
    try:
        return open_array(path)
    except UnreadableClipError:
        raise UnreadableClipError(
            "it is no .npy file of numbers and no table. If it is audio, flow or text, set "
            "sides.NAME.kind"
        ) from None


def _validate_array(array: np.ndarray) -> None:
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.size:
        raise UnreadableClipError(
            f"the array is {array.dtype} {array.shape}; give numbers as (steps, features)"
        )
    if array.shape[1] > MAX_ARRAY_WIDTH:
        raise UnreadableClipError(
            f"it has {array.shape[1]} features; the limit is {MAX_ARRAY_WIDTH}"
        )


class SideArray:
    """``(steps, features)`` with ``fps`` rows a second. All of its clips share one timeline."""

    def __init__(self, array: np.ndarray, fps: float | None) -> None:
        _validate_array(array)
        self._array = array
        self._timeline = Timeline.from_frame_rate(len(array), fps)

    def read_range(self, side_range: SideRange) -> np.ndarray:
        if side_range.span.unit == "seconds" and not self._timeline.timed:
            raise UnreadableClipError(
                "an array has no timestamps: add a NAME_fps column with its rows a second, or "
                "NAME_start_frame with 0 if the entire array is this clip's"
            )
        rows = select_middle(self._timeline.locate(side_range.span), side_range.fraction)
        values = np.array(self._array[rows.start : rows.stop], np.float32)
        if not np.isfinite(values).all():
            raise UnreadableClipError("it holds NaN or infinity")
        return values
