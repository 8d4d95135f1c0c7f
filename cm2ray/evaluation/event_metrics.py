"""Matching predicted events with true ones, and the figures that follow."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cm2ray.data.timing import BACKGROUND, Annotation, Gaps
from cm2ray.evaluation.segments import Segment

MIN_OVERLAP = 0.5
# Annotations that touch may be this many seconds apart, through rounding.
_MAX_GAP_SECONDS = 0.05

type Range = tuple[float, float]


class EventComparison(NamedTuple):
    """One recording's events. ``ranges`` are the times that count, to which ``predicted`` are cut.

    ``matches`` has the indices of each true positive in ``expected`` and in ``predicted``.
    """

    expected: list[Annotation]
    predicted: list[Segment]
    matches: list[tuple[int, int]]
    ranges: list[Range]
    correct_seconds: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(end - start for start, end in self.ranges)

    @property
    def missed(self) -> list[Annotation]:
        matched = {index for index, _ in self.matches}
        return [event for index, event in enumerate(self.expected) if index not in matched]

    @property
    def false_positives(self) -> list[Segment]:
        matched = {index for _, index in self.matches}
        return [event for index, event in enumerate(self.predicted) if index not in matched]


def _iterate_overlaps(
    first: Sequence[tuple], second: Sequence[tuple]
) -> Iterator[tuple[int, int, Range]]:
    """The indices and the common range of each pair that overlaps. Both lists are disjoint."""
    first_index = second_index = 0
    while first_index < len(first) and second_index < len(second):
        first_start, first_end, *_ = first[first_index]
        second_start, second_end, *_ = second[second_index]
        start, end = max(first_start, second_start), min(first_end, second_end)
        if start < end:
            yield first_index, second_index, (start, end)
        if first_end < second_end:
            first_index += 1
        else:
            second_index += 1


def _join_ranges(annotations: Iterable[Annotation]) -> list[Range]:
    ranges: list[Range] = []
    for start, end, _ in annotations:
        if ranges and start - ranges[-1][1] <= _MAX_GAP_SECONDS:
            start = ranges.pop()[0]
        ranges.append((start, end))
    return ranges


def compare_events(
    annotations: Sequence[Annotation], events: Sequence[Segment], seconds: float, gaps: Gaps
) -> EventComparison:
    """Under ``gaps="ignore"``, an event that crosses unannotated time counts once on each side."""
    ranges = _join_ranges(annotations) if gaps == "ignore" else [(0.0, seconds)]
    expected = [annotation for annotation in annotations if annotation.label != BACKGROUND]
    predicted = [
        events[index]._replace(start=start, end=end)
        for index, _, (start, end) in _iterate_overlaps(events, ranges)
    ]
    matches: list[tuple[int, int]] = []
    correct_seconds: defaultdict[str, float] = defaultdict(float)
    # Time that neither list covers is correct background.
    idle_seconds = sum(end - start for start, end in ranges)
    idle_seconds -= sum(event.end - event.start for event in expected)
    idle_seconds -= sum(event.end - event.start for event in predicted)
    for true_index, index, (start, end) in _iterate_overlaps(expected, predicted):
        idle_seconds += end - start
        true_event, event = expected[true_index], predicted[index]
        if true_event.label != event.label:
            continue
        correct_seconds[event.label] += end - start
        union = max(true_event.end, event.end) - min(true_event.start, event.start)
        # Two halves of an event both reach an overlap of exactly 0.5.
        is_taken = matches and (matches[-1][0] == true_index or matches[-1][1] == index)
        if end - start >= MIN_OVERLAP * union and not is_taken:
            matches.append((true_index, index))
    correct_seconds[BACKGROUND] = max(idle_seconds, 0)
    return EventComparison(expected, predicted, matches, ranges, correct_seconds)


def _compute_figures(
    match_count: int, expected_count: int, predicted_count: int, seconds: float, accuracy: float
) -> dict[str, float]:
    """A figure without any event to count is 100, since nothing is wrong."""
    event_count = expected_count + predicted_count
    figures = {
        "f1": 200 * match_count / event_count if event_count else 100,
        "precision": 100 * match_count / predicted_count if predicted_count else 100,
        "recall": 100 * match_count / expected_count if expected_count else 100,
        "false_positives_per_hour": 3600 * (predicted_count - match_count) / seconds,
        "time_accuracy": 100 * accuracy,
    }
    return {key: round(float(value), 2) for key, value in figures.items()}


def summarize_events(comparisons: Sequence[EventComparison]) -> dict[str, float]:
    """The ``events`` entry of ``metrics.json``. The recordings must have some time that counts."""
    seconds = sum(comparison.seconds for comparison in comparisons)
    return _compute_figures(
        sum(len(comparison.matches) for comparison in comparisons),
        sum(len(comparison.expected) for comparison in comparisons),
        sum(len(comparison.predicted) for comparison in comparisons),
        seconds,
        sum(sum(comparison.correct_seconds.values()) for comparison in comparisons) / seconds,
    )


def summarize_classes(comparisons: Sequence[EventComparison]) -> dict[str, dict[str, float]]:
    """A class's time accuracy is the fraction of its annotated time that is predicted as it."""
    seconds = sum(comparison.seconds for comparison in comparisons)
    match_counts: Counter[str] = Counter()
    expected_counts: Counter[str] = Counter()
    predicted_counts: Counter[str] = Counter()
    class_seconds: defaultdict[str, float] = defaultdict(float)
    correct_seconds: defaultdict[str, float] = defaultdict(float)
    for comparison in comparisons:
        match_counts.update(comparison.expected[index].label for index, _ in comparison.matches)
        predicted_counts.update(event.label for event in comparison.predicted)
        for label, duration in comparison.correct_seconds.items():
            correct_seconds[label] += duration
        for start, end, label in comparison.expected:
            expected_counts[label] += 1
            class_seconds[label] += end - start
    return {
        label: _compute_figures(
            match_counts[label],
            expected_counts[label],
            predicted_counts[label],
            seconds,
            correct_seconds[label] / class_seconds[label] if class_seconds[label] else 1,
        )
        for label in sorted({*expected_counts, *predicted_counts})
    }
