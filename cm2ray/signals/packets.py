"""What a video track's packets show without decoding: order, timestamps and known corruption."""

import math
import os
from dataclasses import dataclass
from functools import cached_property

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

from cm2ray.signals.bitstreams import create_corruption_check
from cm2ray.signals.containers import demux_packets, open_media, select_video_stream
from cm2ray.signals.pixels import validate_frame_size
from cm2ray.signals.spans import UnreadableClipError

# A missing timestamp is NaN.
_PACKET_FIELDS = np.dtype(
    [
        ("pts", float),
        ("dts", float),
        ("is_keyframe", bool),
        ("is_discarded", bool),
        ("is_flagged", bool),
        ("fails_check", bool),
    ]
)
# An interval that is this many times the median has a missing frame.
GAP_FACTOR = 1.5
_MAX_LOSS_SECONDS = 1
# Plain, with time codes (M2TS), and with error correction.
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
_MIN_DISTINCT_TIMESTAMPS = 0.75
_DURATION_TOLERANCE_SECONDS = 0.1


@dataclass(frozen=True, eq=False)
class PacketScan:
    """One track's packets in decoding order. Every array has an entry for each packet.

    ``frame_rate`` is the stream's nominal rate, if it has one. ``declared_seconds`` is the header's
    duration, if the file ends before it. ``warning`` is about the choice of the track.
    """

    path: str
    stream_index: int
    packets: np.ndarray
    time_base: float
    frame_rate: float | None
    reorder_depth: int
    is_transport_stream: bool
    declared_seconds: float | None
    warning: str

    def __len__(self) -> int:
        return len(self.packets)

    @cached_property
    def has_timestamps(self) -> bool:
        """False if any timestamp is missing, or if most of them are repeated."""
        timestamps = self.packets["pts"]
        if not self.time_base or np.isnan(timestamps).any():
            return False
        distinct_count = int(np.count_nonzero(np.diff(timestamps))) + 1
        return distinct_count >= _MIN_DISTINCT_TIMESTAMPS * len(self)

    @cached_property
    def has_display_timestamps(self) -> bool:
        """Whether the timestamps give the display order. AVI's are in decoding order."""
        is_reordered = bool((np.diff(self.packets["pts"]) < 0).any())
        return self.has_timestamps and (is_reordered or not self.reorder_depth)

    @cached_property
    def keyframe_indices(self) -> np.ndarray:
        """The index of the latest keyframe at or before each packet, or 0 before the first."""
        return np.maximum.accumulate(np.arange(len(self)) * self.packets["is_keyframe"])

    @cached_property
    def is_leading(self) -> np.ndarray:
        """Whether a packet directly follows a keyframe, but is displayed before it.

        Such a frame of an open group of pictures refers to the previous group too.
        """
        timestamps = self.packets["pts"]
        is_earlier = timestamps < timestamps[self.keyframe_indices]
        other_counts = np.cumsum(~is_earlier)
        return is_earlier & (other_counts == other_counts[self.keyframe_indices])

    @cached_property
    def groups(self) -> np.ndarray:
        """Each frame's group of pictures, by display time. 0 is before the first keyframe."""
        is_keyframe = self.packets["is_keyframe"]
        if not is_keyframe.any():
            return np.ones(len(self), int)
        return np.maximum(np.cumsum(is_keyframe) - self.is_leading, 0)

    @cached_property
    def is_restart(self) -> np.ndarray:
        """Whether a packet is a keyframe whose timestamp is before one of the previous group."""
        indices = np.flatnonzero(self.packets["is_keyframe"])
        timestamps = self.packets["pts"]
        latest_by_group = np.maximum.reduceat(timestamps, np.append(0, indices))
        is_restart = np.zeros(len(self), bool)
        is_restart[indices] = timestamps[indices] < latest_by_group[:-1]
        return is_restart

    @cached_property
    def steps_back_within_group(self) -> bool:
        is_step = np.diff(self.packets["dts"]) < 0
        return bool((is_step & ~self.is_restart[1:]).any())

    @property
    def has_clock_resets(self) -> bool:
        return bool(self.is_restart.any()) or self.steps_back_within_group

    @cached_property
    def is_corrupt(self) -> np.ndarray:
        """The packets that are incomplete, or that refer to a missing one."""
        is_flagged = self.packets["is_flagged"]
        if self.is_transport_stream:
            is_flagged = self._locate_continuity_errors(np.flatnonzero(is_flagged))
        return is_flagged | self.packets["fails_check"]

    def _locate_continuity_errors(self, flagged_indices: np.ndarray) -> np.ndarray:
        """FFmpeg's parser flags the packet before the one in which, or after which, data is lost.

        Directly before a keyframe, the cause may be that two recordings were joined. Unless a few
        frames are missing there, the decoder judges that one frame.
        """
        is_corrupt = np.zeros(len(self), bool)
        intervals = np.diff(self.packets["dts"]) * self.time_base
        min_gap = GAP_FACTOR / (self.frame_rate or 1)
        for index in flagged_indices + 1:
            if index + 1 < len(self):
                has_short_gap = min_gap < intervals[index] < _MAX_LOSS_SECONDS
                is_corrupt[index] = has_short_gap or not self.packets["is_keyframe"][index + 1]
        return is_corrupt

    def predict_display_order(self) -> np.ndarray | None:
        """The index of each frame's packet, or ``None`` if only decoding can tell."""
        is_truncated = self.declared_seconds or self.is_corrupt[-1]
        if is_truncated or not self.has_timestamps or self.steps_back_within_group:
            return None
        order = np.lexsort((self.packets["pts"], np.cumsum(self.is_restart)))
        is_displayed = ~self.packets["is_discarded"] & (self.groups > 0)
        return order[is_displayed[order]]


