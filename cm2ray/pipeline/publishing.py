"""Copying a run's results from the cache to its output directory."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress

import yaml

from cm2ray import storage
from cm2ray.config import Tree
from cm2ray.evaluation.metrics import Metrics, average_metrics
from cm2ray.model.serialization import INDEX_FILE, encode_metadata, write_model
from cm2ray.pipeline.archive import archive_results
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.recording import RunRecorder, read_intact_record
from cm2ray.pipeline.run_record import RESULT_FILE
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.pipeline.steps.report import ReportStep
from cm2ray.pipeline.summary import shorten_path
from cm2ray.pipeline.tracking import log_published_results
from cm2ray.pipeline.workspace import Workspace

_REPORT_FILES = ("report.html", "report-frames.css", "predictions.csv", "predictions.parquet")
# The files of ``ablate`` and ``search``, which another command's results make stale.
_EXTRA_FILES = ("ablation.json", "search.html", "search.json")


def encode_recipe(settings: Tree) -> bytes:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()


def publish_initial_settings(context: Context) -> None:
    """Write ``settings.yaml`` before any work, unless it belongs to an earlier run's results."""
    output = context.workspace.output
    if not any(
        storage.exists(f"{output}/{name}") for name in ("metrics.json", f"model/{INDEX_FILE}")
    ):
        storage.write_bytes(f"{output}/settings.yaml", encode_recipe(context.settings.to_tree()))


def publish_results(
    report_steps: Sequence[ReportStep],
    results: StepResults,
    recorder: RunRecorder,
    extra_files: Mapping[str, bytes],
) -> dict[str, Metrics]:
    """Copy each split's results to its directory. Returns the mean of their metrics.

    ``metrics.json`` is removed first and written last, so the output is complete if it exists.
    """
    model_steps = [step.model_step for step in report_steps]
    workspace = model_steps[0].context.workspace
    output = workspace.output
    mean_metrics = average_metrics([results[step].metrics for step in model_steps])
    workspace.lock.require_ownership()
    report_files = [step.read_files(results) for step in report_steps]
    new_files = {**extra_files, "metrics.json": storage.encode_json(mean_metrics)}
    _archive_replaced_results(model_steps, results, new_files)
    for name in ("metrics.json", *_EXTRA_FILES):
        storage.remove(f"{output}/{name}")
    for step, files in zip(model_steps, report_files, strict=True):
        _publish_split(step, results, files)
    for name, content in extra_files.items():
        storage.write_bytes(f"{output}/{name}", content)
    if model_steps[0].context.output_directory != output:
        _publish_split_overview(report_steps, results, mean_metrics)
    for step in model_steps:
        recorder.record_evaluation(step.plan)
    storage.write_bytes(f"{output}/{RESULT_FILE}", recorder.encode_result())
    storage.write_json(f"{output}/metrics.json", mean_metrics)
    if workspace.tracking:
        directories = [step.context.output_directory for step in model_steps]
        log_published_results(workspace.tracking, output, directories, mean_metrics, new_files)
    for report in map(results.__getitem__, report_steps):
        if report.errors:
            message = f"The model is saved, but its report is incomplete: {report.note}."
            workspace.console.print(f"{message} See {shorten_path(output)}/logs.", style="yellow")
    return mean_metrics


def publish_partial_search(workspace: Workspace, files: Mapping[str, bytes]) -> None:
    """Show the trials of a search that is under way. An earlier search's files are archived."""
    if not _has_partial_search(workspace.output):
        _print_archive(workspace, archive_results(workspace.output, ["best.yaml"], files))
    for name, content in files.items():
        storage.write_bytes(f"{workspace.output}/{name}", content)


def _has_partial_search(output: str) -> bool:
    with suppress(FileNotFoundError, ValueError):
        stages = storage.read_json(f"{output}/search.json")
        return not all(stage.get("complete", True) for stage in stages)
    return False


def _print_archive(workspace: Workspace, archive: str | None) -> None:
    if archive:
        message = f"The results that this run replaces are kept in {shorten_path(archive)}"
        workspace.console.print(message)


def _publish_split(step: ModelStep, results: StepResults, report: Mapping[str, bytes]) -> None:
    directory = step.context.output_directory
    model = results[step]
    write_model(model.metadata, step.context.workspace.weights_directory, f"{directory}/model")
    files = {name: report.get(name) for name in _REPORT_FILES}
    files["settings.yaml"] = encode_recipe(step.resolved_settings)
    files["excluded.json"] = storage.encode_json(model.excluded) if model.excluded else None
    for name, content in files.items():
        if content is None:
            storage.remove(f"{directory}/{name}")
        else:
            storage.write_bytes(f"{directory}/{name}", content)


def _publish_split_overview(
    report_steps: Sequence[ReportStep], results: StepResults, mean_metrics: Mapping[str, Metrics]
) -> None:
    from cm2ray.report.page import render_splits

    steps = [step.model_step for step in report_steps]
    warnings = [
        step.model_step.context.format_title(" ".join(step.data_changes))
        for step in report_steps
        if step.data_changes
    ]
    metrics = {step.context.dataset.manifest.split_column: results[step].metrics for step in steps}
    output = steps[0].context.workspace.output
    storage.write_bytes(f"{output}/report.html", render_splits(metrics, mean_metrics, warnings))
    storage.write_bytes(f"{output}/settings.yaml", encode_recipe(steps[0].resolved_settings))
    for step in steps:
        storage.write_json(f"{step.context.output_directory}/metrics.json", results[step].metrics)


def _archive_replaced_results(
    steps: Sequence[ModelStep], results: StepResults, new_files: Mapping[str, bytes]
) -> None:
    workspace = steps[0].context.workspace
    new_contents = dict.fromkeys(_EXTRA_FILES) | dict(new_files)
    result_names = ["model", "settings.yaml", "excluded.json", "best.yaml", *_REPORT_FILES]
    if record := read_intact_record(f"{workspace.output}/{RESULT_FILE}"):
        result_names += [RESULT_FILE, record.data.directory]
    for step in steps:
        split_column = step.context.dataset.manifest.split_column
        index_name = posixpath.join(split_column, "model", INDEX_FILE)
        new_contents[index_name] = encode_metadata(results[step].metadata)
        if split_column:
            result_names.append(split_column)
    if "search.json" in new_files and _has_partial_search(workspace.output):
        del new_contents["search.json"], new_contents["search.html"]
    _print_archive(workspace, archive_results(workspace.output, result_names, new_contents))
