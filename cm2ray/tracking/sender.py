"""Calls one tracker in a thread, so that the tracker can neither delay nor fail a run."""

import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from cm2ray.tracking.interface import EndState, RunInfo, Tracker, TrackerRun
from cm2ray.tracking.redaction import describe_error

RETRY_SECONDS = 5.0
# At exit, the limits on the time without a completed update, and on the total time.
STALL_TIMEOUT_SECONDS = 20.0
EXIT_TIMEOUT_SECONDS = 120.0
# An update of an open run gets this many attempts, so that it cannot block all later ones.
_MAX_ATTEMPTS = 120
_POLL_SECONDS = 0.05


class _Update(NamedTuple):
    info: RunInfo
    apply: Callable[[TrackerRun], None]
    closes_run: bool = False


class Sender:
    """Applies updates in order. It retries after a transient error, and otherwise skips one."""

    def __init__(self, name: str, tracker: Tracker, on_warning: Callable[[str], None]) -> None:
        self._name = name
        self._tracker = tracker
        self._on_warning = on_warning
        self._has_warned = False
        self._updates: queue.Queue[_Update] = queue.Queue()
        self._open_runs: dict[str, TrackerRun] = {}
        self._is_closing = threading.Event()
        self._last_progress_seconds = time.monotonic()
        # A daemon, because a call that hangs must not prevent the process from exiting.
        self._thread = threading.Thread(target=self._process_updates, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, info: RunInfo, apply: Callable[[TrackerRun], None]) -> None:
        self._updates.put(_Update(info, apply))

    def finish_run(self, info: RunInfo, state: EndState) -> None:
        self._updates.put(_Update(info, lambda run: run.finish(state), closes_run=True))

    def close(self) -> None:
        """Wait for the remaining updates while they make progress, and discard the rest."""
        self._last_progress_seconds = start_seconds = time.monotonic()
        self._is_closing.set()
        self._updates.shutdown()
        while self._thread.is_alive():
            now_seconds = time.monotonic()
            is_stalled = now_seconds - self._last_progress_seconds > STALL_TIMEOUT_SECONDS
            if is_stalled or now_seconds - start_seconds > EXIT_TIMEOUT_SECONDS:
                self._updates.shutdown(immediate=True)
                self._warn("it timed out")
                return
            self._thread.join(_POLL_SECONDS)

    def _process_updates(self) -> None:
        while True:
            try:
                update = self._updates.get()
            except queue.ShutDown:
                return
            self._deliver_update(update)
            if update.closes_run:
                self._open_runs.pop(update.info.id, None)

    def _deliver_update(self, update: _Update) -> None:
        run_id = update.info.id
        attempt_count = 0
        while attempt_count < _MAX_ATTEMPTS:
            is_last_attempt = self._is_closing.is_set()
            try:
                if run_id not in self._open_runs:
                    self._open_runs[run_id] = self._tracker.open_run(update.info)
                attempt_count += 1
                update.apply(self._open_runs[run_id])
                self._last_progress_seconds = time.monotonic()
                return
            # Whatever a tracker's library raises, the run must continue.
            except Exception as error:
                self._warn(describe_error(error))
                if is_last_attempt or not self._tracker.is_transient(error):
                    return
            self._is_closing.wait(RETRY_SECONDS)

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._on_warning(
                f"Tracking with {self._name} may be incomplete: {cause}. The run is not affected."
            )
