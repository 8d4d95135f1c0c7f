"""Non-maximum suppression over consecutive windows, for files and streams."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class ScoredWindow(NamedTuple):
    """``probabilities_K`` is ``None`` if no sensor has a signal."""

    start: float
    end: float
    probabilities_K: np.ndarray | None


def _suppresses(other: ScoredWindow, probabilities_K: np.ndarray) -> bool:
    other_K = other.probabilities_K
    if other_K is None or other_K.argmax() == probabilities_K.argmax():
        return False
    return other_K.max() > probabilities_K.max()


class NonMaximumSuppressor:
    """Limits a window's probabilities to ``ceiling`` if a neighbor gives another class more.

    Its neighbors are the ``radius`` windows on each side.
    """

    def __init__(self, radius: int, ceiling: float) -> None:
        self._radius = radius
        self._ceiling = ceiling
        self._released: deque[ScoredWindow] = deque(maxlen=radius)
        self._pending: deque[ScoredWindow] = deque()

    def add_window(self, window: ScoredWindow) -> Iterator[ScoredWindow]:
        """Yield the window whose later neighbors are now known, if there is one."""
        self._pending.append(window)
        if len(self._pending) > self._radius:
            yield self._release_window()

    def flush_windows(self) -> Iterator[ScoredWindow]:
        while self._pending:
            yield self._release_window()

    def _release_window(self) -> ScoredWindow:
        window = self._pending.popleft()
        neighbors = [*self._released, *self._pending]
        self._released.append(window)
        probabilities_K = window.probabilities_K
        if probabilities_K is None or not any(
            _suppresses(other, probabilities_K) for other in neighbors
        ):
            return window
        return window._replace(probabilities_K=probabilities_K.clip(max=self._ceiling))
