"""A stream's events as the lines of ``watch``: one when an event begins, and one when it ends."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from cm2ray.evaluation.segments import Segment

Line = dict[str, Any]


class EventAnnouncer:
    """``convert_to_datetime`` is ``None`` if the feeds' times say nothing about the time of day."""

    def __init__(
        self,
        write_line: Callable[[Line], None],
        convert_to_datetime: Callable[[float], datetime] | None,
    ) -> None:
        self._write_line = write_line
        self._convert_to_datetime = convert_to_datetime
        self._begun_event: tuple[float, str] | None = None

    def announce_events(self, ended_events: list[Segment], open_event: Segment | None) -> None:
        for event in ended_events:
            self._announce_beginning(event)
            self._write_event("end", event._asdict(), event.end)
        if open_event:
            self._announce_beginning(open_event)

    def _announce_beginning(self, event: Segment) -> None:
        if self._begun_event == (event.start, event.label):
            return
        self._begun_event = event.start, event.label
        fields = {"start": event.start, "label": event.label, "confidence": event.confidence}
        self._write_event("begin", fields, event.start)

    def _write_event(self, line_type: str, fields: Line, seconds: float) -> None:
        line = {"type": line_type, **fields}
        if self._convert_to_datetime:
            line["time"] = self._convert_to_datetime(seconds).isoformat(timespec="milliseconds")
        self._write_line(line)
