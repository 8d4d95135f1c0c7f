"""Where a stage's trials are shown. Each has one name, one score and one state everywhere."""

from collections.abc import Callable
from dataclasses import asdict

from cm2ray import storage
from cm2ray.pipeline.search.journal import Journal, Trial
from cm2ray.pipeline.workspace import Workspace
from cm2ray.records import read_record, write_record
from cm2ray.runtime.trials import SCORE_METRIC
from cm2ray.tracking.interface import EndState
from cm2ray.tracking.session import TrackedSearch, TrialResult
from cm2ray.training import curves
from cm2ray.training.step_log import read_step_metrics

_TRACKER_STATES: dict[str, EndState] = {
    "finished": "finished",
    "stopped": "stopped",
    "failed": "failed",
    "crashed": "failed",
}


class TrialDashboards:
    """``search_key`` identifies the stage's search. ``publish_progress`` lists its trials.

    ``step_kind`` is the kind of the trials' training steps, which locates them in the cache.
    """

    def __init__(
        self,
        workspace: Workspace,
        stage_name: str,
        search_key: str,
        step_kind: str,
        publish_progress: Callable[[], None],
    ) -> None:
        self._workspace = workspace
        self._stage_name = curves.sanitize_name(stage_name)
        self._search_key = search_key
        self._step_kind = step_kind
        self.publish_progress = publish_progress
        self.experiment_directory = f"{workspace.output}/tune/{self._stage_name}"
        # This file says which trials the experiment and the curves are of.
        self._index_uri = f"{workspace.output}/tune/.{self._stage_name}.json"

    def get_trial_name(self, trial: Trial) -> str:
        return f"{self._stage_name}-trial-{trial.number}"

    def get_curves_directory(self, trial: Trial) -> str:
        return f"{self._workspace.curves_directory}/{self.get_trial_name(trial)}"

    def remove_other_search(self) -> None:
        """Remove the curves of an earlier search of this stage, whose trials had the same names."""
        if (read_record(self._index_uri) or {}).get("search") == self._search_key:
            return
        root = self._workspace.curves_directory
        for name, _ in list(storage.list_files(root, name_prefix=f"{self._stage_name}-trial-")):
            storage.remove(f"{root}/{name}")
        write_record(self._index_uri, {"search": self._search_key})

    def start_tracking(self, journal: Journal) -> None:
        def get_values(name: str) -> dict[str, object]:
            trials_by_name = {self.get_trial_name(trial): trial for trial in journal.trials}
            return trials_by_name[name].values

        if tracking := self._workspace.tracking:
            tracking.start_search(TrackedSearch(self._stage_name, self._search_key, get_values))

    def mark_winner(self, trial: Trial) -> None:
        if tracking := self._workspace.tracking:
            tracking.mark_winner(self.get_trial_name(trial))

    def publish_trial(self, trial: Trial) -> None:
        """Show a trial that has ended, in this run or in an earlier one."""
        directory = self.get_curves_directory(trial)
        windows = []
        if trial.key:
            windows = read_step_metrics(f"{self._workspace.cache}/{self._step_kind}/{trial.key}")
        curves.write_finished_stage(directory, trial.history, windows)
        identity = {"stage": self._stage_name, "trial": trial.number, "state": trial.state}
        metrics = {} if trial.score is None else {SCORE_METRIC: trial.score}
        curves.write_hyperparameters(directory, identity | trial.values, metrics)
        if tracking := self._workspace.tracking:
            name = self.get_trial_name(trial)
            state = _TRACKER_STATES[trial.state]
            tracking.log_trial(
                TrialResult(name, state, metrics, trial.error, trial.history, windows)
            )

    def is_experiment_current(self, journal: Journal) -> bool:
        has_files = any(storage.list_files(self.experiment_directory, recursive=False))
        return has_files and read_record(self._index_uri) == self._build_index(journal)

    def clear_experiment(self) -> None:
        """Tune then lists every trial again, the earlier ones from their recorded results."""
        write_record(self._index_uri, {"search": self._search_key})
        storage.remove_directory(self.experiment_directory)

    def mark_experiment_current(self, journal: Journal) -> None:
        write_record(self._index_uri, self._build_index(journal))

    def _build_index(self, journal: Journal) -> dict[str, str]:
        digest = storage.compute_digest(list(map(asdict, journal.trials)))
        return {"search": self._search_key, "trials": digest}
