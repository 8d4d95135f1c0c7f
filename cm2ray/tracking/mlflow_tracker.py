"""MLflow, through its client API. Trials are child runs."""

import os
import re
import tempfile
import time
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, Run, RunTag

from cm2ray.tracking.interface import DEFAULT_PROJECT, EndState, Point, RunInfo

_ID_TAG = "cm2ray.id"
_STATUS_BY_STATE = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MAX_KEY_LENGTH = 250


def _sanitize_key(key: str) -> str:
    """MLflow accepts only a few punctuation characters in a key."""
    key = key.replace("+", "_and_")
    return re.sub(r"[^\w./ -]", "_", key)[:_MAX_KEY_LENGTH]


def _format_values(values: Mapping[str, object]) -> dict[str, str]:
    # A key must also be a normalized path, which a label with slashes might not be.
    return {
        _sanitize_key(key.replace("/", "_")): _format_value(value) for key, value in values.items()
    }


def _format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class MlflowRun:
    def __init__(self, client: MlflowClient, run: Run) -> None:
        self._client = client
        self._run_id = run.info.run_id
        self._earlier_metrics = run.data.metrics

    def get_last_position(self, axis: str) -> float:
        return self._earlier_metrics.get(_sanitize_key(axis), 0)

    def log_settings(self, settings: Mapping[str, object]) -> None:
        params = [Param(key, value) for key, value in _format_values(settings).items()]
        self._client.log_batch(self._run_id, params=params, synchronous=True)

    def set_properties(self, properties: Mapping[str, object]) -> None:
        tags = [RunTag(key, value) for key, value in _format_values(properties).items()]
        self._client.log_batch(self._run_id, tags=tags, synchronous=True)

    def log_points(self, points: Sequence[Point]) -> None:
        # The server ignores a repeat with the same timestamp, so a retry adds no duplicates.
        metrics = [
            Metric(_sanitize_key(key), value, int(1000 * point.unix_seconds), point.position)
            for point in points
            for key, value in {**point.values, point.axis: point.position}.items()
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def log_results(self, results: Mapping[str, float]) -> None:
        values = {_sanitize_key(key): value for key, value in results.items()}
        metrics = [
            Metric(key, value, int(1000 * time.time()), 0)
            for key, value in values.items()
            if value != self._earlier_metrics.get(key)
        ]
        self._client.log_batch(self._run_id, metrics=metrics, synchronous=True)

    def log_file(self, name: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
            path = Path(directory, name)
            path.write_bytes(content)
            self._client.log_artifact(self._run_id, str(path))

    def finish(self, state: EndState) -> None:
        self._client.set_terminated(self._run_id, _STATUS_BY_STATE[state])


class MlflowTracker:
    def __init__(self) -> None:
        # The client takes these only from the environment. By default it retries for minutes,
        # and prints the tracking URI with its password whenever a run ends.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"

    def open_run(self, info: RunInfo) -> MlflowRun:
        client = MlflowClient()
        run = _find_or_create_run(client, _find_or_create_experiment(client), info)
        client.update_run(run.info.run_id, status="RUNNING", name=info.name)
        mlflow_run = MlflowRun(client, run)
        mlflow_run.set_properties({key: value or True for key, value in info.tags.items()})
        return mlflow_run

    def is_transient(self, error: Exception) -> bool:
        if not isinstance(error, MlflowException):
            return isinstance(error, OSError)
        # A failed connection has the status 500.
        status = error.get_http_status_code()
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS


def _find_or_create_experiment(client: MlflowClient) -> str:
    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return experiment_id
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
    if experiment := client.get_experiment_by_name(name):
        return experiment.experiment_id
    try:
        return client.create_experiment(name)
    except MlflowException:
        # A concurrent job may have created it.
        if experiment := client.get_experiment_by_name(name):
            return experiment.experiment_id
        raise


def _find_or_create_run(client: MlflowClient, experiment_id: str, info: RunInfo) -> Run:
    """The server assigns its own run IDs, so ``info.id`` is a tag."""
    if runs := client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{info.id}'"):
        return runs[0]
    tags = {_ID_TAG: info.id}
    if info.parent:
        parent = _find_or_create_run(client, experiment_id, info.parent)
        tags["mlflow.parentRunId"] = parent.info.run_id
    return client.create_run(experiment_id, tags=tags, run_name=info.name)
