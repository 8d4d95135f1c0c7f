"""The report's section on events: true and predicted ones on one time axis."""

from collections.abc import Iterator, Sequence
from heapq import nlargest
from typing import Any, NamedTuple

from cm2ray.data.manifest import UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.evaluation.event_metrics import EventComparison, Range
from cm2ray.evaluation.segments import format_timestamp
from cm2ray.report.report_data import ReportData

_MAX_RECORDINGS = 12
# A page cannot show more bars side by side.
_MAX_BARS = 300
# A mistake is drawn with this many of its durations on each side.
_CONTEXT_FACTOR = 1.5


class Bar(NamedTuple):
    """``left`` and ``width`` are percentages of the time axis."""

    left: float
    width: float
    label: str
    is_wrong: bool


class TimeAxis(NamedTuple):
    title: str
    clip: Clip
    start: str
    end: str
    expected: list[Bar]
    predicted: list[Bar]


class EventSection(NamedTuple):
    """``entry`` and ``axes`` are of ``subset``, the largest that has events."""

    split: str
    subset: str
    figures_by_subset: dict[str, dict[str, float]]
    entry: dict[str, Any]
    axes: list[TimeAxis]


def build_event_section(report: ReportData) -> EventSection | None:
    """For test, or else val or train. ``None`` without annotations."""
    for split in ("test", "val", "train"):
        entries = report.metrics.get(split, {})
        figures = {name: entry["events"] for name, entry in entries.items() if "events" in entry}
        if figures:
            subset = max(figures, key=lambda name: name.count("+"))
            recordings = report.compare_events(split, subset)
            axes = [*_draw_mistakes(recordings, report.num_mistakes), *_draw_recordings(recordings)]
            return EventSection(split, subset, figures, entries[subset], axes)
    return None


def _list_bars(events: Sequence[tuple], wrong_events: Sequence[tuple], shown: Range) -> list[Bar]:
    axis_start, axis_end = shown
    scale = 100 / (axis_end - axis_start)
    wrong = set(wrong_events)
    bars = []
    for event in events:
        start, end = max(event[0], axis_start), min(event[1], axis_end)
        if start < end:
            left = round((start - axis_start) * scale, 2)
            bars.append(Bar(left, round((end - start) * scale, 2), event[2], event in wrong))
    return nlargest(_MAX_BARS, bars, key=lambda bar: bar.width)


def _build_axis(title: str, clip: Clip, comparison: EventComparison, shown: Range) -> TimeAxis:
    expected = _list_bars(comparison.expected, comparison.missed, shown)
    predicted = _list_bars(comparison.predicted, comparison.false_positives, shown)
    start, end = map(format_timestamp, shown)
    return TimeAxis(title, clip, start, end, expected, predicted)


def _draw_mistakes(
    recordings: Sequence[tuple[UncutRecording, EventComparison]], count: int
) -> Iterator[TimeAxis]:
    """The longest missed or false events. A false one is left out where a missed one shows it."""
    mistakes = []
    for recording, comparison in recordings:
        for kind, events in (("Missed", comparison.missed), ("False", comparison.false_positives)):
            mistakes += [(event, kind, recording, comparison) for event in events]
    mistakes.sort(key=lambda mistake: mistake[0].start - mistake[0].end)
    drawn: list[tuple[int, float, float]] = []
    for (start, end, label, *_), kind, recording, comparison in mistakes:
        if len(drawn) == count:
            return
        row = recording.clip.row
        if not any(row == other and start < last and first < end for other, first, last in drawn):
            drawn.append((row, start, end))
            context = _CONTEXT_FACTOR * (end - start)
            shown = max(start - context, 0), min(end + context, recording.seconds)
            yield _build_axis(f"{kind}: {label}", recording.clip, comparison, shown)


def _draw_recordings(
    recordings: Sequence[tuple[UncutRecording, EventComparison]],
) -> Iterator[TimeAxis]:
    """The entire recordings with the most mistakes."""

    def count_mistakes(entry: tuple[UncutRecording, EventComparison]) -> int:
        return len(entry[1].missed) + len(entry[1].false_positives)

    for recording, comparison in nlargest(_MAX_RECORDINGS, recordings, key=count_mistakes):
        title = f"{len(comparison.missed)} missed, {len(comparison.false_positives)} false"
        yield _build_axis(title, recording.clip, comparison, (0, recording.seconds))
