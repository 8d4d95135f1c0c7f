"""Reading an annotation file as the events of one recording."""

from collections.abc import Sequence
from typing import NamedTuple

from cm2ray.data.annotations.stated import read_stated_annotations
from cm2ray.data.annotations.treatments import apply_treatments
from cm2ray.data.timing import Annotation


class AnnotationFile(NamedTuple):
    """``annotations`` are sorted, do not overlap, and lie inside the recording."""

    annotations: list[Annotation]
    warnings: list[str]


def read_annotations(
    uri: str,
    tier: str,
    seconds: float | None,
    recording_names: Sequence[str] = (),
    frame_rate: float | None = None,
) -> AnnotationFile:
    """Read ``uri``, which may end in ``#TIER``. A ``UserError`` does not name the file.

    ``seconds`` is the recording's duration, if known. ``frame_rate`` is the first sensor's, and
    only times in frames need it. ``recording_names`` are the base names of the row's files, which
    select the part of a file that covers several recordings.
    """
    stated = read_stated_annotations(uri, tier, recording_names, frame_rate)
    annotations, warnings = apply_treatments(stated.annotations, seconds)
    return AnnotationFile(annotations, [*stated.warnings, *warnings])
