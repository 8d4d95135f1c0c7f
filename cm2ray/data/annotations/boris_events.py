"""What BORIS's project files and exports have in common: events, media and a time offset."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from cm2ray.data.annotations.tiers import StatedAnnotations, get_base_name
from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError


class BorisEvent(NamedTuple):
    """A project file does not say whether a ``state`` event starts or stops its behavior."""

    seconds: float
    subject: str
    behavior: str
    status: Literal["point", "start", "stop", "state"]


def pair_events(events: Iterable[BorisEvent]) -> list[Annotation]:
    """A range for each start and the next stop of the same subject and behavior."""
    open_events: dict[tuple[str, str], BorisEvent] = {}
    annotations = []
    for event in sorted(events, key=lambda event: event.seconds):
        if event.status == "point":
            annotations.append(Annotation(event.seconds, event.seconds, event.behavior))
            continue
        key = event.subject, event.behavior
        start = open_events.pop(key, None)
        if start and event.status == "start":
            raise _build_unpaired_error(start, "stop")
        if start:
            annotations.append(Annotation(start.seconds, event.seconds, event.behavior))
        elif event.status == "stop":
            raise _build_unpaired_error(event, "start")
        else:
            open_events[key] = event
    if open_events:
        raise _build_unpaired_error(next(iter(open_events.values())), "stop")
    return annotations


def _build_unpaired_error(event: BorisEvent, missing_status: str) -> UserError:
    return UserError(
        f"the state event {event.behavior!r} at {event.seconds:.10g} s has no {missing_status}. "
        "Fix the unpaired events in BORIS"
    )


def convert_to_media_time(
    annotations: list[Annotation], time_offset: float, media_files: Sequence[str]
) -> StatedAnnotations:
    """BORIS adds the observation's ``time_offset`` to the player's time in each event."""
    warnings = []
    if time_offset:
        warnings.append(f"its time offset, {time_offset:.10g} s, is subtracted from each time")
    if len(media_files) > 1:
        warnings.append(
            f"its times run through {len(media_files)} media files in sequence, so the row's "
            f"recording must start with {get_base_name(media_files[0])} and include the others"
        )
    shifted = [
        Annotation(start - time_offset, end - time_offset, label)
        for start, end, label in annotations
    ]
    return StatedAnnotations(shifted, warnings)
