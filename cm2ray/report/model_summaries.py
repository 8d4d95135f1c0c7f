"""The terminal output of ``info`` and ``compare``."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table

from cm2ray.errors import truncate_lines
from cm2ray.report.terminal import build_metrics_table

_MAX_LISTED_CHANGES = 20


def print_model(console: Console, model: Mapping[str, Any]) -> None:
    console.print(f"{model['method']}, {model['task']}, format {model['format_version']}")
    console.print(f"{len(model['classes'])} classes: {', '.join(model['classes'])}")
    if model["clip_seconds"]:
        console.print(f"A clip or window lasts {model['clip_seconds']:.3g} s.")
    console.print("\nSensors", style="bold")
    for name, sensor in model["sensors"].items():
        console.print(f"{name}: {_format_sensor(sensor)}")
    console.print("\nLineage", style="bold")
    for run in model["lineage"]:
        action = f"trained {', '.join(run['modalities'])}"
        if "updated" in run:
            action = f"updated {', '.join(run['updated'])}"
        if run.get("added_classes"):
            action += f", adding {', '.join(run['added_classes'])},"
        console.print(f"cm2ray {run['versions']['cm2ray']} {action} from {run['manifest']}")
    console.print()
    if model["metrics"]:
        console.print(build_metrics_table(model["metrics"]))
    else:
        console.print("The model holds no figures on held-out clips.")


def _format_sensor(sensor: Mapping[str, Any]) -> str:
    parts = [sensor["kind"]]
    if "bits" in sensor:
        parts.append("{bits}-bit, read as {frames} frames of {size} pixels".format_map(sensor))
    if "channels" in sensor:
        parts.append(f"channels {', '.join(sensor['channels'])}")
    if "encoder" in sensor:
        parts.append(f"encoder {sensor['encoder']}")
    if "export" in sensor:
        parts.append(f"exported as {sensor['export']}")
    if sensor.get("unseen_classes"):
        parts.append(f"it has not seen {', '.join(sensor['unseen_classes'])}")
    return "; ".join(parts)


def print_comparison(console: Console, comparison: Mapping[str, Any]) -> None:
    """Classes and subjects are listed only if something changed in them."""
    table = Table("", box=None, header_style="bold")
    for title in ("count", "old %", "new %", "95% interval of change", "fixed", "regressed"):
        table.add_column(title, justify="right")
    table.add_row("all", *_format_summary(comparison), style="bold")
    for group in ("sensor", "subject", "class"):
        for name, summary in comparison[f"by_{group}"].items():
            if group == "sensor" or summary["fixed"] or summary["regressed"]:
                table.add_row(f"{group} {name}", *_format_summary(summary))
    console.print(table)
    changes = sorted(comparison["changes"], key=lambda change: change["change"] == "fixed")
    if changes:
        console.print(
            "\n" + truncate_lines(list(map(_format_change, changes)), _MAX_LISTED_CHANGES)
        )
    verdict = "passes" if comparison["passed"] else "fails"
    console.print(f"\nThe new model {verdict}: {comparison['difference']:+.1f} points.")


def _format_summary(summary: Mapping[str, Any]) -> list[str]:
    scores = f"{summary['old']:.1f}", f"{summary['new']:.1f}"
    interval = "{:+.1f} to {:+.1f}".format(*summary["interval"])
    return [
        str(summary["count"]),
        *scores,
        interval,
        str(summary["fixed"]),
        str(summary["regressed"]),
    ]


def _format_change(change: Mapping[str, Any]) -> str:
    location = f"row {change['row']}, {change['clip_id']}"
    if change["start"] is not None:
        location += f", {change['start']:.1f} to {change['end']:.1f} s"
    label, old, new = (change[key] or "no event" for key in ("label", "old", "new"))
    return f"{change['change']}: {location}, which is {label}: from {old} to {new}"
