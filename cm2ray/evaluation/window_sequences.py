"""The windows of a manifest's uncut recordings, in order, to decode and evaluate their scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cm2ray.data.manifest import Manifest, UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.data.timing import BACKGROUND, Gaps
from cm2ray.evaluation.calibration import compute_log_probabilities
from cm2ray.evaluation.event_decoding import EventModel
from cm2ray.evaluation.event_metrics import (
    EventComparison,
    compare_events,
    summarize_classes,
    summarize_events,
)
from cm2ray.evaluation.segments import Segment
from cm2ray.evaluation.window_suppression import ScoredWindow

# The raw scores of the clips at some indices. A clip without scores has a row of NaN.
ScoreGetter = Callable[[np.ndarray], np.ndarray]


class WindowSequence(NamedTuple):
    """``indices`` are positions in a list of clips. ``bounds`` has each one's start and end."""

    recording: UncutRecording
    indices: np.ndarray
    bounds: np.ndarray

    def decode_events(self, scores: np.ndarray, model: EventModel) -> list[Segment]:
        """``scores`` has a row for each of ``indices``."""
        probabilities = np.exp(compute_log_probabilities(scores, model.temperature))
        return model.decode_events(
            ScoredWindow(start, end, None if np.isnan(row[0]) else row)
            for (start, end), row in zip(self.bounds.tolist(), probabilities, strict=True)
        )


def list_sequences(manifest: Manifest, clips: Sequence[Clip]) -> list[WindowSequence]:
    """The windows among ``clips``, which are in the manifest's order, by recording."""
    entries_by_row: dict[int, list[tuple[int, float, float]]] = {}
    for index, clip in enumerate(clips):
        if window := clip.window:
            entries_by_row.setdefault(window.row, []).append((index, window.start, window.end))
    sequences = []
    for row, entries in entries_by_row.items():
        table = np.array(entries)
        sequences.append(
            WindowSequence(manifest.recordings[row], table[:, 0].astype(int), table[:, 1:])
        )
    return sequences


@dataclass(frozen=True)
class AnnotatedWindows:
    """The sequences that have annotations, against which events are evaluated."""

    sequences: list[WindowSequence]
    gaps: Gaps

    @classmethod
    def from_clips(
        cls, manifest: Manifest, clips: Sequence[Clip], split: str = "all"
    ) -> AnnotatedWindows:
        sequences = [
            sequence
            for sequence in list_sequences(manifest, clips)
            if sequence.recording.annotations is not None
            and split in ("all", clips[sequence.indices[0]].split)
        ]
        return cls(sequences, manifest.layout.gaps if manifest.layout else "background")

    def __bool__(self) -> bool:
        return bool(self.sequences)

    @property
    def has_events(self) -> bool:
        """Without any, predicting nothing would have the best F1."""
        events = (event for each in self.sequences for event in each.recording.annotations or ())
        return any(event.label != BACKGROUND for event in events)

    def compare_recordings(
        self, get_scores: ScoreGetter, model: EventModel
    ) -> Iterator[tuple[UncutRecording, EventComparison]]:
        """Each recording that has any scores, and any time that counts."""
        for sequence in self.sequences:
            scores = get_scores(sequence.indices)
            if np.isnan(scores[:, 0]).all():
                continue
            _, seconds, annotations = sequence.recording
            events = sequence.decode_events(scores, model)
            comparison = compare_events(annotations or [], events, seconds, self.gaps)
            if comparison.seconds:
                yield sequence.recording, comparison

    def compute_figures(self, get_scores: ScoreGetter, model: EventModel) -> dict[str, float]:
        """The ``events`` entry alone. It is empty if no recording can be evaluated."""
        comparisons = [comparison for _, comparison in self.compare_recordings(get_scores, model)]
        return summarize_events(comparisons) if comparisons else {}

    def compute_metrics(self, get_scores: ScoreGetter, model: EventModel) -> dict[str, Any]:
        """What an entry of ``metrics.json`` gains."""
        comparisons = []
        by_subject: dict[str, list[EventComparison]] = {}
        for recording, comparison in self.compare_recordings(get_scores, model):
            comparisons.append(comparison)
            by_subject.setdefault(recording.clip.subject, []).append(comparison)
        if not comparisons:
            return {}
        subjects = sorted(filter(None, by_subject))
        return {
            "events": summarize_events(comparisons),
            "events_by_class": summarize_classes(comparisons),
            "events_by_subject": {name: summarize_events(by_subject[name]) for name in subjects},
        }


@dataclass(frozen=True)
class EventValidator:
    """A stage's validation score: the event F1 of the scores of all its val clips."""

    windows: AnnotatedWindows
    model: EventModel

    def __call__(self, scores: np.ndarray) -> float:
        return self.windows.compute_figures(scores.__getitem__, self.model).get("f1", 0)
