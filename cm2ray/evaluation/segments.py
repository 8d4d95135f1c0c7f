"""Sliding windows over a recording, and merging their predictions into labelled segments."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from cm2ray.data.timing import STEPS_PER_WINDOW, validate_window_lengths
from cm2ray.errors import UserError

UNKNOWN = "unknown"

# With this weight, two agreeing neighbors outvote a window, and one neighbor does not.
_FARTHEST_VOTE_WEIGHT = 0.6


@dataclass(frozen=True)
class WindowSettings:
    """Durations in seconds, and a probability. ``None`` selects the model's default."""

    window: float | None = None
    step: float | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        validate_window_lengths(self.window, self.step)
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise UserError(f"threshold is a probability from 0 to 1, not {self.threshold}")

    def get_lengths(
        self, clip_seconds: float | None, training_step: float | None = None
    ) -> tuple[float, float]:
        """The window, by default the model's median clip, and the step.

        ``training_step`` is the step between the windows that the model learned from, if any.
        """
        if not (window := self.window or clip_seconds):
            raise UserError("The model's clips had no frame rate: give the window in seconds")
        default_step = window / STEPS_PER_WINDOW
        if training_step and window == clip_seconds:
            default_step = training_step
        step = self.step or default_step
        if step > window:
            raise UserError(f"step ({step:g} s) must not exceed window ({window:g} s)")
        return window, step


def choose_unknown_label(classes: Collection[str]) -> str:
    """The label for no prediction: ``unknown``, in parentheses if a class has that name."""
    class_names = {name.casefold() for name in classes}
    label = UNKNOWN
    while label in class_names:
        label = f"({label})"
    return label


class Segment(NamedTuple):
    """Times are seconds from the first frame."""

    start: float
    end: float
    label: str
    confidence: float


@dataclass(frozen=True)
class Segments:
    """A recording's segments in order of their start, and notes for the caller."""

    segments: list[Segment]
    seconds: float
    window: float
    step: float
    notes: list[str] = field(default_factory=list)
    unknown_label: str = UNKNOWN

    def __iter__(self) -> Iterator[Segment]:
        return iter(self.segments)

    def as_json(self) -> dict[str, object]:
        return vars(self) | {"segments": [segment._asdict() for segment in self]}


class Events(Segments):
    """A recording's events in order. Background and uncertain time lie between them."""

    def as_json(self) -> dict[str, object]:
        return {"events": [event._asdict() for event in self]}


class WindowPrediction(NamedTuple):
    """A window's label, which votes only if its confidence reaches the threshold."""

    label: str
    confidence: float
    is_confident: bool


def merge_windows(
    bounds: np.ndarray, predictions: Sequence[WindowPrediction], unknown_label: str = UNKNOWN
) -> list[Segment]:
    """Segments that cover the recording, with no gap or overlap.

    A window that is misaligned with an action often has low confidence, and sometimes the wrong
    label. So the confident windows centered within a third of a window of each position vote on
    its label.
    """
    centers = bounds.mean(1)
    window_seconds = bounds[0, 1] - bounds[0, 0]
    radius = window_seconds / STEPS_PER_WINDOW + 1e-5
    firsts, stops = np.searchsorted(centers, [centers - radius, centers + radius])
    winners = []
    for index, (first, stop) in enumerate(zip(firsts, stops, strict=True)):
        distances = np.abs(centers[first:stop] - centers[index])
        weights = 1 - (1 - _FARTHEST_VOTE_WEIGHT) * distances / radius
        winners.append(_choose_by_vote(predictions[first:stop], weights, predictions[index]))
    labels = [winner.label if winner.is_confident else unknown_label for winner in winners]
    return _build_segments(bounds, labels, np.array([winner.confidence for winner in winners]))


def _choose_by_vote(
    predictions: Sequence[WindowPrediction], weights: np.ndarray, default: WindowPrediction
) -> WindowPrediction:
    """The most confident prediction of the winning label, or ``default`` if none is confident."""
    votes: defaultdict[str, float] = defaultdict(float)
    voters = []
    for prediction, weight in zip(predictions, weights, strict=True):
        if prediction.is_confident:
            votes[prediction.label] += prediction.confidence * weight
            voters.append(prediction)
    return max(voters, key=lambda voter: (votes[voter.label], voter.confidence), default=default)


def merge_multi_label_windows(
    bounds: np.ndarray, names: Sequence[str], probabilities: np.ndarray, threshold: float
) -> list[Segment]:
    """The segments of each label, which may overlap, and segments where no label applies."""
    edges = _compute_edges(bounds)
    applies = probabilities >= threshold
    segments = []
    for index in np.flatnonzero(applies.any(0)).tolist():
        for run in _find_runs(applies[:, index]):
            segments.append(_build_segment(edges, run, names[index], probabilities[:, index]))
    unknown_label = choose_unknown_label(names)
    max_probabilities = probabilities.max(1)
    for run in _find_runs(~applies.any(1)):
        segments.append(_build_segment(edges, run, unknown_label, max_probabilities))
    return sorted(segments)


def _find_runs(mask: np.ndarray) -> list[slice]:
    """The maximal ranges in which ``mask`` is true."""
    changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [slice(first, stop) for first, stop in changes.reshape(-1, 2).tolist()]


def _compute_edges(bounds: np.ndarray) -> np.ndarray:
    """Each instant belongs to the window with the nearest center. These are the boundaries."""
    centers = bounds.mean(1)
    return np.concatenate([bounds[:1, 0], (centers[1:] + centers[:-1]) / 2, bounds[-1:, 1]])


def _build_segment(edges: np.ndarray, run: slice, label: str, confidence: np.ndarray) -> Segment:
    """Merge the windows of ``run``."""
    run_edges = edges[run.start : run.stop + 1]
    mean = np.average(confidence[run], weights=np.diff(run_edges))
    start = round(float(run_edges[0]), 3)
    end = round(float(run_edges[-1]), 3)
    return Segment(start, end, label, round(float(mean), 4))


def _build_segments(
    bounds: np.ndarray, labels: Sequence[str], confidence: np.ndarray
) -> list[Segment]:
    """Merge runs of equal labels."""
    edges = _compute_edges(bounds)
    segments = []
    first = 0
    for label, run in groupby(labels):
        stop = first + sum(1 for _ in run)
        segments.append(_build_segment(edges, slice(first, stop), label, confidence))
        first = stop
    return segments


def format_timestamp(seconds: float) -> str:
    """As in 01:02:03.456."""
    total_seconds, milliseconds = divmod(round(1000 * seconds), 1000)
    total_minutes, seconds_in_minute = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds_in_minute:02}.{milliseconds:03}"
