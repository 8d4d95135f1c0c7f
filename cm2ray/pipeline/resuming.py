"""``cm2ray resume``: continuing a run from the record in its output directory."""

import os
import sys
from collections.abc import Callable, Mapping

from pydantic import ValidationError

from cm2ray import storage
from cm2ray.config import DEMO_MANIFEST, Settings, explain_errors
from cm2ray.errors import UserError
from cm2ray.evaluation.metrics import Metrics
from cm2ray.pipeline.data_snapshot import compute_manifest_digest
from cm2ray.pipeline.run import run_ablation, run_pipeline
from cm2ray.pipeline.run_record import (
    MARKER_FILE,
    RESUME_KEYS,
    RUN_FILE,
    RunRecord,
    read_run_record,
)
from cm2ray.pipeline.search.search import run_search
from cm2ray.pipeline.summary import print_finished_run
from cm2ray.pipeline.update.run import run_update

_RUNNERS: Mapping[str, Callable[[Settings, RunRecord], object]] = {
    "continual": run_pipeline,
    "adapt": run_pipeline,
    "ablate": run_ablation,
    "search": run_search,
    "update": run_update,
}


def resume(output: str | os.PathLike[str], /, **overrides: object) -> dict[str, Metrics]:
    """Continue the run in ``output``, and return what its ``metrics.json`` then holds.

    ``overrides`` are settings of its execution, such as ``workers=2``.
    """
    output = storage.resolve_uri(output)
    overrides = _resolve_overrides(overrides)
    record = read_run_record(f"{output}/{RUN_FILE}")
    metrics_uri = f"{output}/metrics.json"
    if storage.exists(metrics_uri) and (record is None or record.state == "finished"):
        _require_marker(output)
        metrics = storage.read_json(metrics_uri)
        print_finished_run(sys.stdout, output, metrics, record)
        return metrics
    if record is None:
        _require_marker(output)
        raise UserError(
            f"{output} has no {RUN_FILE}, so its settings are unknown: its run ended before any "
            "work, or an earlier version of cm2ray started it. Run the original command again, "
            "which continues it"
        )
    settings = _restore_settings(record, output, overrides)
    with storage.resolve_paths_from(record.working_directory):
        _require_recorded_manifest(settings, record, output)
        _RUNNERS[record.command](settings, record)
    return storage.read_json(metrics_uri)


def _require_marker(output: str) -> None:
    if not storage.exists(f"{output}/{MARKER_FILE}"):
        raise UserError(f"{output} is not the output directory of a cm2ray run")


def _resolve_overrides(overrides: Mapping[str, object]) -> dict[str, object]:
    """Their paths count from the current working directory, unlike the recorded ones."""
    resolved = dict(overrides)
    for key, value in overrides.items():
        if key not in RESUME_KEYS:
            raise UserError(
                f"{key} cannot change when a run is resumed. These can: {', '.join(RESUME_KEYS)}"
            )
        if key in ("cache", "manifest") and isinstance(value, str | os.PathLike):
            resolved[key] = storage.resolve_uri(value)
    return resolved


def _restore_settings(record: RunRecord, output: str, overrides: Mapping[str, object]) -> Settings:
    tree = record.settings | {"output": output}
    if tree["cache"]:
        tree["cache"] = record.cache
        # A cache inside the output has been moved or copied with it.
        if record.cache.startswith(f"{record.output}/"):
            tree["cache"] = output + record.cache.removeprefix(record.output)
    # On other hardware, `auto` could come to another precision, which would retrain every stage.
    tree |= record.precisions
    try:
        return Settings.model_validate(tree | dict(overrides))
    except ValidationError as error:
        raise UserError("\n".join(explain_errors(error.errors()))) from None


def _require_recorded_manifest(settings: Settings, record: RunRecord, output: str) -> None:
    if settings.manifest == DEMO_MANIFEST:
        return
    uri = storage.resolve_uri(settings.manifest)
    digest = compute_manifest_digest(uri)
    copy = f"{output}/{record.data.manifest_copy}"
    if digest is None:
        raise UserError(
            f"manifest: {uri} does not exist. Restore it from the run's copy, {copy}, or add "
            "manifest=PATH if the data has moved"
        )
    if digest != record.data.manifest_digest:
        raise UserError(
            f"manifest: {uri} has changed since the run began. Restore it from the run's copy, "
            f"{copy}, or start a run on the new data with `cm2ray {record.command}`"
        )
