"""Accuracy and agreement, and the entries that ``metrics.json`` holds."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from cm2ray.evaluation.formatting import is_count, round_metric
from cm2ray.evaluation.scores import SubsetScores, fuse_scores, has_scores

# By subset of modalities, the value of each metric. Those of events are nested dictionaries.
Metrics = dict[str, dict[str, Any]]


def compute_accuracy(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Top-1, and its mean over the classes that occur in ``labels``, in percent."""
    is_correct = predicted == labels
    _, classes = np.unique(labels, return_inverse=True)
    recalls = np.bincount(classes, is_correct) / np.bincount(classes)
    return {
        "top1": round(100 * float(is_correct.mean()), 2),
        "mean1": round(100 * float(recalls.mean()), 2),
        "clips": len(labels),
    }


def compute_kappa(first: np.ndarray, second: np.ndarray) -> float:
    """Cohen's kappa of two arrays of class indices: 0 by chance, and 1 for equal arrays.

    It is 0 too where both hold one class only, since chance then explains all agreement.
    """
    class_count = max(first.max(), second.max()) + 1
    first_counts = np.bincount(first, minlength=class_count)
    second_counts = np.bincount(second, minlength=class_count)
    chance_agreement = float(first_counts @ second_counts) / len(first) ** 2
    if chance_agreement == 1:
        return 0.0
    return (float((first == second).mean()) - chance_agreement) / (1 - chance_agreement)


def compute_class_weights(targets: np.ndarray) -> np.ndarray:
    """A weight for each clip, which turns the mean over clips into the mean over classes."""
    _, classes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    return (len(targets) / len(counts) / counts[classes]).astype(np.float32)


def add_agreement(metrics: Metrics, scores: SubsetScores, is_unlabelled: np.ndarray) -> Metrics:
    """Add how often each sensor predicts what the earlier ones do together, without labels."""
    for position, name in enumerate(scores.sensors[1:], start=1):
        earlier_scores = fuse_scores(
            scores.fuse_rows(earlier, is_unlabelled) for earlier in scores.sensors[:position]
        )
        sensor_scores = scores.fuse_rows(name, is_unlabelled)
        rows = has_scores(earlier_scores) & has_scores(sensor_scores)
        if not rows.any():
            continue
        expected = earlier_scores[rows].argmax(1)
        predicted = sensor_scores[rows].argmax(1)
        entry = metrics.setdefault(name, {})
        entry["agreement"] = round(100 * float((expected == predicted).mean()), 2)
        entry["agreement_beyond_chance"] = round(100 * compute_kappa(expected, predicted), 2)
        entry["unlabelled"] = len(predicted)
    return metrics


def describe_fusion_regression(scores: SubsetScores, targets: np.ndarray) -> str:
    """A sentence if all sensors together score below one of them, on that one's clips of ``val``.

    ``targets`` are class indices, and -1 outside ``val``.
    """
    *_, full_subset = scores
    is_val = targets >= 0
    is_fusion_correct = scores.fuse_rows(full_subset, is_val).argmax(1) == targets[is_val]
    regressions = []
    for name in scores:
        if "+" in name:
            continue
        sensor_scores = scores.fuse_rows(name, is_val)
        rows = has_scores(sensor_scores)
        is_correct = (sensor_scores.argmax(1) == targets[is_val])[rows]
        if is_correct.sum() > is_fusion_correct[rows].sum():
            regressions.append((is_correct.mean(), is_fusion_correct[rows].mean(), name))
    if not regressions:
        return ""
    sensor_accuracy, fused_accuracy, name = max(regressions)
    return (
        f"On val, fusion ({full_subset}, {fused_accuracy:.1%}) scores below {name} alone "
        f"({sensor_accuracy:.1%})."
    )


def add_exclusion_counts(metrics: Metrics, excluded: Mapping[str, Collection[int]]) -> Metrics:
    """Add to each entry how many clips have one of its sensors unreadable or dead, if any."""
    for name, entry in metrics.items():
        if clips := {clip for sensor in name.split("+") for clip in excluded.get(sensor, ())}:
            entry["excluded"] = len(clips)
    return metrics


def average_metrics(runs: Sequence[Mapping[str, Metrics]]) -> dict[str, Metrics]:
    """By split, the mean of each entry that all ``runs`` have."""
    means: dict[str, Metrics] = {}
    for split, metrics in runs[0].items():
        for name in metrics:
            entries = [run[split][name] for run in runs if name in run.get(split, ())]
            if len(entries) == len(runs):
                means.setdefault(split, {})[name] = _average_entries(entries)
    return means


def _average_entries(entries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Counts add up, and the result is uncalibrated if any entry is."""
    mean: dict[str, Any] = {}
    for key in dict.fromkeys(key for entry in entries for key in entry):
        values = [entry[key] for entry in entries if key in entry]
        if isinstance(values[0], Mapping):
            mean[key] = _average_entries(values)
        elif key == "uncalibrated":
            mean[key] = True
        elif is_count(key):
            mean[key] = sum(values)
        else:
            mean[key] = round_metric(key, sum(values) / len(values))
    return mean
