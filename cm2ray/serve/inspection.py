"""Checks of an uploaded file that precede decoding: its format, completeness and duration."""

import math
import os
import struct
from collections import defaultdict
from dataclasses import dataclass

import av
from av.container import InputContainer

from cm2ray.errors import UserError
from cm2ray.signals.containers import demux_packets, list_video_streams
from cm2ray.signals.images import is_tiff, open_stack
from cm2ray.signals.kinds import is_table
from cm2ray.signals.recordings import Recording
from cm2ray.signals.series_reading import open_series_stream

# FFmpeg's demuxers that read only the file itself. Those for playlists, such as hls, dash and
# concat, open any file that the upload names.
_SELF_CONTAINED_FORMATS = (
    *("mov", "matroska", "avi", "mpeg", "mpegts", "asf", "flv", "ogg", "mxf", "nut", "ivf"),
    *("yuv4mpegpipe", "gif", "apng", "h264", "hevc", "obu", "m4v", "mpegvideo", "mjpeg"),
    *("jpeg_pipe", "png_pipe", "wav", "w64", "flac", "mp3", "aac", "aiff", "caf", "au"),
    *("amr", "ac3", "eac3"),
)
_CONTAINER_OPTIONS = {
    "format_whitelist": ",".join(_SELF_CONTAINED_FORMATS),
    "protocol_whitelist": "file",
    # Opening a file would otherwise decode its first frames.
    "codec_whitelist": "none",
}
_UNREADABLE_MEDIA = (
    "it is truncated, corrupt, or not a self-contained video or audio file. "
    "Upload the complete recording, not a playlist"
)
_RIFF_HEADER = struct.Struct("<4sI")
# A program that writes to a pipe cannot know the size, and declares about 2 GB or 4 GB.
_MIN_PLACEHOLDER_SIZE = 0x7FFF0000
# Encoders pad audio, and timestamps are rounded.
_TOLERANCE_SECONDS = 0.2


class DurationLimitError(Exception):
    """An upload lasts longer than the server allows."""


@dataclass
class _TrackExtent:
    """Timestamps may have gaps or restart, so both their range and the durations count."""

    first_seconds: float = math.inf
    last_seconds: float = -math.inf
    summed_seconds: float = 0

    @property
    def seconds(self) -> float:
        return max(self.last_seconds - self.first_seconds, self.summed_seconds)

    def add_packet(self, packet: av.Packet) -> None:
        time_base = float(packet.time_base or 0)
        duration = (packet.duration or 0) * time_base
        self.summed_seconds += duration
        if packet.pts is not None:
            start = packet.pts * time_base
            self.first_seconds = min(self.first_seconds, start)
            self.last_seconds = max(self.last_seconds, start + duration)


def require_duration(name: str, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds + _TOLERANCE_SECONDS:
        raise DurationLimitError(
            f"{name}: it is longer than the limit of {max_seconds:g} s. Send a recording to "
            "/events, or raise the server's --max-clip-seconds or --max-recording-seconds"
        )


def mentions_truncation(warning: str) -> bool:
    """The readers report truncation in a warning's text only."""
    return " is truncated" in warning


def inspect_file(recording: Recording, kind: str, max_seconds: float) -> None:
    """``kind`` is that of a sensor or a side. Each file that FFmpeg will open is checked here."""
    if kind == "series" or (kind == "array" and is_table(recording.uri)):
        _inspect_series(recording, max_seconds)
    elif kind in ("video", "flow") and is_tiff(recording.uri):
        _inspect_stack(recording, max_seconds)
    elif kind not in ("array", "text"):
        _require_complete_riff(recording.uri)
        _inspect_media(recording, max_seconds)


def _inspect_series(recording: Recording, max_seconds: float) -> None:
    with open_series_stream(recording) as stream:
        for block in stream.blocks:
            if stream.is_timed:
                require_duration(recording.sensor, block.timestamps[-1], max_seconds)
        if warnings := list(filter(mentions_truncation, stream.warnings)):
            raise UserError(warnings[0].removesuffix(", and is skipped"))


def _inspect_stack(recording: Recording, max_seconds: float) -> None:
    import tifffile

    try:
        with tifffile.TiffFile(recording.uri) as file:
            is_ome = file.is_ome
    except ValueError, LookupError, struct.error:
        raise UserError("it is truncated, corrupt, or not a TIFF file") from None
    if is_ome:
        raise UserError("OME-TIFF can refer to other files. Upload a plain TIFF stack")
    with open_stack(recording.uri) as stack:
        if recording.fps:
            require_duration(recording.sensor, len(stack) / recording.fps, max_seconds)


def _require_complete_riff(path: str) -> None:
    """FFmpeg takes the duration of a truncated WAV or AVI file from what is left of it."""
    with open(path, "rb") as file:
        header = file.read(_RIFF_HEADER.size).ljust(_RIFF_HEADER.size)
    signature, declared_size = _RIFF_HEADER.unpack(header)
    size = os.path.getsize(path)
    if signature == b"RIFF" and size < declared_size < _MIN_PLACEHOLDER_SIZE:
        raise UserError(f"it is truncated: it has {size} of {declared_size + len(header)} bytes")


def _inspect_media(recording: Recording, max_seconds: float) -> None:
    try:
        with av.open(recording.uri, container_options=_CONTAINER_OPTIONS) as container:
            seconds = _measure_packets(container, recording.sensor, max_seconds)
            # The video reader detects truncation itself.
            if not list_video_streams(container):
                _require_declared_duration(container, seconds)
    except av.FFmpegError:
        raise UserError(_UNREADABLE_MEDIA) from None


def _measure_packets(container: InputContainer, name: str, max_seconds: float) -> float:
    """The longest track's duration. Reading stops at the limit, and no header is trusted."""
    extents: dict[int, _TrackExtent] = defaultdict(_TrackExtent)
    for packet in demux_packets(container, *container.streams.video, *container.streams.audio):
        extent = extents[packet.stream_index]
        extent.add_packet(packet)
        require_duration(name, extent.seconds, max_seconds)
    if not extents:
        raise UserError(_UNREADABLE_MEDIA)
    return max(extent.seconds for extent in extents.values())


def _require_declared_duration(container: InputContainer, seconds: float) -> None:
    if not container.duration or container.duration_estimation_method != "stream":
        return
    declared_seconds = container.duration / av.time_base
    # Some headers give the last timestamp in place of the duration.
    start_seconds = max(container.start_time or 0, 0) / av.time_base
    if start_seconds + seconds < declared_seconds - _TOLERANCE_SECONDS:
        raise UserError(
            f"it is truncated after {seconds:.1f} s, but its header says {declared_seconds:g} s"
        )