def scan_packets(path: str, track: str = "", sensor: str = "") -> PacketScan:
    """Read the packets of the track that ``select_video_stream`` chooses."""
    with open_media(path) as container:
        stream, warning = select_video_stream(container, track, sensor)
        codec = stream.cctx
        if codec is None:
            raise UnreadableClipError("it has no video stream that can be decoded")
        validate_frame_size(codec.width, codec.height)
        packets = _read_packet_fields(container, stream)
        if not len(packets):
            raise UnreadableClipError("it has no frames")
        is_transport_stream = container.format.name == "mpegts"
        is_cut = False
        if is_transport_stream:
            _discard_remnants(packets)
            is_cut = all(os.path.getsize(path) % size for size in _TRANSPORT_PACKET_SIZES)
        # The last packet of such a file is incomplete, which not every decoder notices.
        packets["fails_check"][-1] |= is_cut
        time_base = float(stream.time_base or 0)
        frame_rate = stream.guessed_rate or stream.average_rate
        if _is_raw_stream(container):
            # FFmpeg invents the timestamps of a raw stream, at 25 fps if it carries no rate.
            time_base = 0
            frame_rate = codec.framerate
        return PacketScan(
            path=path,
            stream_index=stream.index,
            packets=packets,
            time_base=time_base,
            frame_rate=float(frame_rate) if frame_rate else None,
            reorder_depth=codec.reorder_depth,
            is_transport_stream=is_transport_stream,
            declared_seconds=_find_unreached_duration(container, packets["pts"] * time_base),
            warning=warning,
        )


def _is_raw_stream(container: InputContainer) -> bool:
    is_image = container.format.name.endswith(("_pipe", "image2"))
    return is_image or Flags.no_timestamps in Flags(container.format.flags)


def _read_packet_fields(container: InputContainer, stream: av.VideoStream) -> np.ndarray:
    is_corrupt = create_corruption_check(stream.cctx)
    rows = (
        (
            math.nan if packet.pts is None else packet.pts,
            math.nan if packet.dts is None else packet.dts,
            packet.is_keyframe,
            packet.is_discard,
            packet.is_corrupt,
            is_corrupt(packet),
        )
        for packet in demux_packets(container, stream)
    )
    return np.fromiter(rows, _PACKET_FIELDS)


def _discard_remnants(packets: np.ndarray) -> None:
    """A transport stream's packet that has lost its start has no timestamp, and is no frame."""
    is_remnant = np.isnan(packets["pts"])
    if is_remnant[0] or is_remnant.sum() > packets["is_flagged"].sum():
        return
    for index in np.flatnonzero(is_remnant):
        packets[index] = packets[index - 1]
        packets["is_keyframe"][index] = False
        packets["is_discarded"][index] = packets["fails_check"][index] = True


def _find_unreached_duration(container: InputContainer, seconds: np.ndarray) -> float | None:
    """The duration in the file's header, if no track reaches it. ``seconds`` are the video's."""
    if not container.duration or container.duration_estimation_method != "stream":
        return None
    declared_seconds = container.duration / av.time_base
    required_seconds = declared_seconds - _DURATION_TOLERANCE_SECONDS
    if seconds.max() >= required_seconds:
        return None
    # The last frame may be long, and the audio may outlast the video.
    period = np.median(np.diff(np.sort(seconds))) if len(seconds) > 1 else 0
    if seconds.max() + period >= required_seconds:
        return None
    start_seconds = min((container.start_time or 0) / av.time_base, 0)
    with open_media(container.name) as copy:
        for packet in demux_packets(copy):
            end = max(packet.pts or 0, packet.dts or 0) + (packet.duration or 0)
            if float(end * packet.time_base) - start_seconds >= required_seconds:
                return None
    return declared_seconds
