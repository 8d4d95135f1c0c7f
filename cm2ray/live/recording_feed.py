"""A finished video or audio file, replayed as quickly as the model runs."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from cm2ray.errors import UserError
from cm2ray.live.feed import AUDIO_BLOCK_SAMPLES, Reading, Report
from cm2ray.signals.audio import iterate_audio_blocks
from cm2ray.signals.audio_decoding import SAMPLE_RATE
from cm2ray.signals.frame_sources import VideoSource, open_recording
from cm2ray.signals.kinds import SensorKind
from cm2ray.signals.recordings import Recording
from cm2ray.signals.video import PredictionError


class RecordingFeed:
    """A ``Feed``."""

    is_live = False
    is_recording = True

    def __init__(self, recording: Recording, kind: SensorKind, report: Report) -> None:
        self._recording = recording
        self._kind = kind
        self._report = report

    def iterate_readings(self) -> Iterator[Reading]:
        frames = self._read_video() if self._kind == "video" else self._read_audio()
        return (Reading(seconds, time.monotonic(), content) for seconds, content in frames)

    def _read_video(self) -> Iterator[tuple[float, Any]]:
        with open_recording(self._recording) as source:
            if not (isinstance(source, VideoSource) and source.timeline.timed):
                raise UserError("it is no video with timestamps. Use `cm2ray predict --events`")
            for warning in source.warnings:
                self._report(warning)
            index = 0
            # After a `PredictionError`, the source has a corrected timeline and decodes again.
            while True:
                with suppress(PredictionError):
                    start_times = source.timeline.edges
                    for frame in islice(source.decode_frames(), index, None):
                        index += 1
                        if frame is None:
                            self._report("its corrupt frames are skipped")
                        else:
                            yield float(start_times[index - 1]), frame
                    return

    def _read_audio(self) -> Iterator[tuple[float, Any]]:
        for start, samples_CN in iterate_audio_blocks(self._recording):
            for offset in range(0, samples_CN.shape[1], AUDIO_BLOCK_SAMPLES):
                block = samples_CN[:, offset : offset + AUDIO_BLOCK_SAMPLES].T
                yield (start + offset) / SAMPLE_RATE, block
