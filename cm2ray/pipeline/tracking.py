"""A run's settings and results in the form that its trackers get."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from cm2ray import storage
from cm2ray.config import EXECUTION_KEYS, Settings
from cm2ray.ray_job import get_submission_id
from cm2ray.tracking.session import RunDescription, TrackingSession

_TRACKING_KEYS = {"trackers", "name", "tags"}


def describe_run(settings: Settings, output: str) -> RunDescription:
    tree = settings.to_tree()
    model_settings = {key: value for key, value in tree.items() if key not in EXECUTION_KEYS}
    properties = {key: tree[key] for key in sorted(EXECUTION_KEYS - _TRACKING_KEYS)}
    properties["output"] = output
    if submission_id := get_submission_id():
        properties["ray_job"] = submission_id
    tags = settings.tags if isinstance(settings.tags, dict) else dict.fromkeys(settings.tags, "")
    name = settings.name or posixpath.basename(output)
    return RunDescription(output, name, tags, model_settings, properties)


def log_published_results(
    session: TrackingSession,
    output: str,
    split_directories: Sequence[str],
    metrics: Mapping[str, Any],
    files: Mapping[str, bytes],
) -> None:
    """``report-frames.css`` stays in ``output``, because its frames may show people."""
    uploaded_files = dict(files)
    if storage.exists(f"{output}/report.html"):
        uploaded_files["report.html"] = storage.read_bytes(f"{output}/report.html")
    model_uris = [f"{directory}/model" for directory in split_directories]
    properties = {"model_uri": model_uris[0] if len(model_uris) == 1 else model_uris}
    session.log_results(metrics, properties, uploaded_files)
