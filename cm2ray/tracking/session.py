"""What one command tells its trackers: a run for the output, and a run for each trial."""

import json
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched
from operator import methodcaller
from typing import Any, NamedTuple

from cm2ray.escaping import redact_uri_credentials
from cm2ray.tracking.curve_buffer import CurveBuffer, Row, log_new_points
from cm2ray.tracking.identity import RunIdentity
from cm2ray.tracking.interface import EndState, RunInfo, Tracker, TrackerRun
from cm2ray.tracking.sender import Sender

_SEND_INTERVAL_SECONDS = 5
_MAX_POINTS_PER_UPDATE = 500


@dataclass(frozen=True)
class RunDescription:
    """``settings`` decide the model and identify the run. ``properties`` may change on a rerun."""

    output: str
    name: str
    tags: Mapping[str, str]
    settings: Mapping[str, Any]
    properties: Mapping[str, Any]


class TrackedSearch(NamedTuple):
    """One stage's search. ``get_values`` returns the values of the trial with a given name."""

    stage: str
    key: str
    get_values: Callable[[str], Mapping[str, object]]


class TrialResult(NamedTuple):
    name: str
    state: EndState
    results: Mapping[str, float]
    error: str
    epochs: Sequence[Row]
    steps: Sequence[Row]


def _flatten_tree(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            for inner_key, inner_value in _flatten_tree(value, separator).items():
                flat[f"{key}{separator}{inner_key}"] = inner_value
        elif isinstance(value, list | tuple):
            flat[key] = redact_uri_credentials(json.dumps(value, ensure_ascii=False))
        elif isinstance(value, str):
            flat[key] = redact_uri_credentials(value)
        else:
            flat[key] = value
    return flat


class TrackingSession:
    """No method waits for a tracker. ``log_report`` may be called from another thread."""

    def __init__(self, description: RunDescription, senders: Sequence[Sender]) -> None:
        self._senders = senders
        self._identity = RunIdentity(description.output, description.settings)
        self._main_run = RunInfo(self._identity.run_id, description.name, description.tags)
        self._lock = threading.RLock()
        self._open_runs: dict[str, RunInfo] = {}
        self._ended_trial_names: set[str] = set()
        self._buffers: dict[str, CurveBuffer] = defaultdict(CurveBuffer)
        self._last_send_seconds = time.monotonic()
        self._prefixes_by_title: dict[str, str] = {}
        self._search: TrackedSearch | None = None
        self._open_run(self._main_run, description.settings, description.properties)

    def start_stage(self, title: str, key: str) -> None:
        """Send the reports with this ``title`` to the main run."""
        name = re.sub(r"[^\w+.=]+", "-", title).strip("-")
        with self._lock:
            self._prefixes_by_title[title] = f"{self._identity.claim_curve_name(name, key)}/"

    def log_stage(self, title: str, key: str, epochs: Sequence[Row], steps: Sequence[Row]) -> None:
        """Complete a finished stage's curves, which may come from the cache."""
        with self._lock:
            self.start_stage(title, key)
            self._log_rows(self._main_run, self._prefixes_by_title[title], epochs, steps)

    def log_report(self, title: str, row: Row, is_epoch: bool) -> None:
        """``title`` is a started stage's, or the name of a trial of the current search."""
        with self._lock:
            prefix = self._prefixes_by_title.get(title, "")
            if not prefix and title in self._ended_trial_names:
                return
            info = self._main_run if prefix else self._open_trial(title)
            if is_epoch:
                self._buffers[info.id].add_epochs(prefix, [row])
            else:
                self._buffers[info.id].add_steps(prefix, [row])
            if is_epoch or time.monotonic() - self._last_send_seconds >= _SEND_INTERVAL_SECONDS:
                self._last_send_seconds = time.monotonic()
                for open_run in self._open_runs.values():
                    self._send_points(open_run)

    def start_search(self, search: TrackedSearch) -> None:
        """Trials of an earlier search of the same stage have the same names, so mark them."""
        with self._lock:
            self._search = search
            for trial in self._identity.pop_other_trials(search.stage, search.key):
                info = self._describe_trial(trial.id, trial.name)
                self._set_properties(info, {"superseded": True, "winner": False})
                self._finish_run(info, trial.state)

    def log_trial(self, trial: TrialResult) -> None:
        with self._lock:
            info = self._open_trial(trial.name)
            self._log_rows(info, "", trial.epochs, trial.steps)
            self._submit(info, methodcaller("log_results", trial.results))
            self._set_properties(info, {"error": trial.error})
            self._finish_run(info, trial.state)
            self._identity.save_trial_state(info.id, trial.state)
            self._ended_trial_names.add(trial.name)

    def mark_winner(self, name: str) -> None:
        with self._lock:
            assert self._search
            info = self._claim_trial(name)
            self._set_properties(info, {"winner": True})
            self._finish_run(info, "finished")
            self._set_properties(self._main_run, {"winners": {self._search.stage: name}})

    def log_results(
        self, metrics: Mapping[str, Any], properties: Mapping[str, Any], files: Mapping[str, bytes]
    ) -> None:
        """``metrics`` is what ``metrics.json`` holds."""
        results = {
            key: float(value)
            for key, value in _flatten_tree(metrics, "/").items()
            if isinstance(value, int | float)
        }
        self._submit(self._main_run, methodcaller("log_results", results))
        self._set_properties(self._main_run, properties)
        for name, content in files.items():
            self._submit(self._main_run, methodcaller("log_file", name, content))

    def finish(self, state: EndState) -> None:
        """End the main run, and before it the trials that were under way."""
        with self._lock:
            for info in reversed(list(self._open_runs.values())):
                self._finish_run(info, state)

    def _describe_trial(self, trial_id: str, name: str) -> RunInfo:
        return RunInfo(trial_id, name, self._main_run.tags, self._main_run)

    def _claim_trial(self, name: str) -> RunInfo:
        assert self._search, f"{name!r} is neither a stage nor a trial"
        trial_id = self._identity.claim_trial_id(self._search.stage, self._search.key, name)
        return self._describe_trial(trial_id, name)

    def _open_trial(self, name: str) -> RunInfo:
        info = self._claim_trial(name)
        if self._search and info.id not in self._open_runs:
            properties = {"stage": self._search.stage, "superseded": False, "winner": False}
            self._open_run(info, self._search.get_values(name), properties)
        return info

    def _open_run(
        self, info: RunInfo, settings: Mapping[str, Any], properties: Mapping[str, Any]
    ) -> None:
        self._open_runs[info.id] = info
        self._submit(info, methodcaller("log_settings", _flatten_tree(settings)))
        self._set_properties(info, {**properties, "state": "running"})

    def _finish_run(self, info: RunInfo, state: EndState) -> None:
        self._send_points(info)
        self._set_properties(info, {"state": state})
        self._open_runs.pop(info.id, None)
        for sender in self._senders:
            sender.finish_run(info, state)

    def _log_rows(
        self, info: RunInfo, prefix: str, epochs: Iterable[Row], steps: Iterable[Row]
    ) -> None:
        self._buffers[info.id].add_steps(prefix, steps)
        self._buffers[info.id].add_epochs(prefix, epochs)
        self._send_points(info)

    def _send_points(self, info: RunInfo) -> None:
        all_points = self._buffers[info.id].pop_points()
        for points in batched(all_points, _MAX_POINTS_PER_UPDATE, strict=False):
            self._submit(info, partial(log_new_points, points=points))

    def _set_properties(self, info: RunInfo, properties: Mapping[str, Any]) -> None:
        self._submit(info, methodcaller("set_properties", _flatten_tree(properties)))

    def _submit(self, info: RunInfo, apply: Callable[[TrackerRun], None]) -> None:
        for sender in self._senders:
            sender.submit(info, apply)


@contextmanager
def open_session(
    description: RunDescription, trackers: Mapping[str, Tracker], on_warning: Callable[[str], None]
) -> Iterator[TrackingSession]:
    senders = [Sender(name, tracker, on_warning) for name, tracker in trackers.items()]
    session = TrackingSession(description, senders)
    with ExitStack() as stack:
        for sender in senders:
            sender.start()
            stack.callback(sender.close)
        try:
            yield session
        except Exception:
            session.finish("failed")
            raise
        except BaseException:
            session.finish("stopped")
            raise
        session.finish("finished")
