"""Scoring the windows of long recordings. Each is scored as a clip with that range would be."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Clock, compute_windows
from cm2ray.errors import UserError
from cm2ray.evaluation.segments import (
    WindowSettings,
)
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.inputs import (
    Inputs,
    parse_frame_rate,
    parse_speaker,
    prefix_errors,
    resolve_modalities,
)
from cm2ray.inference.progress import (
    ProgressCallback,
    ScoringProgress,
    format_warning,
)
from cm2ray.model.model import Model
from cm2ray.signals.recordings import NO_FILE, Recording, Source, list_recording_files
from cm2ray.signals.settings import Views
from cm2ray.signals.spans import WITH_VIDEO
from cm2ray.signals.table import normalize_column_name


class WindowScores(NamedTuple):
    """One window's raw scores, and the modalities that gave them."""

    scores: np.ndarray
    modalities: list[str]


class ScoredWindows(NamedTuple):
    """``bounds``, ``scores`` and ``used_modalities`` have an entry for each window.

    ``modalities`` are all that were given. ``scores`` can be iterated once.
    """

    bounds: np.ndarray
    scores: Iterator[WindowScores]
    used_modalities: list[list[str]]
    modalities: list[str]
    notes: list[str]
    seconds: float
    window: float
    step: float


def score_windows(
    model: Model,
    inputs: Inputs,
    settings: WindowSettings,
    views: Views,
    on_progress: ProgressCallback,
    clocks: Mapping[str, Clock],
) -> ScoredWindows:
    """``inputs`` has a file for each modality, and any ``NAME_fps`` or ``NAME_speaker``.

    ``clocks`` has the sensors that have an offset or a drift.
    """
    window, step = model.metadata.get_window_lengths(settings)
    recordings = _resolve_recordings(model, inputs)
    speaker_columns = {
        f"{normalize_column_name(name)}_speaker": parse_speaker(model, name, inputs)
        for name in recordings.keys() & model.sides.keys()
    }
    with ExitStack() as downloads:
        local_recordings = _download_recordings(recordings, downloads)
        durations = _read_durations(model, recordings, local_recordings)
        clocks = {name: clocks.get(name, Clock()) for name in durations}
        ends = {name: clocks[name].to_reference_time(durations[name]) for name in durations}
        seconds = max(ends.values())
        bounds = compute_windows(seconds, window, step)
        clips = []
        for index, (start, end) in enumerate(bounds.tolist()):
            sources = _build_sources(local_recordings, durations, clocks, start, end)
            clips.append(Clip(index, "", "", "", "", sources, speaker_columns))
        progress = ScoringProgress(clips, list(recordings), on_progress)
        scores = ClipScorer(model, clips, progress, views, sliding_window=True).compute_scores()

    notes = [
        f"{name} ends at {end:.1f} s of {seconds:.1f} s; the rest is without it."
        for name, end in ends.items()
        if name not in clips[-1].sources
    ]
    for name, warnings in progress.warnings.items():
        notes += [format_warning(name, warning) for warning in sorted(set(warnings.values()))]
    notes += _describe_missing_windows(progress, bounds, recordings)
    used_modalities = list(map(progress.get_used_modalities, range(len(clips))))
    window_scores = map(WindowScores, scores.iterate_combined_rows(), used_modalities, strict=True)
    lengths = round(seconds, 3), round(window, 3), round(step, 3)
    return ScoredWindows(bounds, window_scores, used_modalities, list(recordings), notes, *lengths)


def _resolve_recordings(model: Model, inputs: Inputs) -> dict[str, Recording]:
    recordings = {}
    for name, value in resolve_modalities(model, inputs).items():
        if not isinstance(value, str | os.PathLike):
            raise UserError(f"{name}: give a path. For frames in memory there is `stream`")
        # A side that is taken from the video has the video's frame rate.
        rate_owner = name if name in inputs else model.modalities[0]
        recordings[name] = Recording.from_location(
            storage.resolve_uri(value), parse_frame_rate(rate_owner, inputs), rate_owner
        )
        if name in model.sides:
            with prefix_errors(name, recordings[name].uri):
                _validate_side(model, name, recordings[name])
    if not recordings:
        raise UserError(f"Give a recording for at least one of: {', '.join(model.modalities)}")
    return recordings


def _validate_side(model: Model, name: str, recording: Recording) -> None:
    """Sides are read after the entire video, which is too late to report a wrong file name."""
    if not (storage.exists(recording.uri) or list_recording_files(recording.uri)):
        raise UserError(NO_FILE)
    if model.sides[name].extractor.kind == "array" and not recording.fps:
        raise UserError(f"an array has no timestamps: add {name}_fps= with its rows a second")


def _download_recordings(
    recordings: Mapping[str, Recording], downloads: ExitStack
) -> dict[str, Recording]:
    """The recordings with each remote file replaced by one local copy."""
    paths = {}
    for uri in {recording.uri for recording in recordings.values()}:
        if storage.exists(uri):
            paths[uri] = downloads.enter_context(storage.open_for_reading(uri))
    return {
        name: recording._replace(uri=paths.get(recording.uri, recording.uri))
        for name, recording in recordings.items()
    }


def _read_durations(
    model: Model, recordings: Mapping[str, Recording], local_recordings: Mapping[str, Recording]
) -> dict[str, float]:
    durations = {}
    for name in filter(recordings.__contains__, model.signals):
        with prefix_errors(name, recordings[name].uri):
            duration = model.signals[name].read_duration(local_recordings[name])
            if duration is None:
                raise UserError(f"it has no timestamps: add {name}_fps= or {name}_sample_rate=")
        durations[name] = duration
    return durations


def _build_sources(
    recordings: Mapping[str, Recording],
    durations: Mapping[str, float],
    clocks: Mapping[str, Clock],
    start: float,
    end: float,
) -> dict[str, Source]:
    """Sensors have ``durations``. Side modalities follow their sensor."""
    sources = {}
    for name, recording in recordings.items():
        if name not in durations:
            sources[name] = Source(recording, WITH_VIDEO)
        elif span := clocks[name].locate_window(start, end, durations[name]):
            sources[name] = Source(recording, span)
    return sources


def _describe_missing_windows(
    progress: ScoringProgress, bounds: np.ndarray, recordings: Mapping[str, Recording]
) -> Iterator[str]:
    """A corrupt range costs a sensor only its windows. A file with no usable window is an error."""

    def describe_windows(reasons: Mapping[int, object]) -> str:
        start = bounds[min(reasons), 0]
        end = bounds[max(reasons), 1]
        return f"{len(reasons)} window(s) between {start:.1f} s and {end:.1f} s"

    for name, errors in progress.errors.items():
        if not errors:
            continue
        first_error = errors[min(errors)]
        if not (progress.is_used[name].any() or progress.no_signal[name]):
            raise UserError(f"{name}: {recordings[name].uri}: {first_error}")
        yield f"{name} is left out of {describe_windows(errors)}. In the first, {first_error}."
    for name, reasons in progress.no_signal.items():
        if reasons:
            yield (
                f"{name} has no signal in {describe_windows(reasons)}, and is left out. "
                f"In the first, {reasons[min(reasons)]}."
            )
