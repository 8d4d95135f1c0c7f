"""The file in ``output`` that lets a later command continue the same runs of a tracker."""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from cm2ray import storage
from cm2ray.records import read_record, write_record
from cm2ray.tracking.interface import EndState

_FILE_NAME = "tracking.json"


class RecordedTrial(NamedTuple):
    id: str
    name: str
    state: EndState


class RunIdentity:
    """Other ``settings`` in the same ``output`` are another run."""

    def __init__(self, output: str, settings: Mapping[str, object]) -> None:
        self._uri = f"{output}/{_FILE_NAME}"
        # A copy of the output directory is another run too.
        digest = storage.compute_digest([output, settings])
        record = read_record(self._uri) or {}
        if record.get("digest") != digest:
            record = {"digest": digest, "id": uuid.uuid4().hex, "curves": {}, "trials": {}}
            write_record(self._uri, record)
        self._record: dict[str, Any] = record
        self.run_id: str = record["id"]

    def claim_curve_name(self, name: str, stage_key: str) -> str:
        """``name``, with a suffix if the curves of another stage already have it."""
        keys_by_name = self._record["curves"]
        if name not in keys_by_name:
            keys_by_name[name] = stage_key
            write_record(self._uri, self._record)
        return name if keys_by_name[name] == stage_key else f"{name}-{stage_key[:6]}"

    def claim_trial_id(self, stage: str, search_key: str, name: str) -> str:
        trial_id = storage.compute_digest([self.run_id, search_key, name])
        if trial_id not in self._record["trials"]:
            # The state remains if the driver is killed before the trial ends.
            entry = {"stage": stage, "search": search_key, "name": name, "state": "stopped"}
            self._record["trials"][trial_id] = entry
            write_record(self._uri, self._record)
        return trial_id

    def save_trial_state(self, trial_id: str, state: EndState) -> None:
        entry = self._record["trials"][trial_id]
        if entry["state"] != state:
            entry["state"] = state
            write_record(self._uri, self._record)

    def pop_other_trials(self, stage: str, search_key: str) -> list[RecordedTrial]:
        """Remove and return the trials of every other search of ``stage``."""
        entries = self._record["trials"]
        trials = [
            RecordedTrial(trial_id, entry["name"], entry["state"])
            for trial_id, entry in entries.items()
            if entry["stage"] == stage and entry["search"] != search_key
        ]
        for trial in trials:
            del entries[trial.id]
        write_record(self._uri, self._record)
        return trials
