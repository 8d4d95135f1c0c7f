"""Keeping a run's record current, from before its first step until it ends."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.model.serialization import read_metadata
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.data_changes import compare_rows
from cm2ray.pipeline.data_snapshot import DataSnapshot, encode_rows, read_recorded_rows, read_rows
from cm2ray.pipeline.run_environment import create_attempt, format_current_time
from cm2ray.pipeline.run_record import (
    RESULT_FILE,
    RUN_FILE,
    DataChanges,
    RunRecord,
    encode_run_record,
    read_run_record,
)
from cm2ray.pipeline.step import get_step_directory
from cm2ray.pipeline.steps.model_plan import ModelPlan
from cm2ray.runtime.ray_errors import find_user_error

# In a stage's directory of the cache, the rows of the first run that evaluated that stage.
_EVALUATED_ROWS_FILE = "evaluated-rows.parquet"


def read_intact_record(uri: str) -> RunRecord | None:
    """A corrupt record counts as absent, so that it stops no later run."""
    with suppress(UserError):
        return read_run_record(uri)
    return None


class RunRecorder:
    """Enter it while the output's lock is held. A ``resumed`` run must have its recorded data."""

    def __init__(
        self, contexts: Sequence[Context], command: str, resumed: RunRecord | None
    ) -> None:
        settings = contexts[0].settings
        manifests = [context.dataset.manifest for context in contexts]
        self._contexts = contexts
        self._workspace = contexts[0].workspace
        self._output = self._workspace.output
        self._resumed = resumed
        self._snapshot = DataSnapshot(manifests, settings.task.columns)
        self._attempt = create_attempt()
        self.record = RunRecord(
            command=command,
            output=self._output,
            cache=self._workspace.cache,
            working_directory=storage.resolve_uri("."),
            settings=settings.to_tree(),
            data=self._snapshot.record,
            attempts=[self._attempt],
        )

    def __enter__(self) -> Self:
        if self._resumed:
            self._require_recorded_data(self._resumed)
        self._relate_to_earlier_runs()
        self._snapshot.write_files(self._output)
        self._write_record()
        self._contexts[0].runtime.on_start = self._record_cluster
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        self._attempt.ended = format_current_time()
        if error is None:
            self._attempt.state = "finished"
            self._write_record()
            return
        if isinstance(error, Exception):
            self._attempt.state = "failed"
            self._attempt.error = str(find_user_error(error) or repr(error))
        else:
            self._attempt.state = "stopped"
        # The run's own error is the one to report.
        with suppress(OSError, UserError):
            self._write_record()

    def describe_data_changes(self, plan: ModelPlan) -> list[str]:
        """What changed since the output's last run, or else since the stages' first evaluation."""
        split_column = plan.context.dataset.manifest.split_column
        all_changes = self.record.data_changes
        if split_column not in all_changes and (changes := self._compare_with_stage(plan)):
            all_changes[split_column] = changes
            self._write_record()
        return all_changes[split_column].describe() if split_column in all_changes else []

    def record_evaluation(self, plan: ModelPlan) -> None:
        """Keep the rows beside the stages, for the runs that take those from the cache."""
        uri = self._get_evaluated_rows_uri(plan)
        if not storage.exists(uri):
            table = self._snapshot.tables[plan.context.dataset.manifest.split_column]
            metadata = {"run": self.record.describe().encode(errors="replace")}
            storage.write_bytes(uri, encode_rows(table.replace_schema_metadata(metadata)))

    def encode_result(self) -> bytes:
        """The record as it will be when the results are published."""
        result = self.record.model_copy(deep=True)
        result.attempts[-1].state = "finished"
        result.attempts[-1].ended = format_current_time()
        return encode_run_record(result)

    def _write_record(self) -> None:
        self._workspace.lock.require_ownership()
        storage.write_bytes(f"{self._output}/{RUN_FILE}", encode_run_record(self.record))

    def _record_cluster(self, description: dict[str, Any]) -> None:
        if self._attempt.cluster is None:
            self._attempt.cluster = description
            self._write_record()

    def _require_recorded_data(self, resumed: RunRecord) -> None:
        if resumed.data.directory == self.record.data.directory:
            return
        for split_column in self._snapshot.tables:
            if changes := self._compare_with_run(resumed, split_column):
                lines = [change.describe() for change in changes.rows]
                advice = (
                    f"Restore it, or start a run on the new data with `cm2ray {resumed.command}`"
                )
                raise UserError(
                    "\n".join(["The data changed since the run began.", *lines, advice])
                )

    def _relate_to_earlier_runs(self) -> None:
        """Adopt the history of the run that this one continues, or compare with the last one."""
        latest = read_intact_record(f"{self._output}/{RUN_FILE}")
        result = read_intact_record(f"{self._output}/{RESULT_FILE}")
        for earlier in (latest, result):
            if earlier and self.record.continues(earlier):
                if earlier.state == "running":
                    earlier.attempts[-1].state = "killed"
                self.record.attempts = [*earlier.attempts, self._attempt]
                self.record.data_changes = earlier.data_changes
                return
        has_metrics = storage.exists(f"{self._output}/metrics.json")
        baseline = result if result or has_metrics else latest
        for context in self._contexts:
            split_column = context.dataset.manifest.split_column
            if baseline:
                changes = self._compare_with_run(baseline, split_column)
            else:
                changes = _compare_with_model(context)
            if changes:
                self.record.data_changes[split_column] = changes

    def _compare_with_run(self, earlier: RunRecord, split_column: str) -> DataChanges | None:
        if earlier.data.directory == self.record.data.directory:
            return None
        rows = read_recorded_rows(self._output, earlier.data, split_column)
        if rows is None:
            return DataChanges(baseline=earlier.describe(), rows=[], comparable=False)
        return compare_rows(rows, self._snapshot.tables[split_column], earlier.describe())

    def _compare_with_stage(self, plan: ModelPlan) -> DataChanges | None:
        rows = read_rows(self._get_evaluated_rows_uri(plan))
        if rows is None:
            return None
        table = self._snapshot.tables[plan.context.dataset.manifest.split_column]
        run = rows.schema.metadata[b"run"].decode(errors="replace")
        return compare_rows(rows, table, f"{run}, whose training this run reuses")

    def _get_evaluated_rows_uri(self, plan: ModelPlan) -> str:
        step = plan.stages[0].training_step if plan.stages else plan.scoring_steps[0]
        directory = get_step_directory(self._workspace.cache, step)
        return f"{directory}/{_EVALUATED_ROWS_FILE}"


def _compare_with_model(context: Context) -> DataChanges | None:
    """Without a record, only the fingerprint in a published model's lineage describes its data."""
    try:
        lineage = read_metadata(f"{context.output_directory}/model").lineage
    except UserError:
        return None
    if lineage[-1].get("data") == context.dataset.fingerprint:
        return None
    baseline = f"the earlier run in {context.output_directory}"
    return DataChanges(baseline=baseline, rows=[], comparable=False)
