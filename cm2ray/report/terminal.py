"""Terminal output. User text is never interpreted as markup or escape codes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from rich.console import Console, JustifyMethod
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from cm2ray.escaping import escape_control_characters
from cm2ray.evaluation.formatting import format_metric, format_metric_title, select_headline_metrics

if TYPE_CHECKING:
    from cm2ray.data.check import CheckReport
    from cm2ray.data.rows import Clip
    from cm2ray.evaluation.segments import Segments

_SECONDS_BETWEEN_LOG_LINES = 15
_MAX_COLUMNS = 6

ProgressCallback = Callable[..., None]


class _EscapingConsole(Console):
    """Rich passes every string through ``render_str``, including table cells and headers."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_control_characters(text), **options)


def create_console(file: IO[str]) -> Console:
    return _EscapingConsole(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ProgressSample(NamedTuple):
    time_seconds: float
    done: int


def _format_throughput(first: _ProgressSample, latest: _ProgressSample, total: int) -> list[str]:
    items_per_second = (latest.done - first.done) / (latest.time_seconds - first.time_seconds)
    remaining_time = timedelta(seconds=round((total - latest.done) / items_per_second))
    rate_format = ".3g" if items_per_second < 100 else ".0f"
    return [f"{items_per_second:{rate_format}}/s", f"{remaining_time} left"]


@contextmanager
def show_progress(console: Console, name: str, unit: str) -> Iterator[ProgressCallback]:
    """Yields ``update(done, total, note)``, which draws a bar or, in a log, periodic lines."""
    first_sample: _ProgressSample | None = None
    last_print_time = time.monotonic()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[status]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    # Progress columns build new Text objects, which bypass render_str.
    task = bar.add_task(f"  {escape_control_characters(name)}", total=None, status="starting")

    def update_progress(done: int, total: int, note: str = "") -> None:
        nonlocal first_sample, last_print_time
        now = time.monotonic()
        # Throughput is measured from the first finished work, which excludes the start-up time.
        if first_sample is None and done:
            first_sample = _ProgressSample(now, done)
        parts = [f"{done}/{total} {unit}"]
        if first_sample and done > first_sample.done:
            parts += _format_throughput(first_sample, _ProgressSample(now, done), total)
        if note:
            parts.append(note)
        status = escape_control_characters(", ".join(parts))
        bar.update(task, completed=done, total=total, status=status)
        if not console.is_terminal and now - last_print_time >= _SECONDS_BETWEEN_LOG_LINES:
            console.print(f"  {name}: {status}")
            last_print_time = now

    if console.is_terminal:
        with bar:
            yield update_progress
    else:
        yield update_progress


def build_metrics_table(by_split: Mapping[str, Mapping[str, Mapping[str, float]]]) -> Table:
    """A row for each subset of sensors in each split. Many metrics transpose the table."""
    entries = {
        (split, subset): select_headline_metrics(metrics)
        for split, metrics_by_subset in by_split.items()
        for subset, metrics in metrics_by_subset.items()
    }
    all_keys = dict.fromkeys(key for metrics in entries.values() for key in metrics)
    keys = [key for key in all_keys if key not in ("uncalibrated", "excluded")]
    rows = [["split", "sensors", *map(format_metric_title, keys), ""]]
    for (split, subset), metrics in entries.items():
        values = [format_metric(key, metrics[key]) if key in metrics else "" for key in keys]
        rows.append([split, subset, *values, _format_remarks(by_split[split][subset])])
    numeric_columns = range(2, 2 + len(keys))
    if len(keys) > _MAX_COLUMNS:
        rows = [list(column) for column in zip(*rows, strict=True)]
        numeric_columns = range(1, len(rows[0]))

    header, *body = rows
    table = Table(box=None, header_style="bold")
    for index, title in enumerate(header):
        justify: JustifyMethod = "right" if index in numeric_columns else "left"
        table.add_column(title, justify=justify, overflow="fold", no_wrap=not title)
    for row in body:
        table.add_row(*row)
    return table


def _format_remarks(metrics: Mapping[str, float]) -> str:
    remarks = []
    if "uncalibrated" in metrics:
        remarks.append("uncalibrated")
    if "excluded" in metrics:
        remarks.append(f"{metrics['excluded']} excluded")
    return ", ".join(remarks)


def _format_mean_and_deviation(key: str, statistics: Mapping[str, float]) -> str:
    values = [statistics["mean"], statistics["sd"]]
    return " ± ".join(format_metric(key, value) for value in values if value is not None)


def print_ablation(console: Console, ablation: Mapping[str, Any]) -> None:
    keys = ablation["measures"]
    for heading, rows in ablation["tables"].items():
        has_parameter_counts = "parameters" in rows[0]
        table = Table("sensor", "trained with", box=None, header_style="bold")
        for key in keys:
            table.add_column(format_metric_title(key), justify="right")
        if has_parameter_counts:
            table.add_column("parameters", justify="right")
        for row in rows:
            cells = [_format_mean_and_deviation(key, row[key]) for key in keys]
            if has_parameter_counts:
                cells.append(f"{row['parameters']:,}")
            table.add_row(row["sensor"], row["variant"], *cells)
        console.print(f"\n{heading} ({ablation['split']}, {ablation['runs']} runs)", style="bold")
        console.print(table)


def print_segments(console: Console, timeline: Segments) -> None:
    from cm2ray.evaluation.segments import format_timestamp

    console.print(f"{'start':14}{'end':14}confidence  label", style="bold")
    for start, end, label, confidence in timeline:
        console.print(
            f"{format_timestamp(start)}  {format_timestamp(end)}  {confidence:10.0%}  {label}"
        )


def _build_class_count_table(clips: Sequence[Clip], split_column: str | None) -> Table:
    counts = Counter((clip.label, clip.split) for clip in clips)
    split_counts = Counter(clip.split for clip in clips)
    splits = [split for split in ("train", "val", "test") if split in split_counts]
    title = f"class ({split_column})" if split_column else "class"
    table = Table(title, box=None, header_style="bold")
    for split in splits:
        table.add_column(split, justify="right")
    for label in sorted({clip.label for clip in clips}):
        table.add_row(label or "(unlabelled)", *(str(counts[label, split]) for split in splits))
    table.add_row("all", *(str(split_counts[split]) for split in splits), style="bold")
    return table


def _describe_modality(report: CheckReport, modality: str) -> str:
    clips = [clip for clip in report.clips if clip.modality == modality]
    lengths = [clip.frames for clip in clips]
    summary = f"{modality}: {len(clips)} clips of {min(lengths)} to {max(lengths)}"
    if clips[0].channels:
        channel_counts = sorted({clip.channels for clip in clips})
        return f"{summary} samples, {' or '.join(map(str, channel_counts))} channel(s)"
    sizes = sorted({(clip.width, clip.height) for clip in clips})
    if len(sizes) < 4:
        size_text = ", ".join(f"{width}x{height}" for width, height in sizes)
    else:
        size_text = f"{len(sizes)} sizes"
    return f"{summary} frames, {size_text}"


def print_check(console: Console, report: CheckReport) -> None:
    """Clips and events by class and split, the sensors, and every problem."""
    for part in report.manifests:
        table = _build_class_count_table(report.list_clips_and_events(part), part.split_column)
        console.print(table, *part.notes, "", sep="\n")
    for modality in dict.fromkeys(clip.modality for clip in report.clips):
        console.print(_describe_modality(report, modality))
    for problem in report.problems:
        if problem.stops_training:
            console.print(f"error: {problem}", style="red")
        else:
            console.print(f"warning: {problem}", style="yellow")
    num_errors = sum(problem.stops_training for problem in report.problems)
    console.print(f"{num_errors} error(s), {len(report.problems) - num_errors} warning(s)")
