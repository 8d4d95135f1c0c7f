"""Trials on Ray Tune. A controller in the driver proposes each trial and records its results."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ray
from ray import tune
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback
from ray.tune.search import Searcher

from cm2ray import storage
from cm2ray.runtime.progress import (
    ProgressReporter,
    receive_progress,
    report_queueing,
    start_actor_on_driver_node,
)
from cm2ray.runtime.ray_errors import find_user_error
from cm2ray.runtime.ray_internals import HEAD_NODE_RESOURCE
from cm2ray.runtime.ray_runtime import RayRuntime
from cm2ray.runtime.ray_training import train_with_restarts
from cm2ray.runtime.storage_options import build_storage_options
from cm2ray.runtime.trials import (
    SCORE_METRIC,
    EpochResult,
    TrialBoard,
    TrialOutcome,
    classify_error,
    run_trial,
)
from cm2ray.runtime.worker import WorkerSettings
from cm2ray.training.checkpoints import TrainState
from cm2ray.training.job import ReportCallback, TrainingJob

_NAME_KEY = "trial"

History = Sequence[dict[str, float]]


class TrialRequest(NamedTuple):
    """``values`` are the searched settings, and ``history`` has the epochs so far.

    ``work`` is the job to train, or the outcome of a trial that only needs to be listed.
    """

    name: str
    values: dict[str, Any]
    history: History
    work: TrainingJob | TrialOutcome


class TrialController(Protocol):
    def start_trial(self) -> TrialRequest | None:
        """The next trial, or ``None`` if there are no more."""

    def record_epoch(self, name: str, result: Mapping[str, Any]) -> None: ...

    def finish_trial(self, name: str, outcome: TrialOutcome) -> None: ...


class TuningOptions(NamedTuple):
    """``directory`` becomes the Tune experiment. No trial is stopped before ``grace_epochs``."""

    directory: str
    concurrency: int | None
    grace_epochs: int
    on_report: ReportCallback


def list_epoch_results(history: History) -> list[EpochResult]:
    """Each epoch's metrics, with the score and the metrics of the best epoch up to it."""
    results = []
    candidates: list[dict[str, float]] = []
    for metrics in history:
        state = TrainState(0, [*candidates, metrics])
        best = state.history[state.best_epoch]
        candidates = [best]
        best_metrics = {f"best_{key}": best[key] for key in ("epoch", "val_score", "val_loss")}
        results.append(metrics | best_metrics | {SCORE_METRIC: state.objective_value})
    return results


def run_trials(runtime: RayRuntime, controller: TrialController, options: TuningOptions) -> None:
    counter = runtime.progress_counter
    with (
        receive_progress(counter, lambda count, note: None, options.on_report) as reporter,
        report_queueing(runtime.console),
    ):
        session = _TuningSession(runtime, controller, options, reporter)
        with session.executor:
            try:
                _build_tuner(session, options).fit()
            except BaseException:
                # The executor waits for the trials that are running.
                runtime.workers.close()
                raise


def _build_tuner(session: _TuningSession, options: TuningOptions) -> tune.Tuner:
    # A trial's process only reports results. Even a fraction of a CPU could be the one that its
    # workers lack, so it reserves a fraction of the head node's own resource.
    trainable = tune.with_resources(
        partial(run_trial, session.board), {"CPU": 0, HEAD_NODE_RESOURCE: 0.001}
    )
    tune_config = tune.TuneConfig(
        search_alg=_SessionSearcher(session),
        num_samples=-1,
        max_concurrent_trials=session.hardware.group_count,
        reuse_actors=True,
        trial_name_creator=_get_trial_name,
        trial_dirname_creator=_get_trial_name,
    )
    parent, _, name = options.directory.rpartition("/")
    run_config = tune.RunConfig(
        name,
        **build_storage_options(parent),
        callbacks=[_SessionCallback(session), JsonLoggerCallback(), CSVLoggerCallback()],
        verbose=0,
    )
    return tune.Tuner(trainable, tune_config=tune_config, run_config=run_config)


def _get_trial_name(trial: Any) -> str:
    return trial.config[_NAME_KEY]


def _should_prune(board: Any, name: str, history: History) -> bool:
    return ray.get(board.record_results.remote(name, list_epoch_results(history)))


class _TuningSession:
    def __init__(
        self,
        runtime: RayRuntime,
        controller: TrialController,
        options: TuningOptions,
        reporter: ProgressReporter,
    ) -> None:
        self.controller = controller
        self.hardware = runtime.inspect_cluster(options.concurrency)
        self.board = start_actor_on_driver_node(TrialBoard, options.grace_epochs)
        self._runtime = runtime
        self._reporter = reporter
        self.executor = ThreadPoolExecutor(self.hardware.group_count)
        self._outcomes: dict[str, Future[TrialOutcome]] = {}

    def start_trial(self) -> dict[str, Any] | str:
        request = self.controller.start_trial()
        if request is None:
            return Searcher.FINISHED
        name = request.name
        ray.get(self.board.add_trial.remote(name, list_epoch_results(request.history)))
        if isinstance(request.work, TrialOutcome):
            ray.get(self.board.set_outcome.remote(name, request.work))
        else:
            self._outcomes[name] = self.executor.submit(self._run_trial_job, request.work, name)
        return {_NAME_KEY: name, **request.values}

    def finish_trial(self, name: str) -> None:
        """If the trial's own process was killed, this waits for its training to end."""
        if outcome := self._outcomes.pop(name, None):
            self.controller.finish_trial(name, outcome.result())

    def record_epoch(self, name: str, result: Mapping[str, Any]) -> None:
        if name in self._outcomes:
            self.controller.record_epoch(name, result)

    def _run_trial_job(self, job: TrainingJob, name: str) -> TrialOutcome:
        try:
            self._train_job(job, name)
            outcome = TrialOutcome("finished" if storage.exists(job.record_uri) else "stopped")
        except Exception as error:
            outcome = classify_error(find_user_error(error) or RuntimeError(str(error)))
        self.board.set_outcome.remote(name, outcome)
        return outcome

    def _train_job(self, job: TrainingJob, name: str) -> None:
        runtime = self._runtime
        resize = runtime.create_resizer(self.hardware)
        worker = WorkerSettings(
            resize() if len(self.hardware.node_cpus) > 1 else self.hardware,
            runtime.settings,
            runtime.state_directory,
            self._reporter,
            partial(_should_prune, self.board, name),
        )
        train_with_restarts(runtime.workers, [job], worker, resize)


class _SessionHolder:
    """Tune pickles its searcher and callbacks. The controller persists the search instead."""

    def __init__(self, session: _TuningSession) -> None:
        self._session = session

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_session"}


class _SessionSearcher(_SessionHolder, Searcher):
    def __init__(self, session: _TuningSession) -> None:
        _SessionHolder.__init__(self, session)
        Searcher.__init__(self, SCORE_METRIC, "max")

    def suggest(self, trial_id: str) -> dict[str, Any] | str:
        return self._session.start_trial()

    def on_trial_complete(self, *arguments: object, **options: object) -> None:
        """``_SessionCallback`` handles this event, because it gets the trial's name."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _SessionCallback(_SessionHolder, tune.Callback):
    def on_trial_result(self, trial: Any, result: dict[str, Any], **options: object) -> None:
        self._session.record_epoch(_get_trial_name(trial), result)

    def on_trial_complete(self, trial: Any, **options: object) -> None:
        self._session.finish_trial(_get_trial_name(trial))

    def on_trial_error(self, trial: Any, **options: object) -> None:
        self._session.finish_trial(_get_trial_name(trial))
