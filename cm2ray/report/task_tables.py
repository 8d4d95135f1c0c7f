"""The tables of verb + noun, multi-label and regression reports, as plain values."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.evaluation import tasks
from cm2ray.report.report_data import TaskReportData

_MAX_GROUPS = 60


class Group(NamedTuple):
    """``values`` has the breakdown's metric for each main subset."""

    name: str
    clip_count: int
    values: list[float]


class Breakdown(NamedTuple):
    column: str
    metric: str
    groups: list[Group]


class Mistake(NamedTuple):
    clip: Clip
    target: str
    prediction: str


def _select_rows(report: TaskReportData, split: str) -> np.ndarray:
    is_scored = report.scores.get_scored_mask(report.full_subset)
    return np.flatnonzero(is_scored & report.targets.labelled & (report.splits == split))


def build_breakdowns(report: TaskReportData, split: str) -> list[Breakdown]:
    """By each of the task's columns, and by subject. Keeps the ``_MAX_GROUPS`` largest groups."""
    rows = _select_rows(report, split)
    breakdowns = []
    if report.task.kind == "multi_label":
        breakdowns.append(_build_label_breakdown(report, rows))
    elif report.task.kind == "regression":
        breakdowns.append(_build_output_breakdown(report, rows))
    for head in range(len(report.task.heads)):
        breakdowns.append(_build_class_breakdown(report, rows, head))
    by_subject = _build_subject_breakdown(report, rows, split)
    if by_subject.groups:
        breakdowns.append(by_subject)
    return breakdowns


def _get_outputs_by_subset(report: TaskReportData, rows: np.ndarray) -> list[np.ndarray]:
    return [report.scores.fuse_rows(subset, rows) for subset in report.main_subsets]


def _build_label_breakdown(report: TaskReportData, rows: np.ndarray) -> Breakdown:
    targets = report.targets.values[rows]
    precisions = [
        tasks.compute_average_precisions(outputs, targets)
        for outputs in _get_outputs_by_subset(report, rows)
    ]
    clip_counts = targets.sum(0).astype(int)
    values = np.stack(precisions, 1).tolist()
    return Breakdown(
        "label", "ap", list(map(Group, report.task.columns, clip_counts, values, strict=True))
    )


def _build_output_breakdown(report: TaskReportData, rows: np.ndarray) -> Breakdown:
    task = report.task
    targets = report.targets.values[rows]
    clips = [report.clips[row] for row in rows.tolist()]
    mean_errors = [
        tasks.compute_squared_errors(task, task.denormalize(outputs), targets, clips).mean(0)
        for outputs in _get_outputs_by_subset(report, rows)
    ]
    groups = [
        Group(column, len(rows), values)
        for column, values in zip(task.columns, np.stack(mean_errors, 1).tolist(), strict=True)
    ]
    return Breakdown("output", "mse", groups)


def _build_class_breakdown(report: TaskReportData, rows: np.ndarray, head: int) -> Breakdown:
    targets = report.targets.values[rows, head]
    correct_by_subset = [
        report.task.split_outputs(outputs)[head].argmax(1) == targets
        for outputs in _get_outputs_by_subset(report, rows)
    ]
    correct = np.stack(correct_by_subset, 1)
    class_names = report.targets.cells[rows, head]
    groups = []
    for name, clip_count in Counter(class_names).most_common(_MAX_GROUPS):
        accuracies = 100 * correct[class_names == name].mean(0)
        groups.append(Group(name, clip_count, accuracies.tolist()))
    return Breakdown(report.task.columns[head], "top1", groups)


def _build_subject_breakdown(report: TaskReportData, rows: np.ndarray, split: str) -> Breakdown:
    subjects = np.array([clip.subject for clip in report.clips], object)
    metric = tasks.MAIN_METRICS[report.task.kind][0]
    groups = []
    for name, clip_count in Counter(filter(None, subjects[rows])).most_common(_MAX_GROUPS):
        mask = (subjects == name) & (report.splits == split)
        metrics = tasks.compute_metrics(
            report.task, report.scores, report.targets, report.clips, mask, ()
        )
        values = [metrics[subset][metric] for subset in report.main_subsets if subset in metrics]
        groups.append(Group(name, clip_count, values))
    return Breakdown("subject", metric, groups)


def find_mistakes(report: TaskReportData, split: str) -> list[Mistake]:
    """The clips with the largest error, or most confident wrong class, using all modalities."""
    rows = _select_rows(report, split)
    predictions = report.compute_predictions(report.full_subset, rows)
    errors = _compute_errors(report, predictions, report.targets.values[rows])
    indices = np.argsort(-errors, kind="stable")[: report.num_mistakes]
    return [
        _describe_mistake(report, rows[index], [array[index] for array in predictions])
        for index in indices
        if errors[index]
    ]


def _compute_errors(
    report: TaskReportData, predictions: list[np.ndarray], targets: np.ndarray
) -> np.ndarray:
    """Each clip's error, which is 0 for a correct classification."""
    task = report.task
    if task.heads:
        wrong_confidences = [
            probabilities.max(1) * (probabilities.argmax(1) != classes)
            for probabilities, classes in zip(predictions, targets.T, strict=True)
        ]
        return np.max(wrong_confidences, 0)
    if task.kind == "multi_label":
        errors = abs(predictions[0] - targets).max(1)
        return errors * (errors > 0.5)
    return (((predictions[0] - targets) / task.std) ** 2).mean(1)


def _describe_mistake(report: TaskReportData, row: int, predictions: list[np.ndarray]) -> Mistake:
    task = report.task
    if task.heads:
        target = " ".join(report.targets.cells[row])
        prediction = " ".join(
            class_names[probabilities.argmax()]
            for class_names, probabilities in zip(task.classes, predictions, strict=True)
        )
    else:
        target = _format_outputs(report, report.targets.values[row])
        prediction = _format_outputs(report, predictions[0])
    return Mistake(report.clips[row], target, prediction)


def _format_outputs(report: TaskReportData, values: np.ndarray) -> str:
    if report.task.kind == "multi_label":
        labels = np.array(report.task.columns)[values >= 0.5]
        return ", ".join(labels) or "none"
    return ", ".join(f"{value:.3g}" for value in values)
