"""Exact frames from video files.

Frame n is the n-th frame that a decoder outputs when it reads the file from the start.
Headers are not trusted, and nothing seeks. A scan of the packets, which costs no decoding,
predicts each frame's packet, and the one decoding pass checks that prediction as it goes.
If the check fails, the frames are counted by decoding and then read in a second pass.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import av
import numpy as np

from cm2ray.signals.decoding import TrackDecoder
from cm2ray.signals.packets import GAP_FACTOR, PacketScan, scan_packets
from cm2ray.signals.spans import Timeline, UnreadableClipError

_RATE_TOLERANCE = 0.002
_OFFSET_TOLERANCE_SECONDS = 0.001


class PredictionError(Exception):
    """The packets did not predict the frames. The track is now corrected, and can be read again."""


class VideoTrack:
    """One track of a local file. ``fps`` is the rate of a stream that carries none."""

    def __init__(self, path: str, track: str = "", sensor: str = "", fps: float | None = None):
        self._scan = scan_packets(path, track, sensor)
        self._fps = fps
        self._is_counted = False
        self._is_truncated = bool(self._scan.declared_seconds)
        order = self._scan.predict_display_order()
        self._set_order(self._count_frames() if order is None else order)

    @property
    def warnings(self) -> list[str]:
        scan = self._scan
        warnings = [scan.warning] if scan.warning else []
        if self._is_truncated:
            warning = f"it is truncated (cut short) after {self.timeline.num_frames} frames"
            if scan.declared_seconds:
                warning += f", but its header says {scan.declared_seconds:g} s"
            warnings.append(warning)
        rate_ratio = scan.frame_rate / self._fps if scan.frame_rate and self._fps else 1
        if not scan.has_timestamps and abs(rate_ratio - 1) > _RATE_TOLERANCE:
            warnings.append(f"its own frame rate, {scan.frame_rate:g}, is used instead of fps")
        return warnings

    @property
    def path(self) -> str:
        return self._scan.path

    def list_clock_offsets(self) -> list[float]:
        """The seconds that ``timeline`` adds to timestamps: at its start, and after each reset."""
        # Only decoding shows which packet holds the first frame.
        with suppress(PredictionError):
            next(self.decode_frames())
        timestamps = self._scan.packets["pts"][self._order] * self._scan.time_base
        if not self._scan.has_timestamps:
            return [-float(np.nan_to_num(timestamps[0]))]
        if not self._scan.has_clock_resets:
            return [-float(timestamps.min())]
        offsets = self.timeline.edges[:-1] - timestamps
        is_new = np.append(True, ~np.isclose(np.diff(offsets), 0, atol=_OFFSET_TOLERANCE_SECONDS))
        return offsets[is_new].tolist()

    def decode_frames(self) -> Iterator[av.VideoFrame | None]:
        """Yield each frame of ``timeline``, or ``None`` if it is lost to corruption."""
        decoded_frames = TrackDecoder(self._scan).decode_frames()
        if self._is_counted:
            yield from (frame for _, frame in islice(decoded_frames, len(self._order)))
            return
        for expected_index in self._order:
            decoded = next(decoded_frames, None)
            if decoded is None or decoded.packet_index != expected_index:
                break
            yield decoded.frame
        else:
            if next(decoded_frames, None) is None:
                return
        self._set_order(self._count_frames())
        raise PredictionError

    def _set_order(self, order: np.ndarray) -> None:
        if not len(order):
            raise UnreadableClipError("it has no frames that can be decoded")
        self._order = order
        self.timeline = _build_timeline(self._scan, order, self._scan.frame_rate or self._fps)

    def _count_frames(self) -> np.ndarray:
        """The index of each frame's packet, by decoding."""
        scan = self._scan
        decoder = TrackDecoder(scan)
        indices: list[int] = []
        lost_positions = []
        for packet_index, frame in decoder.decode_frames():
            if frame is None:
                lost_positions.append(len(indices))
            indices.append(packet_index)
        order = np.array(indices, int)
        self._is_counted = True
        self._is_truncated |= decoder.is_truncated
        if lost_positions:
            # If some packets have no frame, the number of lost frames is unknown.
            is_expected = ~scan.packets["is_discarded"] & (scan.groups > 0)
            if len(order) + decoder.is_truncated < is_expected.sum():
                raise UnreadableClipError(f"it is corrupt near frame {lost_positions[0]}")
        return _trim_truncated_end(scan, order) if self._is_truncated else order


def _trim_truncated_end(scan: PacketScan, order: np.ndarray) -> np.ndarray:
    """Drop the last frames if B-frames before them are missing, which would shift their indices."""
    first_doubtful = max(len(order) - scan.reorder_depth, 1)
    if not scan.has_display_timestamps or len(order) < 2:
        return order[:first_doubtful]
    intervals = np.diff(scan.packets["pts"][order])
    for position in range(first_doubtful, len(order)):
        if not 0 <= intervals[position - 1] <= GAP_FACTOR * np.median(intervals):
            return order[:position]
    return order


def _build_timeline(scan: PacketScan, order: np.ndarray, frame_rate: float | None) -> Timeline:
    if not scan.has_timestamps or len(order) == 1:
        return Timeline.from_frame_rate(len(order), frame_rate)
    timestamps = scan.packets["pts"][order]
    if scan.has_clock_resets:
        timestamps = _remove_backward_steps(timestamps)
    else:
        # AVI's timestamps belong to the packets, in decoding order.
        timestamps = np.sort(timestamps)
    return Timeline.from_start_times((timestamps - timestamps[0]) * scan.time_base)


def _remove_backward_steps(timestamps: np.ndarray) -> np.ndarray:
    """Interpolate single wrong timestamps, and continue after one frame at a clock reset."""
    timestamps = timestamps.copy()
    for step in np.flatnonzero(np.diff(timestamps) < 0):
        for index in (step + 1, step):
            if 0 < index < len(timestamps) - 1 and timestamps[index - 1] < timestamps[index + 1]:
                timestamps[index] = (timestamps[index - 1] + timestamps[index + 1]) / 2
                break
    intervals = np.diff(timestamps)
    intervals[intervals < 0] = np.median(np.abs(intervals))
    return np.append(0, np.cumsum(intervals))


def decode_video(path: str) -> Iterator[av.VideoFrame]:
    """Every frame of the default video track, in order."""
    for index, (_, frame) in enumerate(TrackDecoder(scan_packets(path)).decode_frames()):
        if frame is None:
            raise UnreadableClipError(f"it is corrupt near frame {index}")
        yield frame
