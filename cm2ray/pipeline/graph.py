"""The job graph: runs the steps that a target needs and that the cache does not hold.

A step's record is written after all its files, so a step is either done or runs again. Runs
that share the cache lock each step while they compute it, and wait for each other's steps.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import count

from pydantic import ValidationError

from cm2ray import storage
from cm2ray.pipeline import shared_cache
from cm2ray.pipeline.step import (
    ComputeStep,
    Step,
    StepResult,
    StepResults,
    TrainingStep,
    get_step_directory,
)
from cm2ray.pipeline.workspace import Workspace
from cm2ray.records import read_record, write_record
from cm2ray.runtime.interface import Runtime
from cm2ray.training import curves
from cm2ray.training.job import TrainingJob, TrainingReport
from cm2ray.training.step_log import read_step_metrics

RECORD_FILE = "done.json"
CLIP_LIST_FILE = "clips.json"


def list_steps(targets: Iterable[Step]) -> list[Step]:
    """``targets`` and all that they need, each once and after its dependencies."""
    steps: dict[str, Step] = {}

    def add_step(step: Step) -> None:
        if step.key not in steps:
            for dependency in step.dependencies:
                add_step(dependency)
            steps.setdefault(step.key, step)

    for target in targets:
        add_step(target)
    return sorted(steps.values(), key=lambda step: not step.runs_first)


class Graph:
    def __init__(self, workspace: Workspace, runtime: Runtime) -> None:
        self._workspace = workspace
        self._runtime = runtime
        self._results: dict[str, StepResult] = {}
        self._known_steps: dict[str, Step] = {}
        self._lock_names: dict[str, str] = {}

    @property
    def known_steps(self) -> list[Step]:
        """The steps that this run has looked up in the cache, each after its dependencies."""
        return list_steps(self._known_steps.values())

    @property
    def finished_steps(self) -> Mapping[Step, StepResult]:
        steps = (step for step in self.known_steps if step.key in self._results)
        return {step: self._results[step.key] for step in steps}

    def get_record_uri(self, step: Step) -> str:
        return f"{get_step_directory(self._workspace.cache, step)}/{RECORD_FILE}"

    def is_done(self, step: Step) -> bool:
        self._known_steps.setdefault(step.key, step)
        if step.key not in self._results:
            result = self._read_result(step)
            if result is not None and result.is_reusable:
                self._results[step.key] = result
        return step.key in self._results

    def list_pending(self, targets: Iterable[Step]) -> list[Step]:
        return [step for step in list_steps(targets) if not self.is_done(step)]

    def get_results(self, targets: Iterable[Step]) -> StepResults:
        """The results of ``targets`` and their dependencies, as far as they have run."""
        keys = (step.key for step in list_steps(targets))
        results = {key: self._results[key] for key in keys if key in self._results}
        return StepResults(self._workspace.cache, results)

    def run_steps(self, targets: Sequence[Step]) -> StepResults:
        """Print the plan, and run its pending steps."""
        workspace = self._workspace
        workspace.lock.require_ownership()
        workspace.file_index.save()
        steps = list_steps(targets)
        pending_count = sum(not self.is_done(step) for step in steps)
        self.record_usage()
        if pending_count:
            workspace.console.print(self._runtime.start())
        if any(isinstance(step, TrainingStep) for step in self.list_pending(targets)):
            self._runtime.prepare_workers()
        self._print_plan(steps, pending_count)
        finished_count = 0
        for batch in self._schedule_steps(steps):
            remark = "by another run"
            if not self.is_done(batch[0]):
                start_time = time.monotonic()
                self._run_batch(batch)
                remark = f"{(time.monotonic() - start_time) / len(batch):.0f} s"
            for step in batch:
                finished_count += 1
                line = f"[{finished_count}/{pending_count}] {step.title} ({remark})"
                workspace.console.print(line + self._format_note(step))
        results = self.get_results(targets)
        for step in steps:
            if isinstance(step, TrainingStep):
                self._publish_curves(step, results)
        return results

    def run_while_planning[R: StepResult](self, step: ComputeStep[R]) -> R:
        """Run a step without dependencies, whose result decides the plan. It prints nothing."""
        if not self.is_done(step) and self.wait_for_step(step):
            self._run_batch([step])
        return self.get_results([step])[step]

    def wait_for_step(self, step: Step) -> bool:
        """Lock ``step`` and return true, or return false once another run has finished it."""
        self._claim_steps([step])
        return not self.is_done(step)

    def unlock_step(self, step: Step) -> None:
        self._workspace.shared_cache.unlock(self._get_lock_name(step))

    def record_usage(self) -> None:
        cache = self._workspace.cache
        directories = (get_step_directory(cache, step) for step in self._known_steps.values())
        self._workspace.shared_cache.record_usage(directories)

    def handle_report(self, report: TrainingReport) -> None:
        """Show what a training job reports from any process."""
        if report.description:
            self._workspace.console.print(f"  {report.title}: {report.description}")
        if tracking := self._workspace.tracking:
            tracking.log_report(report.title, report.metrics, is_epoch=bool(report.description))

    def get_curves_directory(self, step: Step) -> str:
        return curves.get_run_directory(self._workspace.curves_directory, step.title, step.key)

    def build_training_job(self, step: TrainingStep) -> TrainingJob:
        return TrainingJob(
            spec=step.build_spec(self.get_results(step.dependencies)),
            title=step.title,
            directory=get_step_directory(self._workspace.cache, step),
            record_uri=self.get_record_uri(step),
            weights_directory=self._workspace.weights_directory,
            curves_directory=self.get_curves_directory(step),
        )

    def _publish_curves(self, step: TrainingStep, results: StepResults) -> None:
        history = results[step].history
        windows = read_step_metrics(results.get_directory(step))
        curves.write_finished_stage(self.get_curves_directory(step), history, windows)
        if tracking := self._workspace.tracking:
            tracking.log_stage(step.title, step.key, history, windows)

    def _schedule_steps(self, steps: Sequence[Step]) -> Iterator[list[Step]]:
        """Yield the pending steps, each once its dependencies have run."""
        sorter = TopologicalSorter(
            {step.key: [dependency.key for dependency in step.dependencies] for step in steps}
        )
        sorter.prepare()
        ready_keys: set[str] = set()
        while sorter.is_active():
            ready_keys.update(sorter.get_ready())
            ready_steps = [step for step in steps if step.key in ready_keys]
            batch = [step for step in ready_steps if step.key in self._results]
            if not batch:
                batch = self._claim_steps(ready_steps)
                yield batch
            for step in batch:
                ready_keys.remove(step.key)
                sorter.done(step.key)

    def _claim_steps(self, ready_steps: Sequence[Step]) -> list[Step]:
        """Wait for steps that this run can lock, or for one that another run finishes.

        Training comes after all other steps. The stages then share one start of the workers.
        """
        steps = sorted(ready_steps, key=lambda step: isinstance(step, TrainingStep))
        cache = self._workspace.shared_cache
        for attempt in count():
            claimed_steps: list[Step] = []
            for step in steps:
                is_locked = cache.try_lock(self._get_lock_name(step))
                # The record is read after the lock, because its holder writes it before unlocking.
                if self.is_done(step):
                    for locked_step in [*claimed_steps, step]:
                        self.unlock_step(locked_step)
                    return [step]
                if is_locked:
                    claimed_steps.append(step)
                if is_locked and isinstance(step, ComputeStep):
                    break
            if claimed_steps:
                break
            if not attempt:
                holder = cache.describe_holder(self._get_lock_name(steps[0]))
                message = f"  Waiting for another run: {steps[0].title} ({holder})."
                self._workspace.console.print(message)
                # The other run may be waiting for the resources that this one holds.
                self._runtime.release_workers()
            time.sleep(shared_cache.POLL_SECONDS)
        return claimed_steps

    def _get_lock_name(self, step: Step) -> str:
        if step.key not in self._lock_names:
            files = step.locate_clip_files(self.get_results(step.dependencies))
            name = step.key
            if files:
                name = storage.compute_digest(
                    [self._get_cache_path(files.directory), files.modality]
                )
            self._lock_names[step.key] = name
        return self._lock_names[step.key]

    def _get_cache_path(self, uri: str) -> str:
        return uri.removeprefix(f"{self._workspace.cache}/")

    def _run_batch(self, batch: Sequence[Step]) -> None:
        """Run steps that this run has locked, and unlock them."""
        try:
            self._compute_steps(batch)
        finally:
            for step in batch:
                self.unlock_step(step)

    def _record_clip_files(self, step: Step) -> None:
        """Record which per-clip files belong to ``step``, for `cm2ray cache`."""
        if files := step.locate_clip_files(self.get_results(step.dependencies)):
            keys = [ref.key for ref in files.refs]
            clip_list = {"directory": self._get_cache_path(files.directory), "keys": keys}
            directory = get_step_directory(self._workspace.cache, step)
            write_record(f"{directory}/{CLIP_LIST_FILE}", clip_list)

    def _compute_steps(self, batch: Sequence[Step]) -> None:
        jobs = []
        for step in batch:
            if isinstance(step, ComputeStep):
                self._record_clip_files(step)
                result = step.compute_result(self.get_results(step.dependencies))
                write_record(self.get_record_uri(step), result.model_dump(mode="json"))
            elif isinstance(step, TrainingStep):
                jobs.append(self.build_training_job(step))
                if tracking := self._workspace.tracking:
                    tracking.start_stage(step.title, step.key)
        if jobs:
            on_restart = self._workspace.lock.require_ownership
            self._runtime.run_training_jobs(jobs, on_restart, self.handle_report)
        for step in batch:
            # Reading the record back makes a new result equal to a cached one.
            result = self._read_result(step)
            assert result is not None, f"{step.title!r} wrote no record"
            self._results[step.key] = result

    def _read_result(self, step: Step) -> StepResult | None:
        uri = self.get_record_uri(step)
        record = read_record(uri)
        if record is None:
            return None
        try:
            return step.result_type.model_validate(record)
        except ValidationError:
            storage.remove(uri)
            return None

    def _print_plan(self, steps: Sequence[Step], pending_count: int) -> None:
        console = self._workspace.console
        console.print(f"Plan: {pending_count} of {len(steps)} steps to run", style="bold")
        for step in steps:
            if step.key in self._results:
                console.print(f"  done  {step.title}{self._format_note(step)}", style="dim")
            else:
                console.print(f"  run   {step.title}")

    def _format_note(self, step: Step) -> str:
        note = self._results[step.key].note
        return f": {note}" if note else ""
