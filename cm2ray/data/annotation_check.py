"""What ``check`` reads of a row's annotation file."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cm2ray.data.annotations.stated import read_stated_annotations
from cm2ray.data.annotations.treatments import apply_treatments
from cm2ray.data.manifest import Problem
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Annotation, Clock
from cm2ray.errors import UserError


class RecordingExtent(NamedTuple):
    """``seconds`` is ``None`` without timestamps."""

    frames: int
    seconds: float | None


class CheckedAnnotations(NamedTuple):
    """``stated`` has the file's ranges before any treatment, even if they do not fit the row."""

    stated: list[Annotation]
    problems: list[Problem]


def check_annotations(
    clip: Clip, tier: str, extents: Mapping[str, RecordingExtent]
) -> CheckedAnnotations:
    """``extents`` has the row's readable sensors."""
    problems = [
        Problem(
            clip.row,
            f"{name}: it has no timestamps, so annotations cannot be located in it. Add the "
            f"column {name}_sample_rate",
        )
        for name, extent in extents.items()
        if extent.seconds is None
    ]
    ends = [
        clip.clocks.get(name, Clock()).to_reference_time(extent.seconds)
        for name, extent in extents.items()
        if extent.seconds
    ]
    seconds = max(ends, default=None)
    first_extent = extents.get(next(iter(clip.sources)))
    frame_rate = None
    if first_extent and first_extent.seconds:
        frame_rate = first_extent.frames / first_extent.seconds
    names = [posixpath.basename(source.recording.uri) for source in clip.sources.values()]
    prefix = f"annotations: {clip.annotations_uri}"
    stated: list[Annotation] = []
    warnings: list[str] = []
    try:
        stated, file_warnings = read_stated_annotations(
            clip.annotations_uri, tier, names, frame_rate
        )
        warnings += file_warnings
        _, treatment_warnings = apply_treatments(stated, seconds)
        warnings += treatment_warnings
    except UserError as error:
        problems.append(Problem(clip.row, f"{prefix}: {error}"))
    problems += [Problem(clip.row, f"{prefix}: {text}", stops_training=False) for text in warnings]
    return CheckedAnnotations(stated, problems)


def expand_events(
    clips: Iterable[Clip], annotations_by_row: Mapping[int, list[Annotation]]
) -> list[Clip]:
    """Repeat each annotated row with the label of each of its events, for counts and checks."""
    expanded = []
    for clip in clips:
        if clip.annotations_uri:
            expanded += [replace(clip, label=item.label) for item in annotations_by_row[clip.row]]
        else:
            expanded.append(clip)
    return expanded
