"""The command that lists runs."""

import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from cm2ray import storage
from cm2ray.cli.arguments import AsJson

if TYPE_CHECKING:
    from cm2ray.pipeline.run_listing import RunSummary


def runs(
    root: Annotated[str, typer.Argument(metavar="ROOT", help="The directory or bucket to search.")],
    as_json: AsJson = False,
) -> None:
    """List the runs under a directory or bucket.

    Each run has its state and its test metrics. The list shows only the settings that differ
    among the runs.
    """
    from cm2ray.pipeline.run_listing import list_runs
    from cm2ray.report import terminal

    uri = storage.resolve_uri(root)
    summaries = list_runs(uri)
    if as_json:
        print(json.dumps({"runs": list(map(asdict, summaries))}, default=str))
        return
    console = terminal.create_console(sys.stdout)
    if not summaries:
        console.print(f"There is no run under {uri}.")
    for run in summaries:
        fields = [run.output.removeprefix(f"{uri}/"), run.state, run.command, run.started, run.name]
        console.print(_escape_newlines("  ".join(filter(None, fields))), style="bold")
        for line in _list_details(run):
            console.print(f"  {_escape_newlines(line)}")


def _escape_newlines(text: str) -> str:
    """A line break in a user's text must not look like the start of another run."""
    return text.replace("\n", "\\n")


def _list_details(run: RunSummary) -> list[str]:
    from cm2ray.evaluation.formatting import format_metric, select_headline_metrics

    lines = []
    if run.settings:
        assignments = (f"{key}={_format_value(value)}" for key, value in run.settings.items())
        lines.append(" ".join(assignments))
    split = "test" if "test" in run.metrics else "val"
    for sensors, entry in run.metrics.get(split, {}).items():
        metrics = select_headline_metrics(entry)
        keys = [key for key in metrics if key != "uncalibrated"]
        values = ", ".join(f"{key} {format_metric(key, metrics[key])}" for key in keys)
        lines.append(f"{split} {sensors}: {values}")
    for changes in run.data_changes.values():
        if not changes["comparable"]:
            lines.append(f"Not comparable with {changes['baseline']}: the data changed.")
    if run.error:
        lines.append(f"error: {run.error}")
    return lines


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
