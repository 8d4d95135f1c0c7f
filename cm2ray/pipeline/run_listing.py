"""``cm2ray runs``: finding the runs under a directory, with their states, settings and metrics."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import yaml

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.pipeline import lock
from cm2ray.pipeline.run_record import MARKER_FILE, RUN_FILE, RunRecord, read_run_record

_POLL_SECONDS = 0.25
# A lock of this age is stale even if the clocks of a disk's hosts disagree by minutes.
_STALE_LOCK_SECONDS = 300
# These have a column of their own, or differ between all runs.
_UNCOMPARED_KEYS = ("name", "output")


@dataclass
class RunSummary:
    """``settings`` has dotted keys. ``metrics`` is ``metrics.json`` of a finished run."""

    output: str
    state: str
    started: str | None = None
    name: str | None = None
    command: str | None = None
    ray_job_id: str | None = None
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    data_changes: dict[str, Any] = field(default_factory=dict)


def list_runs(root: str) -> list[RunSummary]:
    """The runs under ``root``, oldest first, each with the settings that differ among them."""
    with ThreadPoolExecutor(storage.NUM_CONNECTIONS) as pool:
        summaries = pool.map(_summarize_directory, _find_marked_directories(root, pool))
        runs = [summary for summary in summaries if summary]
    if not runs and not next(storage.list_files(root), None) and not os.path.isdir(root):
        raise UserError(f"{root}: no such directory")
    differing_keys = _find_differing_keys([run.settings for run in runs])
    for run in runs:
        run.settings = {key: value for key, value in run.settings.items() if key in differing_keys}
    return sorted(runs, key=lambda run: (run.started or "", run.output))


def _find_marked_directories(root: str, pool: ThreadPoolExecutor) -> list[str]:
    """The outputs and caches under ``root``. Their contents are not listed."""
    marked_directories = []
    visited = set()
    directories = [root]
    while directories:
        subdirectories = []
        listings = pool.map(_list_unless_marked, directories)
        for directory, names in zip(directories, listings, strict=True):
            identity = directory if storage.is_remote(directory) else os.path.realpath(directory)
            if identity in visited:
                continue
            visited.add(identity)
            if names is None:
                marked_directories.append(directory)
            else:
                subdirectories += [f"{directory}/{name}" for name in names]
        directories = subdirectories
    return marked_directories


def _list_unless_marked(directory: str) -> list[str] | None:
    try:
        if storage.exists(f"{directory}/{MARKER_FILE}"):
            return None
        return [name for name in storage.list_directories(directory) if not name.startswith(".")]
    except PermissionError:
        # On a shared disk, some directories are private. On S3, the credentials are wrong.
        if storage.is_remote(directory):
            raise
        return []


def _summarize_directory(directory: str) -> RunSummary | None:
    """``None`` for a cache."""
    try:
        record = read_run_record(f"{directory}/{RUN_FILE}")
        summary = _summarize_record(directory, record) if record else _summarize_files(directory)
        # In any other state, the metrics in the directory are an earlier run's.
        if summary and summary.state == "finished":
            summary.metrics = storage.read_json(f"{directory}/metrics.json")
    except (UserError, OSError, ValueError) as error:
        return RunSummary(directory, "unreadable", error=str(error))
    return summary


def _summarize_record(directory: str, record: RunRecord) -> RunSummary:
    state = record.state
    if state == "running" and not _has_heartbeat(directory):
        # A run that has just ended wrote its state before it removed its lock.
        record = read_run_record(f"{directory}/{RUN_FILE}") or record
        state = "killed" if record.state == "running" else record.state
    return RunSummary(
        directory,
        state,
        started=record.started,
        name=record.settings.get("name"),
        command=record.command,
        ray_job_id=record.attempts[-1].ray_job_id,
        error=record.attempts[-1].error,
        settings=dict(_flatten_settings(record.settings | record.precisions)),
        data_changes=record.model_dump()["data_changes"],
    )


def _summarize_files(directory: str) -> RunSummary | None:
    """Describe an output that has no record, from its logs' names and its ``settings.yaml``."""
    log_names = sorted(name for name, _ in storage.list_files(f"{directory}/logs"))
    has_metrics = storage.exists(f"{directory}/metrics.json")
    if not log_names and not has_metrics:
        return None
    summary = RunSummary(directory, "finished" if has_metrics else "unfinished")
    if _has_heartbeat(directory):
        summary.state = "running"
    with suppress(IndexError, ValueError):
        local_time = datetime.strptime(log_names[-1].rpartition("-")[0], "%Y%m%d-%H%M%S")
        summary.started = local_time.astimezone(UTC).isoformat()
    # With several splits, each has the settings in its own directory.
    splits = [name for name in storage.list_directories(directory) if name.startswith("split")]
    for uri in (os.path.join(directory, name, "settings.yaml") for name in ("", *splits)):
        if storage.exists(uri):
            summary.settings = dict(_flatten_settings(_read_settings(uri)))
            break
    return summary


def _read_settings(uri: str) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(storage.read_bytes(uri)))
    except yaml.YAMLError, TypeError, ValueError:
        raise UserError(f"{uri} is corrupt: it is not a recipe") from None


def _has_heartbeat(directory: str) -> bool:
    """Whether the lock changes before the timeout. Unlike a new run, this removes no lock."""
    uri = f"{directory}/{lock.FILE_NAME}"
    try:
        if storage.get_age_seconds(uri) > _STALE_LOCK_SECONDS:
            return False
        content = storage.read_bytes(uri)
        deadline = time.monotonic() + lock.HEARTBEAT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if storage.read_bytes(uri) != content:
                return True
    except FileNotFoundError:
        pass
    return False


def _flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value:
            yield from _flatten_settings(value, f"{key}.")
        elif key not in _UNCOMPARED_KEYS:
            yield key, value


def _find_differing_keys(all_settings: Sequence[Mapping[str, Any]]) -> set[str]:
    """A key that a run lacks, as it belongs to another method or version, is no difference.

    A key in a section that another run leaves empty, such as ``sensors``, is one.
    """
    keys = {key for settings in all_settings for key in settings}
    empty_sections = tuple(
        {f"{key}." for settings in all_settings for key, value in settings.items() if value == {}}
    )
    differing_keys = set()
    for key in keys:
        values = [settings[key] for settings in all_settings if key in settings]
        if key.startswith(empty_sections) or any(value != values[0] for value in values):
            differing_keys.add(key)
    return differing_keys
