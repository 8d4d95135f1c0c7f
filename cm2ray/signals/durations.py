"""The duration of a recording of any kind."""

from cm2ray.signals.audio import read_audio_duration
from cm2ray.signals.clip_reading import read_timeline
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series_reading import read_series_duration
from cm2ray.signals.spans import UnreadableClipError


def read_duration(recording: Recording, kind: SensorKind) -> float | None:
    """In seconds, or ``None`` without timestamps. A time series or audio is read to its end."""
    if kind == "video":
        return read_timeline(recording).seconds
    if kind == "series":
        return read_series_duration(recording)
    seconds = read_audio_duration(recording)
    if seconds is None:
        raise UnreadableClipError("it has no audio track")
    return seconds
