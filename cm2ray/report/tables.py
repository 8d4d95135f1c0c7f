"""The tables of a single-label report, as plain values for the page's template."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.evaluation import uncertainty
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.evaluation.uncertainty import Estimate
from cm2ray.report.report_data import Evaluation, ReportData

_MAX_GROUPS = 60
_MAX_CONFUSED_CLASSES = 60
_MAX_DISTINCT_NUMBERS = 12
_EMPTY_GROUP = "(empty)"


class Accuracy(NamedTuple):
    subset: str
    clip_count: int
    top1: Estimate
    mean1: Estimate


def compute_accuracy(evaluation: Evaluation, subset: str) -> Accuracy | None:
    rows = evaluation.select_rows(subset)
    if not len(rows):
        return None
    correct = evaluation.get_correct_mask(subset)
    top1 = uncertainty.estimate_top1(correct)
    mean1 = uncertainty.estimate_mean1(correct, evaluation.targets[rows])
    return Accuracy(subset, len(rows), top1, mean1)


def compute_accuracies_by_split(report: ReportData) -> dict[str, list[Accuracy]]:
    """The accuracy of every subset of sensors, on every split with labels."""
    by_split: dict[str, list[Accuracy]] = {}
    for split in ("test", "val", "train"):
        evaluation = Evaluation(report, split, report.labels, [])
        for subset in report.scores:
            if accuracy := compute_accuracy(evaluation, subset):
                by_split.setdefault(split, []).append(accuracy)
    return by_split


class Headline(NamedTuple):
    title: str
    accuracy: Accuracy


def build_headlines(evaluation: Evaluation) -> list[Headline]:
    """The earlier sensors together, each new sensor alone, and all sensors together."""
    if evaluation.reference:
        newest_sensor = evaluation.report.sensors[-1]
        titles = {newest_sensor: f"{newest_sensor} agrees with {evaluation.reference}"}
    else:
        titles = _build_headline_titles(evaluation)
        evaluation = _restrict_to_common_clips(evaluation, list(titles))
    headlines = []
    for subset, title in titles.items():
        if accuracy := compute_accuracy(evaluation, subset):
            headlines.append(Headline(title, accuracy))
    return headlines


def _build_headline_titles(evaluation: Evaluation) -> dict[str, str]:
    report = evaluation.report
    earlier_sensors = report.sensors[: -report.num_new_sensors]
    new_sensors = report.sensors[-report.num_new_sensors :]
    titles = {}
    if earlier_sensors:
        subset = get_subset_name(earlier_sensors)
        titles[subset] = f"{subset} alone" if report.trained_jointly else f"Before: {subset}"
    for sensor in new_sensors:
        if sensor in evaluation.subsets:
            titles[sensor] = f"{sensor} alone"
    subset = report.full_subset
    titles.setdefault(subset, subset if report.trained_jointly else f"Now: {subset}")
    return titles


def _restrict_to_common_clips(evaluation: Evaluation, subsets: Sequence[str]) -> Evaluation:
    """Keep the clips that all ``subsets`` scored, unless no such clip exists."""
    report = evaluation.report
    is_common = np.logical_and.reduce([report.get_predictions(s).classes >= 0 for s in subsets])
    restricted = replace(evaluation, targets=np.where(is_common, evaluation.targets, -1))
    return restricted if restricted.has_rows(report.full_subset) else evaluation


class Group(NamedTuple):
    """``scores`` has a percentage for each evaluated subset, or ``None`` if it scored no clip."""

    name: str
    clip_count: int
    scores: list[float | None]


class Breakdown(NamedTuple):
    column: str
    groups: list[Group]
    note: str = ""


class _Grouping(NamedTuple):
    """Each clip's group name, and the names of the groups to show, in display order."""

    clip_groups: Sequence[str]
    names: Sequence[str]


def build_breakdowns(evaluation: Evaluation) -> Iterator[Breakdown]:
    """Accuracy by class, by subject, and by each other column of the manifest."""
    report = evaluation.report
    rows = np.flatnonzero((report.splits == evaluation.split) & (evaluation.targets >= 0))
    targets = evaluation.targets[rows]
    predicted = np.stack([report.get_predictions(s).classes[rows] for s in evaluation.subsets])

    by_class = _Grouping([report.class_names[target] for target in targets], report.class_names)
    yield Breakdown("class", _score_groups(by_class, predicted, targets))

    clips = [report.clips[row] for row in rows.tolist()]
    columns = {"subject": [clip.subject for clip in clips]}
    columns |= {name: [clip.extra[name] for clip in clips] for name in clips[0].extra}
    for column, cells in columns.items():
        if not any(cells):
            continue
        by_quartile = None if column == "subject" else _group_by_quartile(cells)
        clip_groups, names = by_quartile or _group_by_text(cells)
        if len(names) == len(cells) > _MAX_GROUPS:
            yield Breakdown(column, [], "Every clip has a different value, so there are no groups.")
            continue
        largest = {name for name, _ in Counter(clip_groups).most_common(_MAX_GROUPS)}
        note = ""
        if len(largest) < len(names):
            note = f"The {_MAX_GROUPS} largest of {len(names)} groups."
        grouping = _Grouping(clip_groups, [name for name in names if name in largest])
        yield Breakdown(column, _score_groups(grouping, predicted, targets), note)


