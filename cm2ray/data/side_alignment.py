"""The range of a side modality's file that matches a clip of its video."""

from typing import NamedTuple

from cm2ray.data.rows import Clip
from cm2ray.data.settings import SideKind
from cm2ray.signals.kinds import is_table
from cm2ray.signals.recordings import Recording, Source
from cm2ray.signals.spans import WITH_VIDEO, Span, UnreadableClipError
from cm2ray.signals.stored_clip import StoredClip
from cm2ray.signals.table import normalize_column_name

FROM_VIDEO = ("audio", "flow")


def get_speaker(clip: Clip, name: str) -> str:
    return clip.extra.get(f"{normalize_column_name(name)}_speaker", "")


class SideRequest(NamedTuple):
    """A side modality's file and range, beside those of its clip's video."""

    source: Source
    video: Source
    speaker: str = ""

    @classmethod
    def from_clip(cls, clip: Clip, name: str, video: str) -> SideRequest:
        return cls(clip.sources[name], clip.sources[video], get_speaker(clip, name))

    @property
    def is_in_video(self) -> bool:
        """Whether the side comes from the video's own files, and names no other track of them."""
        recording, video = self.source.recording, self.video.recording
        return recording.uri == video.uri and recording.track in ("", video.track)

    def locate_range(self, kind: SideKind, video: StoredClip) -> tuple[Recording, SideRange]:
        """The range of this side modality's file that matches the sampled video frames."""
        recording, span = self.source
        if self.is_in_video:
            video_recording = self.video.recording
            if span == WITH_VIDEO and kind == "flow":
                return video_recording, SideRange(self.video.span)
            recording = video_recording._replace(fps=recording.fps)
        is_table_side = kind == "array" and is_table(recording.uri)
        lacks_sample_rate = kind == "array" and not (recording.fps or is_table_side)
        lacks_timestamps = video.start is None or lacks_sample_rate
        follows_entire_video = span == WITH_VIDEO and self.video.span == Span()
        if follows_entire_video and (lacks_timestamps or kind == "flow"):
            span = Span()
        elif span.unit == "shift":
            span = _build_shifted_span(video.start, span.start)
        elif span.unit == "frames" and kind in ("audio", "text"):
            raise UnreadableClipError(f"the range of {kind} must be in seconds, not in frames")
        if span.unit == "seconds" and span.end is None and video.seconds:
            span = span._replace(end=span.start + video.seconds)
        if is_table_side:
            return recording, SideRange(span, video.fraction, is_entire_video=follows_entire_video)
        if kind == "array":
            return recording, SideRange(span, video.fraction)
        if kind == "flow":
            return recording, SideRange(span)
        if span.end is not None:
            margin = (span.end - span.start) * (1 - video.fraction) / 2
            span = Span(round(span.start + margin, 6), round(span.end - margin, 6), "seconds")
        return recording, SideRange(span, 1, self.speaker if kind == "text" else "")


def _build_shifted_span(start: float | None, offset: float) -> Span:
    if start is None:
        raise UnreadableClipError(
            "its video is a directory of frames, which has no timestamps: add an fps column"
        )
    if start + offset < 0:
        raise UnreadableClipError(f"it would start at {start + offset:g} s, before its file")
    return Span(start + offset, None, "seconds")


class SideRange(NamedTuple):
    """Of an array's ``span``, only the middle ``fraction`` is taken.

    With ``is_entire_video``, a table that turns out to have no timestamps is read entirely.
    """

    span: Span
    fraction: float = 1
    speaker: str = ""
    is_entire_video: bool = False
