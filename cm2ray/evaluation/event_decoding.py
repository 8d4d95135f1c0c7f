"""From the class probabilities of consecutive windows to events. Files and streams share it.

Axes: K classes, S states. The states are the classes, and then one for no event.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cm2ray.data.timing import BACKGROUND, MAX_WINDOWS
from cm2ray.evaluation.segments import Segment
from cm2ray.evaluation.viterbi import ViterbiSearch
from cm2ray.evaluation.window_suppression import NonMaximumSuppressor, ScoredWindow

# No window rules a class out by more than this probability.
_MIN_PROBABILITY = 1e-3
# A file's decided steps are collected this many at a time.
_DECISION_INTERVAL = 256


@dataclass(frozen=True)
class DecoderSettings:
    """``switch_cost`` is in nats, on a scale where each window's length of time counts once.

    There is no event where no class beats ``threshold``, or the background class's probability
    times ``background_weight``. ``transition_weight`` scales the model's transition costs. An event
    extends into the time around it by ``margin``. A window within ``exclusion`` of a more
    confident one of another class votes for no event. Both are fractions of the window.
    """

    switch_cost: float = 1.0
    threshold: float = 0.0
    background_weight: float = 1.0
    transition_weight: float = 0.5
    margin: float = 0.0
    exclusion: float = 0.0


class _DecidedWindow(NamedTuple):
    window: ScoredWindow
    log_likelihoods_S: np.ndarray
    state: int = -1


@dataclass(frozen=True)
class EventModel:
    """Windows last ``window`` seconds, and are ``step`` apart.

    ``temperature`` turns their raw scores into probabilities. ``transition_costs`` is ``(S, S)``.
    """

    classes: Sequence[str]
    window: float
    step: float
    temperature: float
    settings: DecoderSettings
    transition_costs: np.ndarray | None = None

    def decode_events(self, windows: Iterable[ScoredWindow]) -> list[Segment]:
        """The events of an entire recording."""
        decoder = EventDecoder(self)
        for index, window in enumerate(windows, start=1):
            decoder.add_window(window)
            if index % _DECISION_INTERVAL == 0:
                decoder.decide_windows()
        decoder.finish()
        return decoder.take_events()


class EventDecoder:
    """A window is decided at the latest after ``max_delay`` seconds of further windows."""

    def __init__(self, model: EventModel, max_delay: float = math.inf) -> None:
        self._model = model
        self._idle_state = len(model.classes)
        self._background_index = None
        if BACKGROUND in model.classes:
            self._background_index = model.classes.index(BACKGROUND)
        self._radius = round(model.settings.exclusion * model.window / model.step)
        self._max_lag = max_delay / model.step - self._radius
        self._open_windows: deque[_DecidedWindow] = deque()
        self._latest_end = math.inf
        self._previous_end = -math.inf
        self._events: deque[Segment] = deque(maxlen=MAX_WINDOWS)
        self._start_sequence()

    def add_window(self, window: ScoredWindow) -> None:
        """A jump in time of more than a window ends the sequence, and any event with it."""
        if window.start > self._latest_end:
            self.finish()
        self._latest_end = window.end
        self._add_steps(self._suppressor.add_window(window))

    def decide_windows(self, is_final: bool = False) -> None:
        for state in self._search.take_decided_states(is_final):
            self._extend_event(self._open_windows.popleft()._replace(state=state))

    def finish(self) -> None:
        self._add_steps(self._suppressor.flush_windows())
        self.decide_windows(is_final=True)
        if self._last:
            self._close_event(self._last, self._last.window.end)
        self._start_sequence()

    def take_events(self) -> list[Segment]:
        """The events that have ended since the last call."""
        events = list(self._events)
        self._events.clear()
        return events

    def get_open_event(self) -> Segment | None:
        """The event that has begun and not ended, up to the middle of its last decided window."""
        if self._last is None:
            return None
        return self._build_event(self._last, (self._last.window.start + self._last.window.end) / 2)

    def _start_sequence(self) -> None:
        settings, costs = self._model.settings, self._model.transition_costs
        if costs is not None:
            costs = settings.transition_weight * costs
        self._search = ViterbiSearch(settings.switch_cost, costs, self._max_lag)
        self._suppressor = NonMaximumSuppressor(self._radius, settings.threshold / 2)
        self._last: _DecidedWindow | None = None
        self._open_event(0)

    def _add_steps(self, windows: Iterable[ScoredWindow]) -> None:
        for window in windows:
            log_likelihoods_S = self._compute_log_likelihoods(window.probabilities_K)
            self._search.add_step(log_likelihoods_S * self._model.step / self._model.window)
            self._open_windows.append(_DecidedWindow(window, log_likelihoods_S))

    def _compute_log_likelihoods(self, probabilities_K: np.ndarray | None) -> np.ndarray:
        settings = self._model.settings
        likelihoods_S = np.zeros(self._idle_state + 1)
        if probabilities_K is None:
            likelihoods_S[-1] = 1
        else:
            likelihoods_S[:-1] = probabilities_K
            likelihoods_S[-1] = settings.threshold
        log_likelihoods_S = np.log(likelihoods_S.clip(min=_MIN_PROBABILITY))
        if self._background_index is not None:
            background = log_likelihoods_S[self._background_index]
            background += math.log(settings.background_weight)
            log_likelihoods_S[-1] = max(log_likelihoods_S[-1], background)
            log_likelihoods_S[self._background_index] = -math.inf
        return log_likelihoods_S

    def _extend_event(self, current: _DecidedWindow) -> None:
        last = self._last
        if last is None:
            # After `finish`, a window may overlap the last event, unless the clock was reset.
            if not current.window.start < self._previous_end < current.window.end:
                self._previous_end = current.window.start
            self._open_event(current.window.start)
        elif current.state != last.state:
            boundary = _locate_boundary(last, current)
            margin = self._model.settings.margin * self._model.window
            self._close_event(last, boundary + margin * (current.state == self._idle_state))
            self._open_event(boundary - margin * (last.state == self._idle_state))
        self._confidence_sum += math.exp(current.log_likelihoods_S[current.state])
        self._window_count += 1
        self._last = current

    def _open_event(self, start: float) -> None:
        self._event_start = start
        self._confidence_sum = 0.0
        self._window_count = 0

    def _close_event(self, last: _DecidedWindow, end: float) -> None:
        if event := self._build_event(last, end):
            self._events.append(event)
            self._previous_end = event.end

    def _build_event(self, last: _DecidedWindow, end: float) -> Segment | None:
        # Adding 0 turns -0.0 into 0.0.
        start = round(max(self._event_start, self._previous_end), 3) + 0.0
        end = round(end, 3)
        if last.state == self._idle_state or end <= start:
            return None
        confidence = round(self._confidence_sum / self._window_count, 4)
        return Segment(start, end, self._model.classes[last.state], confidence)


def _locate_boundary(before: _DecidedWindow, after: _DecidedWindow) -> float:
    """The time between the windows' middles at which the two states are equally likely."""
    states = [before.state, after.state]
    lead_before = max(-np.diff(before.log_likelihoods_S[states]).item(), 1e-9)
    lead_after = max(np.diff(after.log_likelihoods_S[states]).item(), 1e-9)
    middle_before = (before.window.start + before.window.end) / 2
    middle_after = (after.window.start + after.window.end) / 2
    fraction = lead_before / (lead_before + lead_after)
    return middle_before + fraction * (middle_after - middle_before)