def _score_groups(grouping: _Grouping, predicted: np.ndarray, targets: np.ndarray) -> list[Group]:
    """``predicted`` is ``(subsets, clips)``, with -1 where a subset has no scores."""
    num_groups = len(grouping.names)
    index_by_name = {name: index for index, name in enumerate(grouping.names)}
    # Clips of groups that are not shown get the index num_groups.
    indices = np.array([index_by_name.get(name, num_groups) for name in grouping.clip_groups])

    def count_by_group(masks: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(indices, mask, num_groups) for mask in masks], 1)

    clip_counts = np.bincount(indices, minlength=num_groups)
    correct_counts = count_by_group(predicted == targets)
    scored_counts = count_by_group(predicted >= 0)
    groups = []
    for name, index in index_by_name.items():
        if clip_counts[index]:
            counts = zip(correct_counts[index], scored_counts[index], strict=True)
            scores = [100 * correct / scored if scored else None for correct, scored in counts]
            groups.append(Group(name, int(clip_counts[index]), scores))
    return groups


def _group_by_text(cells: list[str]) -> _Grouping:
    def get_sort_key(name: str) -> tuple[int, str]:
        # Names that end in a number sort by length first, so that s2 precedes s10.
        return len(name) if name[-1].isdigit() else 0, name

    clip_groups = [cell or _EMPTY_GROUP for cell in cells]
    return _Grouping(clip_groups, sorted(set(clip_groups), key=get_sort_key))


def _group_by_quartile(cells: list[str]) -> _Grouping | None:
    """For a measurement such as speed or light. ``None`` for text or few distinct numbers."""
    try:
        values = np.array([float(cell.replace(",", ".") or "nan") for cell in cells])
    except ValueError:
        return None
    is_finite = np.isfinite(values)
    if len(np.unique(values[is_finite])) <= _MAX_DISTINCT_NUMBERS:
        return None
    bins = np.searchsorted(np.quantile(values[is_finite], [0.25, 0.5, 0.75]), values)
    empty_bin = 4
    bins[~is_finite] = empty_bin
    names = {}
    for index in np.unique(bins):
        if index == empty_bin:
            names[index] = _EMPTY_GROUP
        else:
            bin_values = values[bins == index]
            names[index] = f"{bin_values.min():g} to {bin_values.max():g}"
    return _Grouping([names[index] for index in bins], list(names.values()))


class ConfusionMatrix(NamedTuple):
    """``counts[i, j]`` clips of ``classes[i]`` were predicted as ``classes[j]``."""

    subset: str
    classes: list[int]
    counts: np.ndarray
    totals: np.ndarray
    truncated: bool


def build_confusion_matrix(evaluation: Evaluation, subset: str) -> ConfusionMatrix:
    """Keeps the ``_MAX_CONFUSED_CLASSES`` classes that occur in the most mistakes."""
    num_classes = len(evaluation.report.class_names)
    rows = evaluation.select_rows(subset)
    targets = evaluation.targets[rows]
    predicted = evaluation.report.get_predictions(subset).classes[rows]
    is_wrong = targets != predicted
    confused_classes = np.concatenate([targets[is_wrong], predicted[is_wrong]])
    mistake_counts = np.bincount(confused_classes, minlength=num_classes)
    classes = np.sort(np.argsort(-mistake_counts, kind="stable")[:_MAX_CONFUSED_CLASSES])
    counts = (targets[:, None] == classes).T.astype(np.float32) @ (predicted[:, None] == classes)
    totals = np.bincount(targets, minlength=num_classes)[classes]
    truncated = len(classes) < num_classes
    return ConfusionMatrix(subset, classes.tolist(), counts.astype(int), totals, truncated)


class SubsetPrediction(NamedTuple):
    class_name: str
    confidence_percent: float
    correct: bool


class Mistake(NamedTuple):
    """``predictions`` has an entry for each evaluated subset that scored the clip."""

    clip: Clip
    target: str
    predictions: dict[str, SubsetPrediction]


def find_mistakes(evaluation: Evaluation) -> list[Mistake]:
    """The clips on which any evaluated subset was wrong with the most confidence."""
    report = evaluation.report
    wrong_confidence = np.zeros(len(report.clips))
    for subset in evaluation.subsets:
        wrong_rows = evaluation.select_rows(subset)[~evaluation.get_correct_mask(subset)]
        confidence = report.get_predictions(subset).confidence[wrong_rows]
        wrong_confidence[wrong_rows] = np.maximum(wrong_confidence[wrong_rows], confidence)
    rows = np.argsort(-wrong_confidence, kind="stable")[: report.num_mistakes]
    return [_describe_mistake(evaluation, row) for row in rows.tolist() if wrong_confidence[row]]


def _describe_mistake(evaluation: Evaluation, row: int) -> Mistake:
    report = evaluation.report
    target = evaluation.targets[row]
    predictions = {}
    for subset in evaluation.subsets:
        classes, confidence = report.get_predictions(subset)
        if classes[row] >= 0:
            predictions[subset] = SubsetPrediction(
                report.class_names[classes[row]], 100 * confidence[row], classes[row] == target
            )
    return Mistake(report.clips[row], report.class_names[target], predictions)
