"""A recording's activity curve: how much its signal changes in each step of a common time grid.

Only the curve is kept in memory, never the recording's samples or frames.
Axes: N samples, C channels.
"""

import math
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import av
import cv2
import numpy as np

from cm2ray.signals.audio import iterate_audio_blocks
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.channel_groups import find_vectors, group_channels
from cm2ray.signals.frame_sources import FrameSource, VideoSource, open_recording
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.pixels import extract_readings
from cm2ray.signals.recordings import Recording
from cm2ray.signals.sample_stream import SampleStream
from cm2ray.signals.series import Channel
from cm2ray.signals.series_reading import open_series_stream
from cm2ray.signals.series_spans import StreamExtent
from cm2ray.signals.spans import UnreadableClipError
from cm2ray.signals.video import PredictionError

STEPS_PER_SECOND = 20

# One wrong timestamp could otherwise make the curve exhaust the memory.
_MAX_DAYS = 14
_MAX_SECONDS = _MAX_DAYS * 86_400
# A longer interval between samples is a gap, in which the activity is unknown.
_MAX_INTERVAL_SECONDS = 1.5
# Faster samples are averaged, because their differences would be mostly noise.
_MAX_SAMPLE_RATE = 60
_THUMBNAIL_SIZE = (64, 48)


class Activity(NamedTuple):
    """``values`` is float32 with one value for each step, in any unit, and NaN in gaps.

    ``seconds`` is the recording's duration, or 0 if it has no timestamps.
    ``measures_motion`` is true for a video, and for a table of mostly x, y, z vectors.
    """

    values: np.ndarray
    seconds: float
    measures_motion: bool


_UNTIMED = Activity(np.zeros(0, np.float32), 0, measures_motion=False)


class _CurveBuilder:
    """Spreads each change evenly over the steps between its two samples."""

    def __init__(self) -> None:
        self._changes = array("f")
        self._coverage = array("f")

    def add_changes(self, timestamps: np.ndarray, changes: np.ndarray) -> None:
        """``changes[i]`` occurs from ``timestamps[i]`` to ``timestamps[i + 1]``."""
        if timestamps[-1] > _MAX_SECONDS:
            raise UnreadableClipError(f"it lasts over {_MAX_DAYS} days")
        positions = timestamps * STEPS_PER_SECOND
        edges = np.arange(max(math.floor(positions[0]), 0), math.ceil(positions[-1]) + 1)
        if len(edges) < 2:
            return
        is_known = np.diff(timestamps) <= _MAX_INTERVAL_SECONDS
        for totals, amounts in ((self._changes, changes), (self._coverage, np.diff(positions))):
            missing_count = max(edges[-1] - len(totals), 0)
            totals.frombytes(bytes(totals.itemsize * missing_count))
            cumulative = np.append(0, np.cumsum(np.where(is_known, amounts, 0), dtype=float))
            step_amounts = np.diff(np.interp(edges, positions, cumulative))
            np.frombuffer(totals, np.float32)[edges[0] : edges[-1]] += step_amounts

    def build_curve(self) -> np.ndarray:
        coverage = np.array(self._coverage, np.float32)
        coverage[coverage < 0.5] = np.nan
        return np.array(self._changes, np.float32) / coverage


def read_activity(recording: Recording, kind: SensorKind) -> Activity:
    """Raises ``UnreadableClipError`` if the recording cannot be read."""
    if kind == "video":
        return _read_video_activity(recording)
    if kind == "series":
        return _read_series_activity(recording)
    return _read_audio_activity(recording)


def _read_video_activity(recording: Recording) -> Activity:
    with open_recording(recording) as source:
        while True:
            # The source corrects its timeline before it raises this error.
            with suppress(PredictionError):
                return _measure_frames(source)


def _iterate_frames(source: FrameSource) -> Iterator[av.VideoFrame | None]:
    if isinstance(source, VideoSource):
        return source.decode_frames()
    return map(source.read_frame, range(source.timeline.num_frames))


