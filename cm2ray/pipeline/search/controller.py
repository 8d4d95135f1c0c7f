"""One stage's search: which trial comes next, and what became of each.

The driver plans each trial on the job graph and runs what its stage depends on. A trial is then
the stage alone.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.inference.progress import ignore_progress
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.search.dashboards import TrialDashboards
from cm2ray.pipeline.search.journal import Journal, Trial
from cm2ray.pipeline.search.space import Space
from cm2ray.pipeline.search.study import propose_values
from cm2ray.pipeline.search_stage import SearchStage
from cm2ray.pipeline.step import TrainingStep
from cm2ray.report import terminal
from cm2ray.runtime.ray_errors import is_fatal_error
from cm2ray.runtime.ray_runtime import RayRuntime
from cm2ray.runtime.trials import TrialOutcome, TrialState
from cm2ray.runtime.tuning import TrialRequest, TuningOptions, run_trials
from cm2ray.training import curves
from cm2ray.training.job import TrainingJob

_MAX_DRAW_ATTEMPTS = 100
_MAX_ERROR_LENGTH = 300


class _PreparedTrial(NamedTuple):
    trial: Trial
    step: TrainingStep
    job: TrainingJob


class StageSearch:
    """A ``TrialController``."""

    def __init__(
        self,
        context: Context,
        stage: SearchStage,
        space: Space,
        journal: Journal,
        dashboards: TrialDashboards,
    ) -> None:
        self._context = context
        self._stage = stage
        self._space = space
        self._journal = journal
        self._dashboards = dashboards
        self._trials_to_resume = journal.unfinished_trials
        # The trials that have ended without Tune, which lists them from their recorded results.
        self._unlisted_trials: list[Trial] = []
        self._next_trial: _PreparedTrial | None = None
        self._running_trials: dict[str, _PreparedTrial] = {}
        self._fatal_error: Exception | None = None
        self._show_progress: terminal.ProgressCallback = ignore_progress

    def run_search(self) -> None:
        dashboards = self._dashboards
        dashboards.remove_other_search()
        for trial in self._journal.trials:
            if trial not in self._trials_to_resume:
                self._show_trial(trial, "earlier")
                self._unlisted_trials.append(trial)
        self._next_trial = self._prepare_next_trial()
        if not self._next_trial and dashboards.is_experiment_current(self._journal):
            return
        dashboards.clear_experiment()
        self._run_tuner()
        dashboards.mark_experiment_current(self._journal)
        if self._fatal_error:
            raise self._fatal_error

    def _run_tuner(self) -> None:
        context, space = self._context, self._space
        assert isinstance(context.runtime, RayRuntime), "trials run on Ray Tune"
        clips = context.dataset.select_clips(self._stage.val_modality, "train")
        epochs = context.apply_sensor_settings(space.sensor).count_epochs(len(clips))
        options = TuningOptions(
            self._dashboards.experiment_directory,
            context.settings.search.concurrency,
            context.settings.search.grace or math.ceil(epochs / 4),
            context.graph.handle_report,
        )
        title = f"search {self._stage.name}"
        with terminal.show_progress(context.workspace.console, title, "trials") as show_progress:
            self._show_progress = show_progress
            run_trials(context.runtime, self, options)

    def start_trial(self) -> TrialRequest | None:
        if not (self._next_trial or self._unlisted_trials or self._fatal_error):
            self._next_trial = self._prepare_next_trial()
        work: TrainingJob | TrialOutcome
        if self._unlisted_trials:
            trial = self._unlisted_trials.pop(0)
            work = TrialOutcome(trial.state, UserError(trial.error) if trial.error else None)
        elif self._next_trial:
            trial, _, work = self._next_trial
            self._running_trials[work.title] = self._next_trial
            self._next_trial = None
        else:
            return None
        name = self._dashboards.get_trial_name(trial)
        return TrialRequest(name, trial.values, trial.history, work)

    def record_epoch(self, name: str, result: Mapping[str, Any]) -> None:
        trial = self._running_trials[name].trial
        last_epoch = trial.history[-1]["epoch"] if trial.history else 0
        if result.get("epoch", 0) <= last_epoch:
            return
        keys = ("epoch", "step", *curves.CURVE_METRICS)
        trial.history.append({key: result[key] for key in keys if key in result})
        self._journal.save()
        finished_count = len(self._journal.trials) - len(self._journal.unfinished_trials)
        note = f"trial {trial.number}, epoch {result['epoch']}"
        self._show_progress(finished_count, self._context.settings.search.trials, note)

    def finish_trial(self, name: str, outcome: TrialOutcome) -> None:
        trial, step, job = self._running_trials.pop(name)
        graph = self._context.graph
        state, error = outcome
        if graph.is_done(step):
            trial.history = self._read_history(step)
            state = "finished"
        elif error:
            message = str(error).strip() or "it was killed"
            trial.error = message.splitlines()[-1][:_MAX_ERROR_LENGTH]
            if is_fatal_error(error):
                self._fatal_error = error
        self._end_trial(trial, state)
        if state == "stopped":
            storage.remove_directory(job.checkpoint_directory)
        graph.unlock_step(step)

    def _prepare_next_trial(self) -> _PreparedTrial | None:
        """Trials whose stage is in the cache, or cannot be built, end without training."""
        while trial := self._select_next_trial():
            trial.state = "running"
            trial.error = ""
            try:
                prepared = self._prepare_trial(trial)
            except UserError as error:
                if trial.number == 1 or is_fatal_error(error):
                    raise
                trial.error = str(error)
                self._end_trial(trial, "failed")
                self._unlisted_trials.append(trial)
                continue
            if prepared:
                self._journal.save()
                return prepared
        return None

    def _prepare_trial(self, trial: Trial) -> _PreparedTrial | None:
        graph = self._context.graph
        step = self._plan_trial(trial)
        if not graph.is_done(step) and graph.list_pending(step.dependencies):
            graph.run_steps(step.dependencies)
        graph.record_usage()
        if not graph.is_done(step):
            job = replace(
                graph.build_training_job(step),
                title=self._dashboards.get_trial_name(trial),
                curves_directory=self._dashboards.get_curves_directory(trial),
            )
            if graph.wait_for_step(step):
                return _PreparedTrial(trial, step, job)
        trial.history = self._read_history(step)
        self._end_trial(trial, "finished", "from the cache")
        self._unlisted_trials.append(trial)
        return None

    def _plan_trial(self, trial: Trial) -> TrainingStep:
        context = replace(self._context, settings=self._space.apply_values(trial.values))
        step = self._stage.plan_training_steps(context)[-1]
        trial.key = step.key
        return step

    def _read_history(self, step: TrainingStep) -> list[dict[str, float]]:
        return self._context.graph.get_results([step])[step].history

    def _select_next_trial(self) -> Trial | None:
        if self._trials_to_resume:
            return self._trials_to_resume.pop(0)
        journal = self._journal
        if journal.is_exhausted or len(journal.trials) >= self._context.settings.search.trials:
            return None
        for attempt in range(_MAX_DRAW_ATTEMPTS):
            if trial := self._draw_trial(attempt):
                journal.trials.append(trial)
                return trial
        journal.is_exhausted = True
        journal.save()
        return None

    def _draw_trial(self, attempt: int) -> Trial | None:
        """The recipe's own values come first. Returns ``None`` for a repeat of an earlier trial."""
        trials = self._journal.trials
        values = self._space.recipe_values
        if trials:
            values = propose_values(self._space, self._journal, attempt)
        if any(values == other.values for other in trials):
            return None
        trial = Trial(len(trials) + 1, values)
        with suppress(UserError):
            self._plan_trial(trial)
        is_repeat = trial.key and any(trial.key == other.key for other in trials)
        return None if is_repeat else trial

    def _end_trial(self, trial: Trial, state: TrialState, remark: str = "") -> None:
        trial.state = state
        self._journal.save()
        self._dashboards.publish_progress()
        self._show_trial(trial, remark)

    def _show_trial(self, trial: Trial, remark: str) -> None:
        self._dashboards.publish_trial(trial)
        line = trial.describe_outcome(self._dashboards.get_trial_name(trial))
        self._context.workspace.console.print(f"{line} ({remark})" if remark else line)
