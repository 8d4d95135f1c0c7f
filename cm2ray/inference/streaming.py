"""Predictions from frames, samples and blocks of audio, as they arrive from the sensors."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cm2ray.errors import UserError
from cm2ray.evaluation.event_decoding import EventDecoder
from cm2ray.evaluation.segments import Segment, WindowSettings
from cm2ray.evaluation.window_suppression import ScoredWindow
from cm2ray.inference.events import build_event_model, compute_probabilities, require_events
from cm2ray.inference.inputs import (
    CheckedSample,
    Inputs,
    list_rate_names,
    parse_frame_rate,
    prefix_errors,
    read_sample,
)
from cm2ray.inference.prediction import Prediction, PredictionBuilder
from cm2ray.inference.stream_buffers import Session, emit_warning
from cm2ray.model.model import Model, require_known_names
from cm2ray.signals.liveness import NoSignalError
from cm2ray.signals.signal import StreamWindow
from cm2ray.signals.video_signal import VideoSignal

_ROUNDING_SECONDS = 1e-6
_GRID_TOLERANCE_SECONDS = 1e-4
_EMPTY_WINDOWS_TO_WARN = 10
_MAX_UNDECIDED_WINDOWS = 8


def _select_grid_frames(window: StreamWindow, frame_count: int) -> StreamWindow:
    """The frame at the middle of each of ``frame_count`` equal parts of the window's time."""
    times = window.start + (np.arange(frame_count) + 0.5) * window.seconds / frame_count
    indices = np.searchsorted(window.timestamps, times + _GRID_TOLERANCE_SECONDS).clip(min=1) - 1
    frames = [window.frames[index] for index in indices.tolist()]
    return window._replace(frames=frames, timestamps=window.timestamps[indices])


def _count_grid_frames(model: Model) -> dict[str, int]:
    """The frames in a window of each camera whose windows can share encoded frames."""
    return {
        name: signal.clip.frames
        for name, signal in model.signals.items()
        if name in model.metadata.per_frame_sensors
        and isinstance(signal, VideoSignal)
        and not signal.clip.stride
    }


