"""Turning stated annotations into sorted ranges that lie in the recording and do not overlap."""

import heapq
import math
from itertools import pairwise

from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError
from cm2ray.signals.spans import END_SLACK_SECONDS

POINT_EVENT_SECONDS = 0.5
# Times in frames or milliseconds exceed those in seconds by more than this factor.
_WRONG_UNIT_RATIO = 20


def describe_annotation(annotation: Annotation) -> str:
    start, end, label = annotation
    if start == end:
        return f"{label!r} at {start:.10g} s"
    return f"{label!r} from {start:.10g} to {end:.10g} s"


def apply_treatments(
    stated: list[Annotation], seconds: float | None
) -> tuple[list[Annotation], list[str]]:
    """The ranges, and a warning for each treatment that changed any of them."""
    duration = math.inf if seconds is None else seconds
    _reject_wrong_unit(stated, duration)
    warnings = [*_describe_point_events(stated), *_describe_outside_ranges(stated, duration)]
    inside = [annotation for annotation in stated if _intersects_recording(annotation, duration)]
    ranges = sorted(_cut_range(_widen_point(annotation), duration) for annotation in inside)
    warnings += _describe_overlaps(ranges)
    return _split_longer_ranges(_merge_same_labels(ranges)), warnings


def _reject_wrong_unit(stated: list[Annotation], duration: float) -> None:
    late = [
        annotation
        for annotation in stated
        if annotation.start > duration or annotation.end > _WRONG_UNIT_RATIO * duration
    ]
    if 2 * len(late) > len(stated):
        raise UserError(
            f"{len(late)} of its {len(stated)} annotations lie past the recording's end at "
            f"{duration:.10g} s, such as {describe_annotation(late[0])}. Times must count from "
            "the recording's start. If they are milliseconds or frames, put the unit into the "
            "header, as in 'start (ms)' or 'start_frame'. Otherwise the file may belong to "
            "another recording"
        )


def _is_point(annotation: Annotation) -> bool:
    return annotation.start == annotation.end


def _intersects_recording(annotation: Annotation, duration: float) -> bool:
    if _is_point(annotation):
        return 0 <= annotation.start <= duration
    return annotation.end > 0 and annotation.start < duration


def _widen_point(annotation: Annotation) -> Annotation:
    if not _is_point(annotation):
        return annotation
    start = round(annotation.start - POINT_EVENT_SECONDS / 2, 6)
    end = round(annotation.end + POINT_EVENT_SECONDS / 2, 6)
    return annotation._replace(start=start, end=end)


def _cut_range(annotation: Annotation, duration: float) -> Annotation:
    return annotation._replace(start=max(annotation.start, 0.0), end=min(annotation.end, duration))


def _describe_point_events(stated: list[Annotation]) -> list[str]:
    points = list(filter(_is_point, stated))
    if not points:
        return []
    return [
        f"{len(points)} point event(s), such as {describe_annotation(points[0])}, each become a "
        f"range of {POINT_EVENT_SECONDS} s around their time"
    ]


def _describe_outside_ranges(stated: list[Annotation], duration: float) -> list[str]:
    early = [annotation for annotation in stated if annotation.start < 0]
    late = [
        annotation
        for annotation in stated
        if annotation.end > duration + END_SLACK_SECONDS
        or (annotation.end > duration and annotation.start >= duration)
    ]
    warnings = []
    for annotations, position in (
        (early, "begin before the recording's start"),
        (late, f"reach past the recording's end at {duration:.10g} s"),
    ):
        if not annotations:
            continue
        omitted_count = sum(not _intersects_recording(item, duration) for item in annotations)
        warnings.append(
            f"{len(annotations)} annotation(s) {position}, such as "
            f"{describe_annotation(annotations[0])}: {len(annotations) - omitted_count} are cut "
            f"there, and {omitted_count} that lie entirely outside are omitted"
        )
    return warnings


def _describe_overlaps(sorted_ranges: list[Annotation]) -> list[str]:
    pairs = []
    last_ending = None
    for annotation in sorted_ranges:
        if last_ending and annotation.start < last_ending.end:
            pairs.append((annotation, last_ending))
        if not last_ending or annotation.end > last_ending.end:
            last_ending = annotation
    if not pairs:
        return []
    later, earlier = map(describe_annotation, pairs[0])
    return [
        f"{len(pairs)} annotation(s) overlap an earlier one, such as {later} and {earlier}. "
        "Those with the same label are merged; otherwise the shorter one takes the shared time"
    ]


def _merge_same_labels(sorted_ranges: list[Annotation]) -> list[Annotation]:
    """Ranges that only touch stay separate events."""
    ranges_by_label: dict[str, list[Annotation]] = {}
    for annotation in sorted_ranges:
        merged = ranges_by_label.setdefault(annotation.label, [])
        if merged and annotation.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, annotation.end))
        else:
            merged.append(annotation)
    return [annotation for merged in ranges_by_label.values() for annotation in merged]


def _split_longer_ranges(ranges: list[Annotation]) -> list[Annotation]:
    """Give each instant to the shortest range that covers it, and on a tie to the earliest."""
    boundaries = sorted({time for start, end, _ in ranges for time in (start, end)})
    pending = sorted(ranges, reverse=True)
    active_by_length: list[tuple[float, Annotation]] = []
    pieces: list[Annotation] = []
    previous_shortest = None
    for start, end in pairwise(boundaries):
        while pending and pending[-1].start <= start:
            annotation = pending.pop()
            length = round(annotation.end - annotation.start, 6)
            heapq.heappush(active_by_length, (length, annotation))
        while active_by_length and active_by_length[0][1].end <= start:
            heapq.heappop(active_by_length)
        if not active_by_length:
            continue
        _, shortest = active_by_length[0]
        if shortest == previous_shortest:
            pieces[-1] = pieces[-1]._replace(end=end)
        else:
            pieces.append(Annotation(start, end, shortest.label))
        previous_shortest = shortest
    return pieces
