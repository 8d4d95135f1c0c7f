"""Temperatures that turn scores into probabilities, and the confidence that a prediction needs."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from cm2ray.data.task import Targets, Task
from cm2ray.evaluation.scores import SubsetScores, split_rows

_LOG_TEMPERATURE_RANGE = (np.log(1e-3), np.log(10))
_REJECTED_PERCENT = 5


def compute_log_probabilities(scores: np.ndarray, temperature: float) -> np.ndarray:
    logits = scores.astype(np.float64) / temperature
    logits -= logits.max(-1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return logits


def list_temperature_keys(task: Task, subset: str) -> list[str]:
    """A model has a temperature for each subset of modalities and each head with classes."""
    if len(task.heads) == 1:
        return [subset]
    return [f"{subset}:{column}" for column in task.columns[: len(task.heads)]]


def interpret_outputs(
    task: Task,
    outputs: np.ndarray,
    subset: str,
    temperatures: Mapping[str, float],
    default_temperature: float = 1,
) -> list[np.ndarray]:
    """The probabilities of each head's classes or of the labels, or else the predicted numbers."""
    if task.kind == "regression":
        return [task.denormalize(outputs)]
    if task.kind == "multi_label":
        return [np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))]
    heads = zip(list_temperature_keys(task, subset), task.split_outputs(outputs), strict=True)
    return [
        np.exp(compute_log_probabilities(scores, temperatures.get(key, default_temperature)))
        for key, scores in heads
    ]


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Minimize the cross-entropy against smoothed targets.

    As in Platt scaling, n clips give the true class a target of (n + 1) / (n + 2), so that a
    small set without mistakes does not lead to certainty.
    """
    from scipy.optimize import minimize_scalar

    clip_count, class_count = scores.shape
    smoothing = 1 / (clip_count + 2)
    smoothed_targets = np.full(scores.shape, smoothing / (class_count - 1))
    smoothed_targets[np.arange(clip_count), targets] = 1 - smoothing
    batches = split_rows(clip_count, class_count)

    def compute_loss(log_temperature: float) -> float:
        loss = 0.0
        for rows in batches:
            log_probabilities = compute_log_probabilities(scores[rows], np.exp(log_temperature))
            loss -= (smoothed_targets[rows] * log_probabilities).sum()
        return loss

    return float(np.exp(minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_RANGE).x))


def fit_threshold(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """The highest confidence that 95% of the correct predictions reach, rounded down."""
    confidences = np.sort(confidence[is_correct])
    if not len(confidences):
        return 0.0
    threshold = confidences[len(confidences) * _REJECTED_PERCENT // 100]
    return math.floor(1e4 * threshold) / 1e4


@dataclass(frozen=True)
class Calibration:
    """Both dictionaries are keyed by subset of modalities."""

    temperatures: dict[str, float]
    thresholds: dict[str, float]

    def __or__(self, other: Calibration) -> Calibration:
        return Calibration(
            self.temperatures | other.temperatures, self.thresholds | other.thresholds
        )

    def exclude_modalities(self, modalities: Collection[str]) -> Calibration:
        """Without the subsets that have any of ``modalities``."""

        def filter_subsets(values: dict[str, float]) -> dict[str, float]:
            return {
                key: value
                for key, value in values.items()
                if set(re.split("[+:]", key)).isdisjoint(modalities)
            }

        return Calibration(filter_subsets(self.temperatures), filter_subsets(self.thresholds))


def fit_calibration(
    task: Task,
    scores: SubsetScores,
    targets: Targets,
    is_val: np.ndarray,
    frozen_modalities: Collection[str] = (),
) -> Calibration:
    """Calibrate each subset on the clips of ``is_val`` that have all of its sensors.

    A subset of only ``frozen_modalities`` is skipped, so that its probabilities stay as they are.
    """
    calibration = Calibration({}, {})
    if not task.heads:
        return calibration
    for subset in scores:
        if set(subset.split("+")).issubset(frozen_modalities):
            continue
        is_usable = is_val & scores.get_complete_mask(subset)
        outputs = scores.fuse_rows(subset, is_usable)
        values = targets.values[is_usable]
        keys = list_temperature_keys(task, subset)
        for key, head_scores, classes in zip(
            keys, task.split_outputs(outputs), values.T, strict=True
        ):
            rows = classes >= 0
            if rows.any():
                calibration.temperatures[key] = fit_temperature(head_scores[rows], classes[rows])
        rows = (values >= 0).all(1)
        if rows.any():
            heads = interpret_outputs(task, outputs[rows], subset, calibration.temperatures)
            confidence = np.prod([probabilities.max(1) for probabilities in heads], 0)
            predicted = np.stack([probabilities.argmax(1) for probabilities in heads], 1)
            is_correct = (predicted == values[rows]).all(1)
            calibration.thresholds[subset] = fit_threshold(confidence, is_correct)
    return calibration