def _create_thumbnail(frame: av.VideoFrame) -> np.ndarray:
    pixels = extract_readings(frame)
    if pixels is None:
        pixels = frame.to_ndarray(format="gray")
    thumbnail = cv2.resize(pixels, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return thumbnail.astype(np.float32)


def _measure_frames(source: FrameSource) -> Activity:
    timeline = source.timeline
    if timeline.seconds is None:
        return _UNTIMED
    changes = np.full(timeline.num_frames, np.nan)
    previous_thumbnail = None
    for index, frame in enumerate(_iterate_frames(source)):
        if frame is None:
            continue
        thumbnail = _create_thumbnail(frame)
        if previous_thumbnail is None:
            previous_thumbnail = thumbnail
        changes[index] = np.abs(thumbnail - previous_thumbnail).mean()
        previous_thumbnail = thumbnail
    is_decoded = ~np.isnan(changes)
    if not is_decoded.any():
        raise UnreadableClipError("it has no frames that can be decoded")
    builder = _CurveBuilder()
    builder.add_changes(timeline.edges[:-1][is_decoded], changes[is_decoded][1:])
    return Activity(builder.build_curve(), timeline.seconds, measures_motion=True)


def _read_audio_activity(recording: Recording) -> Activity:
    builder = _CurveBuilder()
    seconds = 0.0
    for start, samples_CN in iterate_audio_blocks(recording):
        timestamps = (start + np.arange(samples_CN.shape[1])) / SAMPLE_RATE
        builder.add_changes(timestamps, np.abs(np.diff(samples_CN)).mean(axis=0))
        seconds = (start + samples_CN.shape[1]) / SAMPLE_RATE
    return Activity(builder.build_curve(), seconds, measures_motion=False)


def _fill_forward(values_NC: np.ndarray) -> np.ndarray:
    """Replace NaN by the channel's previous value, if it has one."""
    is_missing_NC = np.isnan(values_NC)
    if not is_missing_NC.any():
        return values_NC
    indices_NC = np.where(is_missing_NC, 0, np.arange(len(values_NC))[:, None])
    return np.take_along_axis(values_NC, np.maximum.accumulate(indices_NC), axis=0)


def _average_runs(values: np.ndarray, run_length: int) -> np.ndarray:
    """The mean of each ``run_length`` rows. The last run may be shorter."""
    starts = np.arange(0, len(values), run_length)
    lengths = np.diff(starts, append=len(values))
    return np.add.reduceat(values, starts) / lengths[:, None]


def _iterate_overlapping_rows(stream: SampleStream, extent: StreamExtent) -> Iterator[np.ndarray]:
    """Blocks of rows of a timestamp and the channels. Each repeats the previous one's last row."""
    run_length = max(round(1 / (stream.first_interval * _MAX_SAMPLE_RATE)), 1)
    last_row = np.zeros((0, 1 + len(stream.channels)))
    for block in stream.blocks:
        extent.add_block(block)
        rows = _fill_forward(np.concatenate([last_row, np.column_stack(block)]))
        rows = np.concatenate([last_row, _average_runs(rows[len(last_row) :], run_length)])
        last_row = rows[-1:]
        yield rows


def _is_mostly_vectors(channels: tuple[Channel, ...]) -> bool:
    vector_count = sum(len(vector) == 3 for vector in find_vectors(channels))
    return 3 * vector_count > len(channels) / 2


def _read_series_activity(recording: Recording) -> Activity:
    """Each vector or lone channel is divided by its mean change so far, so units do not matter."""
    builder = _CurveBuilder()
    with open_series_stream(recording) as stream:
        if not stream.is_timed:
            return _UNTIMED
        groups = group_channels(stream.channels)
        group_totals = np.zeros(len(groups))
        change_count = 0
        extent = StreamExtent(stream)
        for rows in _iterate_overlapping_rows(stream, extent):
            differences_NC = np.nan_to_num(np.diff(rows[:, 1:], axis=0))
            norms = [np.linalg.norm(differences_NC[:, group], axis=1) for group in groups]
            group_changes = np.column_stack(norms)
            group_totals += group_changes.sum(axis=0)
            change_count += len(group_changes)
            weights = change_count / np.where(group_totals > 0, group_totals, np.inf)
            builder.add_changes(rows[:, 0], (group_changes * weights).sum(axis=1))
    measures_motion = _is_mostly_vectors(stream.channels)
    return Activity(builder.build_curve(), extent.compute_duration(), measures_motion)
