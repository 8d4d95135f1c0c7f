"""The events in recordings of any length, and their metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from cm2ray.data.manifest import Manifest
from cm2ray.data.timing import Clock
from cm2ray.errors import UserError
from cm2ray.evaluation.event_decoding import EventModel
from cm2ray.evaluation.metrics import Metrics
from cm2ray.evaluation.scores import SubsetScores, get_subset_name
from cm2ray.evaluation.segments import Events, WindowSettings
from cm2ray.evaluation.window_sequences import AnnotatedWindows
from cm2ray.evaluation.window_suppression import ScoredWindow
from cm2ray.inference.inputs import Inputs
from cm2ray.inference.prediction import PredictionBuilder
from cm2ray.inference.progress import ProgressCallback, ignore_progress
from cm2ray.inference.window_scoring import score_windows
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model
from cm2ray.signals.settings import Views


def require_events(metadata: ModelMetadata) -> None:
    if metadata.task.kind != "single_label":
        raise UserError(
            f"Events need a model with one label at a time, and its task is {metadata.task.kind}. "
            "Use a timeline"
        )


def build_event_model(
    metadata: ModelMetadata, modalities: Sequence[str], settings: WindowSettings
) -> EventModel:
    window, step = metadata.get_window_lengths(settings)
    model = metadata.build_event_model(get_subset_name(modalities), window, step)
    if settings.threshold is None:
        return model
    return replace(model, settings=replace(model.settings, threshold=settings.threshold))


def compute_probabilities(
    builder: PredictionBuilder, scores: np.ndarray, modalities: Sequence[str]
) -> np.ndarray | None:
    return builder.compute_heads(scores, modalities)[0] if modalities else None


def find_events(
    model: Model,
    inputs: Inputs,
    settings: WindowSettings,
    views: Views = Views(),
    on_progress: ProgressCallback = ignore_progress,
    clocks: Mapping[str, Clock] = {},
) -> Events:
    """``inputs`` are those of ``score_windows``."""
    require_events(model.metadata)
    scored = score_windows(model, inputs, settings, views, on_progress, clocks)
    event_model = build_event_model(model.metadata, scored.modalities, settings)
    convert_scores = partial(compute_probabilities, PredictionBuilder(model.metadata, True))
    windows = (
        ScoredWindow(start, end, convert_scores(*window_scores))
        for (start, end), window_scores in zip(scored.bounds.tolist(), scored.scores, strict=True)
    )
    events = event_model.decode_events(windows)
    if settings.threshold is not None:
        # The decoder may pass through an unlikely class on its way between two others.
        events = [event for event in events if event.confidence >= settings.threshold]
    return Events(events, scored.seconds, scored.window, scored.step, scored.notes)


def add_event_metrics(
    metrics: Metrics, manifest: Manifest, split: str, scores: SubsetScores, metadata: ModelMetadata
) -> None:
    """For the annotated recordings of ``split``. ``scores`` are those of the manifest's clips."""
    windows = AnnotatedWindows.from_clips(manifest, manifest.clips, split)
    if not (windows and manifest.layout):
        return
    for subset in scores:
        model = metadata.build_event_model(subset, manifest.layout.window, manifest.layout.step)
        if entry := windows.compute_metrics(partial(scores.fuse_rows, subset), model):
            metrics.setdefault(subset, {}).update(entry)
