"""The metrics of each kind of task, as its benchmark defines them."""

from collections.abc import Collection, Sequence

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.data.task import Targets, Task, parse_flag
from cm2ray.evaluation.calibration import list_temperature_keys
from cm2ray.evaluation.formatting import is_count, round_metric
from cm2ray.evaluation.metrics import Metrics, compute_accuracy
from cm2ray.evaluation.scores import SubsetScores

# The metrics by which each kind of task is compared. The first is the main one.
MAIN_METRICS = {
    "single_label": ("top1", "mean1"),
    "verb_noun": ("action_top1", "verb_top1", "noun_top1"),
    "multi_label": ("map",),
    "regression": ("mse",),
}
_TOP_K = 5


def compute_metrics(
    task: Task,
    scores: SubsetScores,
    targets: Targets,
    clips: Sequence[Clip],
    is_selected: np.ndarray,
    temperature_keys: Collection[str],
) -> Metrics:
    """For each subset, on the clips of the mask ``is_selected`` that have targets and scores.

    A class that the task does not have counts as a wrong prediction.
    """
    metrics = {}
    for subset in scores:
        rows = np.flatnonzero(is_selected & targets.labelled & scores.get_scored_mask(subset))
        if not len(rows):
            continue
        selected_targets = Targets(*(array[rows] for array in targets))
        selected_clips = [clips[row] for row in rows.tolist()]
        entry = _compute_entry(
            task, scores.fuse_rows(subset, rows), selected_targets, selected_clips
        )
        for key, value in entry.items():
            if not is_count(key):
                entry[key] = round_metric(key, value)
        entry["clips"] = len(rows)
        if not set(list_temperature_keys(task, subset)).issubset(temperature_keys):
            entry["uncalibrated"] = True
        metrics[subset] = entry
    return metrics


def _compute_entry(
    task: Task, outputs: np.ndarray, targets: Targets, clips: Sequence[Clip]
) -> dict[str, float]:
    match task.kind:
        case "single_label":
            predicted = np.array(task.classes[0], object)[outputs.argmax(1)]
            return compute_accuracy(predicted, targets.cells[:, 0])
        case "verb_noun":
            hits = _find_verb_noun_hits(task.split_outputs(outputs), targets.values)
            return _compute_verb_noun_metrics(hits, clips)
        case "multi_label":
            precisions = compute_average_precisions(outputs, targets.values)
            return {"map": np.nanmean(precisions) if targets.values.any() else 0}
        case "regression":
            return _compute_regression_metrics(
                task, task.denormalize(outputs), targets.values, clips
            )


def _rank_top_k(scores: np.ndarray) -> np.ndarray:
    return np.argsort(-scores, 1, kind="stable")[:, :_TOP_K]


def _find_verb_noun_hits(heads: list[np.ndarray], values: np.ndarray) -> dict[str, np.ndarray]:
    """For verbs, nouns and actions, whether each clip's k-th best prediction is its target.

    As in EPIC-KITCHENS-100, an action's probability is the product of its verb's and its noun's.
    """
    verb_scores, noun_scores = heads
    top_verbs = _rank_top_k(verb_scores)
    top_nouns = _rank_top_k(noun_scores)
    verb_hits = top_verbs == values[:, :1]
    noun_hits = top_nouns == values[:, 1:]
    top_verb_scores = np.take_along_axis(verb_scores, top_verbs, 1)
    top_noun_scores = np.take_along_axis(noun_scores, top_nouns, 1)
    pair_scores = (top_verb_scores[:, :, None] + top_noun_scores[:, None]).reshape(len(values), -1)
    pair_hits = (verb_hits[:, :, None] & noun_hits[:, None]).reshape(pair_scores.shape)
    action_hits = np.take_along_axis(pair_hits, _rank_top_k(pair_scores), 1)
    return {"verb": verb_hits, "noun": noun_hits, "action": action_hits}


def _compute_verb_noun_metrics(
    hits_by_head: dict[str, np.ndarray], clips: Sequence[Clip]
) -> dict[str, float]:
    def read_flags(column: str) -> np.ndarray:
        return np.array([parse_flag(clip.extra.get(column, "")) for clip in clips])

    entry = {}
    for k in (1, _TOP_K):
        for name, hits in hits_by_head.items():
            entry[f"{name}_top{k}"] = 100 * hits[:, :k].any(1).mean()
    is_tail = {"verb": read_flags("tail_verb"), "noun": read_flags("tail_noun")}
    is_tail["action"] = is_tail["verb"] | is_tail["noun"]
    for name, hits in hits_by_head.items():
        if is_tail[name].any():
            entry[f"tail_{name}_top1"] = 100 * hits[is_tail[name], 0].mean()
            entry[f"tail_{name}_clips"] = int(is_tail[name].sum())
    is_unseen = read_flags("unseen")
    if is_unseen.any():
        for name, hits in hits_by_head.items():
            entry[f"unseen_{name}_top1"] = 100 * hits[is_unseen, 0].mean()
        entry["unseen_clips"] = int(is_unseen.sum())
    return entry


def compute_average_precisions(outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """In percent for each label, and NaN for a label that no clip has."""
    from sklearn.metrics import average_precision_score

    precisions = np.full(values.shape[1], np.nan)
    for index in np.flatnonzero(values.any(0)):
        precisions[index] = 100 * average_precision_score(values[:, index], outputs[:, index])
    return precisions


def compute_squared_errors(
    task: Task, predicted: np.ndarray, values: np.ndarray, clips: Sequence[Clip]
) -> np.ndarray:
    """A row for each clip or, as in UDIVA, for each subject, whose clips are merged."""
    if not task.by_subject:
        return (predicted - values) ** 2
    groups: dict[str | int, list[int]] = {}
    for index, clip in enumerate(clips):
        groups.setdefault(clip.subject or index, []).append(index)
    merge = getattr(np, task.by_subject)
    differences = [merge(predicted[rows], 0) - merge(values[rows], 0) for rows in groups.values()]
    return np.array(differences) ** 2


def _compute_regression_metrics(
    task: Task, predicted: np.ndarray, values: np.ndarray, clips: Sequence[Clip]
) -> dict[str, float]:
    errors = compute_squared_errors(task, predicted, values, clips)
    training_mean = np.broadcast_to(task.mean, values.shape)
    baseline_errors = compute_squared_errors(task, training_mean, values, clips)
    entry = {"mse": errors.mean(), "baseline_mse": baseline_errors.mean()}
    if task.by_subject:
        entry["clip_mse"] = ((predicted - values) ** 2).mean()
        entry["subjects"] = len(errors)
    return entry
