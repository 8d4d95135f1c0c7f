"""What a finished run prints: its metrics, the paths of its results, and a command to try."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import IO

from rich.console import Console

from cm2ray import storage
from cm2ray.escaping import escape_control_characters
from cm2ray.evaluation.metrics import Metrics
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.run_record import RunRecord
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.report import ReportStep
from cm2ray.pipeline.steps.store import describe_recording_warnings
from cm2ray.report import terminal
from cm2ray.report.report_data import AGREEMENT_EXPLANATION
from cm2ray.signals.spans import WITH_VIDEO, Span

_PREFERRED_SPLITS = ("test", "val", "train")


def shorten_path(uri: str) -> str:
    return uri.removeprefix(f"{os.getcwd()}/")


def print_summary(
    report_steps: Sequence[ReportStep], results: StepResults, mean_metrics: Mapping[str, Metrics]
) -> None:
    steps = [step.model_step for step in report_steps]
    first_context = steps[0].context
    console = first_context.workspace.console
    for step, report_step in zip(steps, report_steps, strict=True):
        _print_metrics(console, step.context.dataset.manifest.split_column, results[step].metrics)
        print_data_changes(console, report_step.data_changes)
        if warning := results[step].warning:
            console.print(warning, style="yellow")
        for warning in describe_recording_warnings(step.context, results):
            console.print(warning, style="yellow")
    if len(steps) > 1:
        _print_metrics(console, f"Mean of the {len(steps)} splits", mean_metrics)
    entries = (
        entry
        for metrics in _select_shown_splits(mean_metrics).values()
        for entry in metrics.values()
    )
    if any("agreement" in entry for entry in entries):
        console.print(AGREEMENT_EXPLANATION, style="dim")
    console.print()
    for step in steps:
        directory = shorten_path(step.context.output_directory)
        if excluded := results[step].excluded:
            console.print(
                f"Left out as unreadable or without a signal: {len(excluded)}, "
                f"listed in {directory}/excluded.json"
            )
        console.print(f"Model:  {directory}/model")
    console.print(f"Report: {shorten_path(first_context.workspace.output)}/report.html")
    console.print(f"Next:   {_suggest_command(first_context, results[steps[0]].metrics)}")


def print_data_changes(console: Console, lines: Sequence[str], prefix: str = "") -> None:
    for line in lines:
        console.print(prefix + line, style="yellow")


def print_finished_run(
    file: IO[str], output: str, metrics: Mapping[str, Metrics], record: RunRecord | None
) -> None:
    console = terminal.create_console(file)
    console.print(f"The run in {shorten_path(output)} has finished. There is nothing to resume.")
    _print_metrics(console, "", metrics)
    if record:
        for split_column, changes in record.data_changes.items():
            prefix = f"{split_column}: " if split_column else ""
            print_data_changes(console, changes.describe(), prefix)


def _select_shown_splits(metrics: Mapping[str, Metrics]) -> Mapping[str, Metrics]:
    held_out = {split: entries for split, entries in metrics.items() if split != "train"}
    return held_out or metrics


def _print_metrics(console: Console, title: str, metrics: Mapping[str, Metrics]) -> None:
    console.print(f"\n{title}" if title else "", style="bold")
    console.print(terminal.build_metrics_table(_select_shown_splits(metrics)))


def _locate_program() -> str:
    script = storage.resolve_uri("cm2ray", storage.get_parent(sys.executable))
    if shutil.which("cm2ray") or not storage.exists(script):
        return "cm2ray"
    return shorten_path(script)


def _suggest_command(context: Context, metrics: Mapping[str, Metrics]) -> str:
    """``predict`` on a held-out clip if that is a whole file, and otherwise ``evaluate``."""
    dataset = context.dataset
    program = _locate_program()
    model = f"{shorten_path(context.output_directory)}/model"
    clips = dataset.manifest.list_uncut_clips()
    clip = min(clips, key=lambda clip: (_PREFERRED_SPLITS.index(clip.split), -len(clip.sources)))
    sources = {name: clip.sources[name] for name in dataset.refs if name in clip.sources}
    are_entire_files = all(source.span in (Span(), WITH_VIDEO) for source in sources.values())
    if dataset.manifest.modalities[0] in sources and are_entire_files:
        files = [
            f"{name}={shorten_path(source.recording.location)}" for name, source in sources.items()
        ]
        options = ["--events"] if clip.row in dataset.manifest.recordings else []
        command = shlex.join([program, "predict", model, *files, *options])
        # With escaped file names, the printed command would not find the files.
        if escape_control_characters(command) == command:
            return command
    manifest = shorten_path(dataset.manifest.uri)
    split = next((split for split in _PREFERRED_SPLITS if split in metrics), "train")
    return shlex.join([program, "evaluate", model, manifest, "--split", split])
