"""From the arguments of ``watch`` to feeds."""

import os
import re
from pathlib import Path

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.live.feed import Feed, Report
from cm2ray.live.line_feed import LineFeed
from cm2ray.live.line_source import STANDARD_INPUT
from cm2ray.live.media_feed import LiveMediaFeed, is_live_source
from cm2ray.live.recording_feed import RecordingFeed
from cm2ray.signals.kinds import TEXT_SERIES_SUFFIXES, get_file_kind
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series_signal import SeriesSignal
from cm2ray.signals.signal import Signal

_OTHER_URL = re.compile(r"(?!s3:)[\w+]+://")


def create_feed(
    sensor: str,
    signal: Signal,
    source: str,
    sample_rate: float | None,
    timeout_seconds: float,
    report: Report,
) -> Feed:
    """No message repeats ``source``, which may be a mistyped URL with a password."""
    if isinstance(signal, SeriesSignal):
        if source != STANDARD_INPUT and not os.path.exists(source):
            raise UserError("there is no such file or pipe. Give one, or - for standard input")
        if get_file_kind(source) and not source.lower().endswith(TEXT_SERIES_SUFFIXES):
            raise UserError("it is no table of text. Use `cm2ray predict --events`")
        return LineFeed(source, signal.fitted_profile.channels, sample_rate, report)
    if is_live_source(source):
        return LiveMediaFeed(sensor, signal.kind, source, timeout_seconds, report)
    is_pipe = source == STANDARD_INPUT or Path(source).is_fifo()
    if is_pipe or _OTHER_URL.match(source):
        raise UserError("give an rtsp:// or http:// URL, a device such as /dev/video0, or a file")
    recording = Recording.from_location(storage.resolve_uri(source), sample_rate, sensor)
    return RecordingFeed(recording, signal.kind, report)
