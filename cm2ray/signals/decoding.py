"""Decoding a video track so that no corrupt frame is returned, and no lost frame goes unnoticed.

A corrupt packet loses its own frame and all that may refer to it, up to the next keyframe.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.video.frame import PictureType

from cm2ray.signals.containers import DECODER_OPTIONS, demux_packets, open_media
from cm2ray.signals.packets import PacketScan
from cm2ray.signals.pixels import validate_frame, validate_frame_size

_MAX_CONSECUTIVE_B_FRAMES = 16
# These decoders do not flag the frames in which they conceal errors, so they must raise.
_STRICT_OPTIONS = {"err_detect": "explode"}
_OPTIONS_BY_CODEC = {
    "hevc": _STRICT_OPTIONS,
    "mjpeg": _STRICT_OPTIONS,
    # With frame threads, an error would be reported for a later packet.
    "libdav1d": {"max_frame_delay": "1"},
}
# Many cameras write malformed supplemental information, which a strict decoder would reject.
_HEVC_SEI_FILTER = "filter_units=remove_types=39|40"


class DecodedFrame(NamedTuple):
    """``frame`` is ``None`` if it is lost to corruption."""

    packet_index: int
    frame: av.VideoFrame | None


def configure_decoder(stream: av.VideoStream) -> None:
    stream.cctx.options = {**DECODER_OPTIONS, **_OPTIONS_BY_CODEC.get(stream.cctx.name, {})}


class TrackDecoder:
    """One pass over a track. ``is_truncated`` becomes true if its last packet is incomplete."""

    def __init__(self, scan: PacketScan) -> None:
        self.is_truncated = False
        self._scan = scan
        self._is_lost = np.zeros(len(scan), bool)
        self._is_returned = np.zeros(len(scan), bool)
        self._unreported_indices: list[int] = []
        # A file that was cut from a longer one may start with packets that refer to removed ones.
        self._has_started = bool(scan.packets["is_keyframe"][0])

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield every frame in display order, the lost ones included."""
        # A B-frame precedes its reference, whose corruption is only flagged when it is displayed.
        b_frames: list[av.VideoFrame] = []
        max_held_count = _MAX_CONSECUTIVE_B_FRAMES if self._scan.reorder_depth else 0
        for frame in filter(self._is_displayed, self._decode_packets()):
            validate_frame(frame)
            if frame.is_corrupt:
                self._mark_corrupt(_get_packet_index(frame))
            b_frames.append(frame)
            if frame.pict_type != PictureType.B or len(b_frames) > max_held_count:
                yield from self._release_frames(b_frames)
                b_frames = []
        yield from self._release_frames(b_frames)
        yield from self._report_lost_frames(len(self._scan) + 1)

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        """Each frame's ``pts`` is the index of its packet."""
        with open_media(self._scan.path) as container:
            stream = container.streams[self._scan.stream_index]
            assert isinstance(stream, av.VideoStream)
            configure_decoder(stream)
            codec = stream.cctx
            packet_filter = None
            if codec.name == "hevc":
                # The filter also changes the framing, so it updates the stream's parameters.
                packet_filter = BitStreamFilterContext(_HEVC_SEI_FILTER, stream, stream)
            is_corrupt = self._scan.is_corrupt
            # A file that is still being written may have grown since its scan.
            packets = zip(range(len(self._scan)), demux_packets(container, stream), strict=False)
            for index, packet in packets:
                if is_corrupt[index]:
                    self._mark_corrupt(index)
                if self._is_lost[index]:
                    continue
                if index and self._is_lost[index - 1] and packet.is_keyframe:
                    yield from _drain_decoder(codec)
                packet.pts = index
                try:
                    for part in packet_filter.filter(packet) if packet_filter else [packet]:
                        yield from codec.decode(part)
                except av.FFmpegError:
                    validate_frame_size(codec.width, codec.height)
                    self._mark_corrupt(index)
            yield from _drain_decoder(codec)

    def _is_displayed(self, frame: av.VideoFrame) -> bool:
        is_intra = frame.pict_type == PictureType.I and not frame.is_corrupt
        if is_intra or self._scan.groups[_get_packet_index(frame)] > 0:
            self._has_started = True
        return self._has_started

    def _mark_corrupt(self, index: int) -> None:
        scan = self._scan
        if self._is_lost[index] or (scan.groups[index] == 0 and not self._has_started):
            return
        if index == len(scan) - 1:
            self._is_lost[index] = self.is_truncated = True
            return
        start = int(scan.keyframe_indices[index])
        stop = int(np.searchsorted(scan.keyframe_indices, start, "right"))
        # Earlier packets are intact. Those that are displayed among the lost frames are given up
        # too, so that the lost frames are consecutive.
        earlier = np.arange(start, index)
        timestamps = scan.packets["pts"]
        is_displayed_first = timestamps[earlier] < timestamps[index:stop].min()
        is_displayed_first &= scan.has_display_timestamps
        lost_indices = [*earlier[~is_displayed_first], *range(index, stop)]
        leading_index = stop + 1
        while leading_index < len(scan) and scan.is_leading[leading_index]:
            lost_indices.append(leading_index)
            leading_index += 1
        for lost_index in sorted(lost_indices, key=timestamps.__getitem__):
            is_accounted_for = self._is_lost[lost_index] or self._is_returned[lost_index]
            if not (is_accounted_for or scan.packets["is_discarded"][lost_index]):
                self._unreported_indices.append(lost_index)
            self._is_lost[lost_index] = True

    def _release_frames(self, frames: list[av.VideoFrame]) -> Iterator[DecodedFrame]:
        for frame in frames:
            index = _get_packet_index(frame)
            if self._is_lost[index]:
                continue
            if self._unreported_indices:
                yield from self._report_lost_frames(self._scan.groups[index])
            self._is_returned[index] = True
            yield DecodedFrame(index, frame)

    def _report_lost_frames(self, next_group: int) -> Iterator[DecodedFrame]:
        """Yield the lost frames of the groups of pictures before ``next_group``."""
        groups = self._scan.groups
        indices = sorted(self._unreported_indices, key=groups.__getitem__)
        self._unreported_indices = [index for index in indices if groups[index] >= next_group]
        yield from (DecodedFrame(index, None) for index in indices if groups[index] < next_group)


def _get_packet_index(frame: av.VideoFrame) -> int:
    assert frame.pts is not None, "a decoder copies each packet's pts to its frame"
    return frame.pts


def _drain_decoder(codec: av.VideoCodecContext) -> Iterator[av.VideoFrame]:
    """Yield the delayed frames, and reset the decoder as a seek does."""
    with suppress(av.FFmpegError):
        yield from codec.decode(None)
    codec.flush_buffers()
