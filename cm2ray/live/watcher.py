"""``cm2ray watch``: a thread reads each feed, and the calling thread runs the model."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from threading import Event, Thread

from cm2ray.errors import UserError, prefix_user_errors
from cm2ray.evaluation.segments import WindowSettings
from cm2ray.inference.events import require_events
from cm2ray.inference.inputs import list_rate_names, parse_frame_rate
from cm2ray.inference.streaming import Stream
from cm2ray.live.clock import FeedClock, Origin
from cm2ray.live.event_lines import EventAnnouncer, Line
from cm2ray.live.feed import Feed, FeedInterruptedError, Reading, Report
from cm2ray.live.line_source import STANDARD_INPUT
from cm2ray.live.merging import FeedMerger
from cm2ray.live.sources import create_feed
from cm2ray.model.model import Model, require_known_names
from cm2ray.signals.audio_decoding import SAMPLE_RATE

_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 0.5
_REPEAT_REPORT_SECONDS = 60
# While readings have been queued for longer than this, windows are skipped.
_MAX_LAG_SECONDS = 1


class Watcher:
    """``arguments`` has a source for any of the sensors, and any ``NAME_sample_rate``."""

    def __init__(
        self,
        model: Model,
        arguments: Mapping[str, str],
        settings: WindowSettings,
        timeout_seconds: float,
        report: Report,
    ) -> None:
        require_events(model.metadata)
        require_known_names(arguments, list(model.signals), list_rate_names(model.signals))
        self._timeout_seconds = timeout_seconds
        self._report = report
        self._report_times: dict[tuple[str, str], float] = {}
        self._feeds = self._create_feeds(model, arguments)
        microphones = (name for name, signal in model.signals.items() if signal.kind == "audio")
        sample_rates = {f"{name}_sample_rate": SAMPLE_RATE for name in microphones}
        self._stream = Stream(model, settings, sample_rates)
        self._is_live = any(feed.is_live for feed in self._feeds.values())
        recordings = [name for name, feed in self._feeds.items() if feed.is_recording]
        if recordings and self._is_live:
            raise UserError(
                f"{recordings[0]} is a recording, which cannot be aligned with a live feed. "
                "Give only recordings, or only live feeds"
            )
        timeouts = dict.fromkeys(self._feeds, timeout_seconds) | dict.fromkeys(recordings, math.inf)
        self._merger = FeedMerger(timeouts, self._is_live)
        self._origin = Origin()
        self._silent_sensors: set[str] = set()
        self._latest_seconds = -math.inf
        self._has_notes = False

    def watch_feeds(self, write_line: Callable[[Line], None], is_stopped: Event) -> None:
        """Returns once all feeds are finished or ``is_stopped`` is set. It ends the open event."""
        convert_to_datetime = self._origin.convert_to_datetime if self._is_live else None
        announcer = EventAnnouncer(write_line, convert_to_datetime)
        for sensor, feed in self._feeds.items():
            Thread(target=self._run_feed, args=(sensor, feed), daemon=True).start()
        try:
            while not (self._merger.is_finished or is_stopped.is_set()):
                if item := self._merger.take_reading(_POLL_SECONDS):
                    self._add_reading(*item)
                self._report_silent_feeds()
                if self._merger.has_outage:
                    announcer.announce_events(self._stream.finish_events(), None)
                announcer.announce_events(self._stream.take_events(), self._stream.get_open_event())
        finally:
            announcer.announce_events(self._stream.finish_events(), None)

    def _create_feeds(self, model: Model, arguments: Mapping[str, str]) -> dict[str, Feed]:
        sources = {name: arguments[name] for name in model.signals if name in arguments}
        if not sources:
            raise UserError(f"Give a feed for at least one of: {', '.join(model.signals)}")
        if list(sources.values()).count(STANDARD_INPUT) > 1:
            raise UserError("Only one sensor can read standard input. Give the others named pipes")
        feeds = {}
        for sensor, source in sources.items():
            sample_rate = parse_frame_rate(sensor, arguments)
            report = partial(self._report_rarely, sensor)
            with prefix_user_errors(sensor):
                feeds[sensor] = create_feed(
                    sensor,
                    model.signals[sensor],
                    source,
                    sample_rate,
                    self._timeout_seconds,
                    report,
                )
        if unused := [name for name, side in model.sides.items() if side.extractor.kind != "flow"]:
            self._report(f"These events are without {', '.join(unused)}.")
        return feeds

    def _run_feed(self, sensor: str, feed: Feed) -> None:
        follows_arrival = self._is_live and len(self._feeds) > 1
        clock = FeedClock(self._origin, follows_arrival, feed.is_recording)
        try:
            with prefix_user_errors(sensor):
                while not self._read_feed(sensor, feed, clock):
                    clock.restart()
                    time.sleep(_RECONNECT_SECONDS)
        except Exception as error:
            self._merger.finish_feed(sensor, error)
        else:
            self._merger.finish_feed(sensor)

    def _read_feed(self, sensor: str, feed: Feed, clock: FeedClock) -> bool:
        """Returns whether the feed is finished."""
        try:
            for reading in feed.iterate_readings():
                seconds = clock.convert_time(reading)
                if seconds is None:
                    continue
                content = self._stream.frame_encoders[sensor](reading.content)
                if self._merger.put_reading(sensor, Reading(seconds, time.monotonic(), content)):
                    self._report_rarely(sensor, "frames are dropped, because the model is too slow")
        except FeedInterruptedError as error:
            self._report_rarely(sensor, f"{error}. Reconnecting")
            return False
        return True

    def _add_reading(self, sensor: str, reading: Reading) -> None:
        if reading.seconds < self._latest_seconds - self._stream.window:
            self._report_rarely(sensor, "it lags the other feeds by over a window, and is left out")
            return
        self._latest_seconds = max(self._latest_seconds, reading.seconds)
        self._stream.add_frames(reading.seconds, {sensor: reading.content})
        is_behind = self._is_live and time.monotonic() - reading.arrival > _MAX_LAG_SECONDS
        if is_behind:
            self._report_rarely(
                "", "Windows are skipped, because the model is slower than the feed"
            )
        elif prediction := self._stream.predict_latest_window():
            # A note may have a measured value, which differs in every window.
            if not self._has_notes:
                for note in prediction.notes:
                    self._report(note)
            self._has_notes = bool(prediction.notes)

    def _report_silent_feeds(self) -> None:
        silent_sensors = self._merger.list_silent_feeds()
        for sensor in sorted(silent_sensors - self._silent_sensors):
            self._report(
                f"{sensor}: no data for {self._timeout_seconds:g} s. Waiting; Ctrl-C stops."
            )
        for sensor in sorted(self._silent_sensors - silent_sensors):
            self._report(f"{sensor}: data arrives again.")
        self._silent_sensors = silent_sensors

    def _report_rarely(self, sensor: str, message: str) -> None:
        now = time.monotonic()
        if now - self._report_times.get((sensor, message), -math.inf) > _REPEAT_REPORT_SECONDS:
            self._report_times[sensor, message] = now
            self._report(f"{sensor}: {message}." if sensor else f"{message}.")
