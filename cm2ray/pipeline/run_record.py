"""The record of a run: its command, settings, data and state. Reading it needs no torch."""

from typing import Any, Literal

from pydantic import BaseModel

from cm2ray import storage
from cm2ray.errors import UserError

MARKER_FILE = "cm2ray.json"
# The record of the latest command, and that of the command which made the published results.
RUN_FILE = "run.json"
RESULT_FILE = "result.json"

# These settings decide where and how a run executes, so they may change when it is resumed.
RESUME_KEYS = (
    *("activation_checkpointing", "cache", "checkpoint_seconds", "compile", "decode", "device"),
    *("manifest", "name", "tags", "trackers", "wait_seconds", "workers", "zero"),
)

State = Literal["running", "finished", "failed", "stopped", "killed"]


class Attempt(BaseModel):
    """One process that worked on a run. ``cluster`` is set once its runtime has started."""

    state: State = "running"
    error: str | None = None
    started: str
    ended: str | None = None
    ray_job_id: str | None
    versions: dict[str, str]
    commit: str | None
    driver: dict[str, Any]
    cluster: dict[str, Any] | None = None


class DataRecord(BaseModel):
    """``directory`` and ``manifest_copy`` are relative to the output directory.

    ``row_files`` names the table of rows of each split column, which is empty for a single split.
    """

    manifest: str
    manifest_digest: str
    directory: str
    manifest_copy: str
    row_files: dict[str, str]


class RowChange(BaseModel):
    """``split`` is where the rows were, or where they were added. Moved rows have ``new_split``."""

    split: str
    kind: Literal["added", "removed", "relabelled", "moved", "modified"]
    new_split: str | None
    count: int
    examples: list[str]

    def describe(self) -> str:
        descriptions = {"moved": f"moved to {self.new_split}", "modified": "with changed files"}
        examples = ", ".join(self.examples)
        if self.count > len(self.examples):
            examples += ", ..."
        description = descriptions.get(self.kind, self.kind)
        return f"{self.split}: {self.count} row(s) {description} ({examples})."


class DataChanges(BaseModel):
    """The differences from the data of ``baseline``. ``rows`` is empty if it recorded no rows."""

    baseline: str
    rows: list[RowChange]
    comparable: bool

    def describe(self) -> list[str]:
        if not self.rows:
            return [
                f"The rows, sensors or files differ from those of {self.baseline}, which has no "
                "record of its rows. The metrics may not be comparable with that run's."
            ]
        conclusion = "val and test are unchanged."
        if not self.comparable:
            conclusion = "val or test changed, so the metrics are not comparable with that run's."
        changes = [change.describe() for change in self.rows]
        return [f"The data changed since {self.baseline}.", *changes, conclusion]


class RunRecord(BaseModel):
    """Relative paths in ``settings`` count from ``working_directory``.

    They stay as they were given, because cache keys and the model's lineage hold them that way.
    ``data_changes`` is keyed by split column.
    """

    command: str
    output: str
    cache: str
    working_directory: str
    settings: dict[str, Any]
    data: DataRecord
    data_changes: dict[str, DataChanges] = {}
    attempts: list[Attempt]

    @property
    def state(self) -> State:
        return self.attempts[-1].state

    @property
    def started(self) -> str:
        return self.attempts[0].started

    @property
    def precisions(self) -> dict[str, str]:
        """What the settings of precision came to in the latest attempt whose runtime started."""
        clusters = [attempt.cluster for attempt in self.attempts if attempt.cluster]
        keys = self.settings.keys() & {"precision", "frozen_precision"}
        return {key: clusters[-1][key] for key in keys if clusters and key in clusters[-1]}

    def describe(self) -> str:
        return f"the run of {self.started} in {self.output}"

    def continues(self, earlier: RunRecord) -> bool:
        """Whether both have the same data, and the same settings apart from execution."""
        if self.data.directory != earlier.data.directory:
            return False
        keys = (self.settings.keys() | earlier.settings.keys()) - {*RESUME_KEYS, "output"}
        # A resumed run names the precision that `auto` came to.
        for key, precision in earlier.precisions.items():
            if self.settings.get(key) in ("auto", precision):
                keys.remove(key)
        return all(self.settings.get(key) == earlier.settings.get(key) for key in keys)


def read_run_record(uri: str) -> RunRecord | None:
    """``None`` if there is no such file."""
    try:
        return RunRecord.model_validate(storage.read_json(uri))
    except FileNotFoundError, NotADirectoryError:
        return None
    except ValueError:
        raise UserError(f"{uri} is corrupt: it is not the record of a run") from None


def encode_run_record(record: RunRecord) -> bytes:
    return storage.encode_json(record.model_dump())
