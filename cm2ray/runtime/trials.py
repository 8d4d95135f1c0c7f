"""What runs inside a Tune trial, and the actor through which it hears from its workers.

The driver's warm workers do the training. This module imports no torch, so trials start quickly.
"""

import math
import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, TrialScheduler

from cm2ray.errors import UserError
from cm2ray.runtime.process_exit import skip_finalization_at_exit
from cm2ray.runtime.ray_errors import is_fatal_error

# The name of the value that a search maximizes, in Tune's results and in every dashboard.
SCORE_METRIC = "score"
_POLL_SECONDS = 0.25

# The next run repeats a ``crashed`` trial. A ``failed`` one would only fail in the same way.
TrialState = Literal["running", "finished", "stopped", "failed", "crashed"]
EpochResult = dict[str, float]


class TrialOutcome(NamedTuple):
    state: TrialState
    error: Exception | None = None


def classify_error(error: Exception) -> TrialOutcome:
    would_fail_again = isinstance(error, UserError) and not is_fatal_error(error)
    return TrialOutcome("failed" if would_fail_again else "crashed", error)


class TrialBoard:
    """An actor with each trial's results and outcome, by the trial's name.

    It runs ASHA itself. Tune stops a trial by killing it, while workers that ask here end cleanly.
    """

    def __init__(self, grace_epochs: int) -> None:
        self._scheduler = ASHAScheduler(
            "epoch", SCORE_METRIC, "max", 2**20, grace_epochs, reduction_factor=2
        )
        self._results: dict[str, list[EpochResult]] = {}
        self._outcomes: dict[str, TrialOutcome] = {}

    def add_trial(self, name: str, results: Sequence[EpochResult]) -> None:
        self._results[name] = []
        self._scheduler.on_trial_add(None, _identify_trial(name))
        self.record_results(name, results)

    def record_results(self, name: str, results: Sequence[EpochResult]) -> bool:
        """Take the results of all epochs so far. Returns whether the trial should stop."""
        known_results = self._results[name]
        decisions = []
        for result in results[len(known_results) :]:
            known_results.append(result)
            decisions.append(self._scheduler.on_trial_result(None, _identify_trial(name), result))
        return TrialScheduler.STOP in decisions

    def get_updates(self, name: str, start: int) -> tuple[list[EpochResult], TrialOutcome | None]:
        return self._results[name][start:], self._outcomes.get(name)

    def set_outcome(self, name: str, outcome: TrialOutcome) -> None:
        self._outcomes[name] = outcome


def _identify_trial(name: str) -> Any:
    """ASHA reads only a trial's ID."""
    return SimpleNamespace(trial_id=name)


def run_trial(board: Any, config: dict[str, Any]) -> None:
    """Report each epoch to Tune. The last result has the final state."""
    skip_finalization_at_exit()
    name = tune.get_context().get_trial_name()
    results: list[EpochResult] = []
    while True:
        new_results, outcome = ray.get(board.get_updates.remote(name, len(results)))
        for result in new_results:
            tune.report(result | {"name": name, "state": "running"})
        results += new_results
        if outcome:
            break
        time.sleep(_POLL_SECONDS)
    final_result = {**(results[-1] if results else {}), "name": name, "state": outcome.state}
    if outcome.error:
        # A trial that did not end cannot win.
        tune.report(final_result | {SCORE_METRIC: math.nan})
        raise outcome.error
    tune.report(final_result)
