"""Detecting clips without a signal: those of a covered, dead or frozen sensor."""

from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

import numpy as np

from cm2ray.signals.signal import IdleState
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip

# The limits are in pixel values, between means over the cells of a grid. The means remove noise.
_BLANK_GRID_SIZE = 8
_BLANK_RANGE = 8
_FROZEN_GRID_SIZE = 32
# H.264 changes a repeated frame by up to 3. Real people at rest changed by 4.5 within 4 frames.
_FROZEN_RANGE = 4
# A covered depth camera gives 0, which means no reading, apart from a few stray pixels.
_MIN_READING_FRACTION = 0.002
# Four steps of 16-bit audio cover the dither of a muted input.
_SILENT_RANGE = 4 / 2**15

_DESCRIPTIONS = {
    "blank": "its frames are blank",
    "frozen": "its frames do not change",
    "missing": "most of its samples are missing",
    "constant": "its values do not change",
    "silent": "its audio is silent",
}


class NoSignalError(UnreadableClipError):
    """A clip was read, but its sensor recorded nothing. The sensor counts as missing."""

    def format_note(self, modality: str) -> str:
        return f"{modality} is not used, because {self}."


@cache
def _build_cell_weights(pixel_count: int, cell_count: int) -> np.ndarray:
    """``(cells, pixels)``: the fraction of each cell that each pixel covers, along one axis."""
    edges = np.linspace(0, pixel_count, cell_count + 1)
    covered_fractions = (edges[:, None] - np.arange(pixel_count)).clip(0, 1)
    return (np.diff(covered_fractions, axis=0) * cell_count / pixel_count).astype(np.float32)


def _average_cells(frame: np.ndarray, grid_size: int) -> np.ndarray:
    """``(rows, columns, channels)`` of a square frame."""
    size = len(frame)
    weights = _build_cell_weights(size, min(grid_size, size))
    rows = weights @ frame.reshape(size, -1).astype(np.float32)
    return weights @ rows.reshape(len(rows), size, -1)


def _is_blank(frame: np.ndarray) -> bool:
    if frame.dtype == np.uint16 and np.count_nonzero(frame) < _MIN_READING_FRACTION * frame.size:
        return True
    cells = _average_cells(frame, _BLANK_GRID_SIZE)
    return bool(np.ptp(cells, axis=(0, 1)).max() <= _BLANK_RANGE)


def _classify_frames(frames: list[np.ndarray]) -> IdleState | None:
    if all(map(_is_blank, frames)):
        return "blank"
    cells = [_average_cells(frame, _FROZEN_GRID_SIZE) for frame in frames]
    if len(frames) > 1 and np.ptp(cells, axis=0).max() < _FROZEN_RANGE:
        return "frozen"
    return None


def find_idle_state(clip: StoredClip) -> IdleState | None:
    """``blank`` if no frame shows anything, ``frozen`` if all are the same, else ``None``."""
    # Two frames show that most clips are live, which saves decoding the others.
    if len(clip.frames) > 2:
        pair = clip._replace(frames=[clip.frames[0], clip.frames[len(clip.frames) // 2]])
        if _classify_frames(pair.decode_frames()) is None:
            return None
    return _classify_frames(clip.decode_frames())


def find_signal_error(
    state: IdleState | None, learned_states: Collection[str]
) -> NoSignalError | None:
    if state is None or state in learned_states:
        return None
    return NoSignalError(_DESCRIPTIONS[state])


def fit_idle_states(training_clips: Iterable[tuple[str, IdleState | None]]) -> list[IdleState]:
    """From each clip's label and state, the states that are normal for this sensor.

    A state is normal if at least half of a class's clips have it, as for an empty seat.
    """
    counts = Counter(training_clips)
    class_sizes = Counter(label for label, _ in counts.elements())
    return sorted(
        {state for (label, state), n in counts.items() if state and 2 * n >= class_sizes[label]}
    )


def is_silent(samples: np.ndarray) -> bool:
    """Whether audio holds one constant value, as from a muted or dead microphone."""
    return bool(np.ptp(samples) <= _SILENT_RANGE)
