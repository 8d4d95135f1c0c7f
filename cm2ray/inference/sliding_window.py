"""A timeline of long recordings: the labels of their windows, merged into segments."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from cm2ray.data.timing import Clock
from cm2ray.errors import UserError
from cm2ray.evaluation import segments
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.evaluation.segments import (
    Segment,
    Segments,
    WindowPrediction,
    WindowSettings,
)
from cm2ray.inference.inputs import (
    Inputs,
)
from cm2ray.inference.prediction import MULTI_LABEL_THRESHOLD, PredictionBuilder
from cm2ray.inference.progress import (
    ProgressCallback,
    ignore_progress,
)
from cm2ray.inference.window_scoring import WindowScores, score_windows
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model
from cm2ray.signals.settings import Views


def require_labels(metadata: ModelMetadata) -> None:
    if metadata.task.kind == "regression":
        raise UserError("This model predicts numbers, so it has no labelled segments")


def find_segments(
    model: Model,
    inputs: Inputs,
    settings: WindowSettings,
    views: Views = Views(),
    on_progress: ProgressCallback = ignore_progress,
    clocks: Mapping[str, Clock] = {},
) -> Segments:
    """``inputs`` are those of ``score_windows``."""
    require_labels(model.metadata)
    scored = score_windows(model, inputs, settings, views, on_progress, clocks)
    builder = PredictionBuilder(model.metadata, sliding_window=True)
    unknown_label = builder.unknown_label
    notes = list(scored.notes)
    if model.task.kind == "multi_label":
        merged = _merge_multi_label(builder, scored.scores, scored.bounds, settings.threshold)
    else:
        merged = _merge_single_label(builder, scored.scores, scored.bounds, settings.threshold)
        if settings.threshold is None:
            notes += _describe_missing_thresholds(model, scored.used_modalities, unknown_label)
    return Segments(merged, scored.seconds, scored.window, scored.step, notes, unknown_label)


def _merge_single_label(
    builder: PredictionBuilder,
    window_scores: Iterable[WindowScores],
    bounds: np.ndarray,
    requested_threshold: float | None,
) -> list[Segment]:
    windows = []
    for scores, modalities in window_scores:
        label, confidence = builder.find_top_class(scores, modalities)
        threshold = builder.get_threshold(modalities, requested_threshold)
        reaches_threshold = bool(modalities) and confidence >= threshold
        windows.append(WindowPrediction(label, confidence, reaches_threshold))
    return segments.merge_windows(bounds, windows, builder.unknown_label)


def _merge_multi_label(
    builder: PredictionBuilder,
    window_scores: Iterable[WindowScores],
    bounds: np.ndarray,
    requested_threshold: float | None,
) -> list[Segment]:
    probabilities = np.zeros((len(bounds), len(builder.classes)))
    for index, (scores, modalities) in enumerate(window_scores):
        if modalities:
            probabilities[index] = builder.compute_heads(scores, modalities)[0]
    threshold = MULTI_LABEL_THRESHOLD if requested_threshold is None else requested_threshold
    return segments.merge_multi_label_windows(bounds, builder.classes, probabilities, threshold)


def _describe_missing_thresholds(
    model: Model, used_modalities: Sequence[list[str]], unknown_label: str
) -> Iterator[str]:
    subsets = {get_subset_name(modalities) for modalities in used_modalities if modalities}
    if uncalibrated := sorted(subsets.difference(model.metadata.windows.thresholds)):
        yield (
            f"No labelled clips were held out for {', '.join(uncalibrated)}, so the confidence is "
            f"uncalibrated, and nothing is {unknown_label} unless you give a threshold."
        )