class Stream:
    """It keeps at most a few windows of small frames for each sensor, however long it runs.

    A jump in the timestamps starts a candidate session. The candidate replaces the current session
    once it has lasted a window, so one wrong timestamp cannot shift the stream's windows.
    """

    def __init__(self, model: Model, settings: WindowSettings, sample_rates: Inputs) -> None:
        require_known_names(sample_rates, list_rate_names(model.signals))
        self.window, self.step = model.metadata.get_window_lengths(settings)
        self._grid_frame_counts = _count_grid_frames(model)
        if self._grid_frame_counts and settings.step is None:
            # With a step of whole frame intervals, the next window has most of the same frames.
            interval = self.window / min(self._grid_frame_counts.values())
            self.step = interval * max(round(self.step / interval), 1)
        self._model = model.with_frame_caches()
        self._builder = PredictionBuilder(model.metadata, sliding_window=True)
        self._threshold = settings.threshold
        self.frame_encoders = {
            name: signal.create_frame_encoder(parse_frame_rate(name, sample_rates))
            for name, signal in model.signals.items()
        }
        self._current: Session | None = None
        self._candidate: Session | None = None
        self._empty_window_count = 0
        self._settings = replace(settings, step=self.step)
        self._latest: Session | None = None
        self._decoder: EventDecoder | None = None

    @property
    def max_event_delay(self) -> float:
        """The most seconds from an event's end until ``take_events`` has it."""
        return (_MAX_UNDECIDED_WINDOWS + 0.5) * self.window + 2 * self.step

    def take_events(self) -> list[Segment]:
        """The events that have been decided since the last call, in the times of ``push``."""
        require_events(self._model.metadata)
        return self._decoder.take_events() if self._decoder else []

    def get_open_event(self) -> Segment | None:
        """The event that has begun, up to where it is certain. It keeps its start and label."""
        return self._decoder.get_open_event() if self._decoder else None

    def finish_events(self) -> list[Segment]:
        """At the end of a feed: the remaining events, with any that is still under way."""
        if self._decoder:
            self._decoder.finish()
        return self.take_events()

    def push(self, seconds: float | None = None, /, **frames: Any) -> Prediction | None:
        """Add a frame for any of the sensors, taken at ``seconds`` on any clock, or else now.

        A time series gives one sample, in order or by channel name. A microphone gives a block.

        Once a step, this returns the prediction for the window that has just ended. If the
        timestamps have advanced by several steps, only the latest of those windows is scored.
        """
        now = time.monotonic() if seconds is None else seconds
        if not isinstance(now, int | float | np.number) or not math.isfinite(now):
            raise UserError("Give each frame by its sensor's name, after any time in seconds")
        now = float(now)
        require_known_names(frames, list(self.frame_encoders))
        encoded_frames = {
            name: self._encode_frame(name, frame)
            for name, frame in frames.items()
            if frame is not None
        }
        self.add_frames(now, encoded_frames)
        return self.predict_latest_window()

    def _encode_frame(self, name: str, frame: Any) -> Any:
        with prefix_errors(name, frame):
            return self.frame_encoders[name](frame)

    def add_frames(self, seconds: float, encoded_frames: Mapping[str, Any]) -> None:
        """Add results of ``frame_encoders``. This part of ``push`` runs no network."""
        for name in encoded_frames:
            with prefix_errors(name, None):
                if self._current:
                    self._current.buffers[name].require_in_order(seconds)
                if self._candidate and self._candidate.accepts(seconds):
                    self._candidate.buffers[name].require_in_order(seconds)
        session = self._latest = self._select_session(seconds)
        session.latest_seconds = max(session.latest_seconds, seconds)
        for name, content in encoded_frames.items():
            session.buffers[name].append(seconds, content)

    def predict_latest_window(self) -> Prediction | None:
        """The last part of ``push``. Without a new window it returns ``None``."""
        session = self._latest
        if session is None:
            return None
        delay = session.latest_seconds - session.next_window_end + _ROUNDING_SECONDS
        if delay < 0:
            return None
        if self._decoder and session is not self._current:
            self._decoder.finish()
        self._current = session
        self._candidate = None
        end = session.next_window_end + delay // self.step * self.step
        session.next_window_end = end + self.step
        return self._predict_window(session, end - _ROUNDING_SECONDS)

    def _select_session(self, now: float) -> Session:
        if self._current is None:
            self._current = Session(self.frame_encoders, self.window, now)
        if self._current.accepts(now):
            if self._candidate:
                self._candidate = None
                emit_warning(
                    f"Frames were dropped, because their timestamps are over {self.window:.3g} s "
                    "from those before and after them. Do all sensors use one clock?"
                )
            return self._current
        if self._candidate and not self._candidate.accepts(now):
            self._candidate = None
            self._count_empty_window()
        if self._candidate is None:
            self._candidate = Session(self.frame_encoders, self.window, now)
        return self._candidate

    def _predict_window(self, session: Session, end: float) -> Prediction | None:
        windows = {name: buffer.take_window(end) for name, buffer in session.buffers.items()}
        if not any(windows.values()):
            self._count_empty_window()
            self._add_event_window(end, np.empty(0), [])
            return None
        self._empty_window_count = 0
        clips = {}
        rejections = []
        for name, window in windows.items():
            if window is None:
                continue
            signal = self._model.signals[name]
            if frame_count := self._grid_frame_counts.get(name):
                window = _select_grid_frames(window, frame_count)
            clip = signal.build_clip(window)
            try:
                signal.validate_clip(clip)
            except UserError as error:
                # One bad window must not end a live feed.
                rejections.append(NoSignalError(str(error)).format_note(name))
            else:
                clips[name] = clip
        checked = read_sample(self._model, clips) if clips else CheckedSample({}, [], [])
        [scores] = self._model.compute_scores([checked.sample], sliding_window=True)
        modalities = list(checked.sample)
        self._add_event_window(end, scores, modalities)
        notes = checked.notes + rejections
        return self._apply_threshold(self._builder.build_prediction(scores, modalities, notes))

    def _add_event_window(self, end: float, scores: np.ndarray, modalities: list[str]) -> None:
        """The first window with a signal chooses the decoder's settings, by its modalities."""
        if not self._decoder and modalities and self._model.task.kind == "single_label":
            model = build_event_model(self._model.metadata, modalities, self._settings)
            self._decoder = EventDecoder(model, _MAX_UNDECIDED_WINDOWS * self.window)
        if self._decoder:
            probabilities = compute_probabilities(self._builder, scores, modalities)
            self._decoder.add_window(ScoredWindow(end - self.window, end, probabilities))
            self._decoder.decide_windows()

    def _count_empty_window(self) -> None:
        self._empty_window_count += 1
        if self._empty_window_count == _EMPTY_WINDOWS_TO_WARN:
            emit_warning(
                f"Frames come too rarely to fill a window of {self.window:.3g} s. "
                "Are their times in seconds, and on one clock?"
            )

    def _apply_threshold(self, prediction: Prediction) -> Prediction:
        threshold = self._builder.get_threshold(prediction.modalities, self._threshold)
        if prediction.labels is not None and self._threshold is not None:
            labels = [name for name, p in prediction.probabilities.items() if p >= threshold]
            prediction = replace(prediction, labels=labels)
        if prediction.probabilities and prediction.confidence < threshold:
            return replace(prediction, label=self._builder.unknown_label)
        return prediction
