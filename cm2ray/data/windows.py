"""Cutting a manifest's uncut recordings into sliding windows, each of which is a clip."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count

from cm2ray.data.labels import find_class_spellings, find_clean_spellings
from cm2ray.data.manifest import Manifest, UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.data.settings import AnnotationSettings
from cm2ray.data.timing import (
    BACKGROUND,
    STEPS_PER_WINDOW,
    Annotation,
    Clock,
    Window,
    WindowLayout,
    compute_windows,
)
from cm2ray.data.uncut_rows import DurationReader, UncutRowFinder
from cm2ray.errors import UserError
from cm2ray.signals.recordings import Source

_STEPS_PER_TRAINING_WINDOW = 5
# A sensor that is absent from a greater fraction of a recording's windows gets a note.
_MAX_ABSENT_FRACTION = 0.05


def cut_windows(
    manifest: Manifest, settings: AnnotationSettings, known_classes: Collection[str] = ()
) -> Manifest:
    """The manifest with each uncut row replaced by its windows, or itself if it has none.

    A window takes the label at its middle. ``known_classes`` are those of a trained model. If they
    lack a background class, the windows between annotations are ignored.
    """
    manifest = replace(manifest, problems=list(manifest.problems))
    finder = UncutRowFinder(manifest, settings.tier)
    recordings = _match_spellings(finder.annotated_recordings, known_classes)
    window = settings.window or finder.choose_window()
    if window:
        recordings += finder.find_unlabelled_recordings(window)
    if not recordings:
        return manifest
    if not window:
        raise UserError(
            f"{manifest.uri}: train has no annotated event, and no labelled clip with a duration"
        )
    # Unless train has annotations, the windows are those on which a model of cut clips is used.
    is_annotated = finder.has_training_annotations
    step_count = _STEPS_PER_TRAINING_WINDOW if is_annotated else STEPS_PER_WINDOW
    step = settings.step or round(window / step_count, 4)
    if step > window:
        raise UserError(f"annotations.step ({step:g} s) must not exceed the window ({window:g} s)")
    layout = WindowLayout(window, step, settings.gaps or "background")
    knows_background = BACKGROUND in known_classes if known_classes else is_annotated
    has_background = layout.gaps == "background" and knows_background
    cutter = _WindowCutter(manifest, layout, finder.durations, BACKGROUND if has_background else "")
    recordings_by_row = {recording.clip.row: recording for recording in recordings}
    clips: list[Clip] = []
    absences: list[str] = []
    for clip in manifest.clips:
        if recording := recordings_by_row.get(clip.row):
            windows = list(cutter.cut_recording(recording))
            absences += _describe_absences(clip, windows, manifest.videos)
            clips += windows
        else:
            clips.append(clip)
    note = (
        f"{len(recordings)} uncut recording(s) are read as windows of {window:g} s, "
        f"every {step:g} s. Each window counts as a clip."
    )
    notes = [*manifest.notes, note, *_describe_brief_events(recordings, step)]
    if absences:
        notes.append(
            f"{len(absences)} file(s) cover only part of their annotated recording, and that "
            f"sensor misses the events in the rest. {absences[0]}"
        )
    return replace(manifest, clips=clips, notes=notes, layout=layout, recordings=recordings_by_row)


def _describe_absences(clip: Clip, windows: Sequence[Clip], sensors: Sequence[str]) -> list[str]:
    if not clip.annotations_uri:
        return []
    counts = {
        name: sum(name not in window.sources for window in windows)
        for name in filter(clip.sources.__contains__, sensors)
    }
    return [
        f"In row {clip.row}, {name} lacks {absent_count} of {len(windows)} windows."
        for name, absent_count in counts.items()
        if absent_count > _MAX_ABSENT_FRACTION * len(windows)
    ]


def _describe_brief_events(recordings: Sequence[UncutRecording], step: float) -> list[str]:
    events = (event for recording in recordings for event in recording.annotations or ())
    brief_count = sum(event.end - event.start < step for event in events)
    if not brief_count:
        return []
    return [
        f"{brief_count} annotation(s) are shorter than the step, so no window may have their "
        "label. Lower annotations.step or annotations.window to learn them."
    ]


def _match_spellings(
    recordings: Sequence[UncutRecording], known_classes: Collection[str]
) -> list[UncutRecording]:
    """Spell the labels as the model does, or else cleanly, such as ``1`` for ``1.0``."""
    labels = {event.label for recording in recordings for event in recording.annotations or ()}
    spellings = find_clean_spellings(labels)
    if known_classes:
        spellings = find_class_spellings(labels, known_classes)
    spellings |= {label: BACKGROUND for label in labels if label.casefold() == BACKGROUND}

    def respell(event: Annotation) -> Annotation:
        return event._replace(label=spellings.get(event.label, event.label))

    return [
        recording._replace(annotations=list(map(respell, recording.annotations or ())))
        for recording in recordings
    ]


def _find_label(annotations: Sequence[Annotation], seconds: float) -> str | None:
    index = bisect_right(annotations, seconds, key=lambda annotation: annotation.start) - 1
    return annotations[index].label if index >= 0 and seconds < annotations[index].end else None


class _WindowCutter:
    def __init__(
        self, manifest: Manifest, layout: WindowLayout, durations: DurationReader, gap_label: str
    ) -> None:
        self._modalities = manifest.modalities
        self._side_modalities = manifest.side_modalities
        self._layout = layout
        self._durations = durations
        self._gap_label = gap_label
        self._rows = count(max(clip.row for clip in manifest.clips) + 1)

    def cut_recording(self, recording: UncutRecording) -> Iterator[Clip]:
        clip, seconds, annotations = recording
        for start, end in compute_windows(seconds, self._layout.window, self._layout.step).tolist():
            label = "" if annotations is None else _find_label(annotations, (start + end) / 2)
            is_ignored = label is None and not self._gap_label
            sources = dict(self._locate_sources(clip, start, end))
            if sources.keys() - self._side_modalities:
                yield replace(
                    clip,
                    row=next(self._rows),
                    clip_id=f"{clip.clip_id}@{start:.2f}",
                    label=self._gap_label if label is None else label,
                    sources=sources,
                    annotations_uri="",
                    window=Window(clip.row, start, end, is_ignored),
                )

    def _locate_sources(self, clip: Clip, start: float, end: float) -> Iterator[tuple[str, Source]]:
        """Each sensor that covers enough of the window. Side modalities follow their video."""
        for name in filter(clip.sources.__contains__, self._modalities):
            source = clip.sources[name]
            if name in self._side_modalities:
                yield name, source
                continue
            clock = clip.clocks.get(name, Clock())
            seconds = self._durations.get_sensor_seconds(clip, name) or math.inf
            if span := clock.locate_window(start, end, seconds):
                yield name, Source(source.recording, span)
