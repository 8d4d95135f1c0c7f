"""The events of a run's uncut recordings: for validation, and as targets of distillation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.data.timing import BACKGROUND
from cm2ray.evaluation.event_calibration import EventCalibration
from cm2ray.evaluation.event_decoding import EventModel
from cm2ray.evaluation.window_sequences import AnnotatedWindows, EventValidator, list_sequences
from cm2ray.pipeline.context import Context


def get_event_calibration(context: Context, classes: Sequence[str]) -> EventCalibration:
    """A base keeps its step and transitions, since its sensors' events must not change."""
    manifest = context.dataset.manifest
    base = context.extended_model
    if not base:
        return EventCalibration.from_manifest(manifest, classes)
    if base.events.step is None and manifest.layout:
        return replace(base.events, gaps=manifest.layout.gaps)
    return base.events.pad_classes(len(classes))


def describe_annotations(context: Context, *splits: str) -> object:
    """What a cache key holds of the annotations, which are more exact than the windows' labels."""
    manifest = context.dataset.manifest
    recordings = manifest.recordings.values()
    selected = [(seconds, events) for clip, seconds, events in recordings if clip.split in splits]
    return manifest.layout and [manifest.layout, selected]


def build_event_model(context: Context, classes: Sequence[str], temperature: float) -> EventModel:
    """With the default settings, for a run that has windows and no calibration yet."""
    layout = context.dataset.manifest.layout
    assert layout
    calibration = get_event_calibration(context, classes)
    return calibration.build_model(classes, "", temperature, layout.window, layout.step)


def create_validator(
    context: Context, val_clips: Sequence[Clip], classes: Sequence[str], temperature: float
) -> EventValidator | None:
    """``None`` unless ``val_clips`` have windows with annotated events."""
    windows = AnnotatedWindows.from_clips(context.dataset.manifest, val_clips)
    if not (windows.has_events and any(clip.label for clip in val_clips)):
        return None
    return EventValidator(windows, build_event_model(context, classes, temperature))


def decode_window_classes(
    context: Context, clips: Sequence[Clip], scores: np.ndarray, model: EventModel
) -> np.ndarray:
    """The class of the event at each window's middle. Elsewhere it is the background, or -1."""
    indices = {label: index for index, label in enumerate(model.classes)}
    classes = np.full(len(clips), indices.get(BACKGROUND, -1))
    for sequence in list_sequences(context.dataset.manifest, clips):
        middles = sequence.bounds.mean(1)
        for start, end, label, _ in sequence.decode_events(scores[sequence.indices], model):
            first, stop = np.searchsorted(middles, [start, end])
            classes[sequence.indices[first:stop]] = indices[label]
    return classes
