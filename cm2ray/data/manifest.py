"""The manifest: one row for each clip, with its label, its split and a file for each sensor."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from cm2ray.data.labels import find_class_spellings
from cm2ray.data.provenance import Content
from cm2ray.data.rows import Clip
from cm2ray.data.timing import Annotation, WindowLayout
from cm2ray.errors import UserError, truncate_lines
from cm2ray.signals.fingerprints import FileIndex
from cm2ray.signals.kinds import SensorKind, infer_sensor_kind
from cm2ray.signals.numbers import DecimalMarks
from cm2ray.signals.recordings import Source
from cm2ray.signals.table import normalize_column_name


class Problem(NamedTuple):
    """An error or warning for one row, or for the entire manifest if ``row`` is ``None``."""

    row: int | None
    message: str
    stops_training: bool = True

    def __str__(self) -> str:
        return self.message if self.row is None else f"row {self.row}: {self.message}"


class UncutRecording(NamedTuple):
    """The row that windows were cut from. ``annotations`` is ``None`` if it has no such file."""

    clip: Clip
    seconds: float
    annotations: list[Annotation] | None


@dataclass
class Manifest:
    """``split_column`` names the column, such as ``split_1``, if a file has several splits.

    ``side_modalities`` are CM3T's. Those in ``from_video`` have no column, and come from the
    video's files. ``decimal_marks`` describes all rows of the file, also after clips are removed.
    ``kinds`` has the kind of each modality's files. ``column_order`` has the modalities in the
    file's order, in which a row's first sensor gives its reference clock. With annotations, it
    may begin with a sensor that is no modality.
    Once uncut rows have been cut into windows, ``layout`` says how, and ``recordings`` has them.
    """

    uri: str
    modalities: list[str]
    clips: list[Clip] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    split_column: str = ""
    from_video: list[str] = field(default_factory=list)
    side_modalities: list[str] = field(default_factory=list)
    file_index: FileIndex = field(default_factory=FileIndex)
    decimal_marks: DecimalMarks = field(default_factory=DecimalMarks)
    kinds: dict[str, SensorKind] = field(default_factory=dict)
    column_order: list[str] = field(default_factory=list)
    layout: WindowLayout | None = None
    recordings: dict[int, UncutRecording] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.column_order = self.column_order or list(self.modalities)
        for name in self.modalities:
            if name not in self.kinds:
                sources = (clip.sources[name] for clip in self.clips if name in clip.sources)
                uris = (source.recording.uri for source in sources)
                self.kinds[name] = infer_sensor_kind(name, uris)

    @property
    def videos(self) -> list[str]:
        """The modalities that identify a clip. A side modality's file may span several splits."""
        return [name for name in self.modalities if name not in self.side_modalities]

    def get_fingerprints(self) -> dict[str, str]:
        return self.file_index.get_fingerprints(
            source.recording.uri for source in self.iterate_sources()
        )

    def get_contents(self, clip: Clip, fingerprints: Mapping[str, str]) -> list[Content]:
        sources = (clip.sources[name] for name in self.videos if name in clip.sources)
        return [(fingerprints[source.recording.uri], source) for source in sources]

    def list_uncut_clips(self) -> list[Clip]:
        """One clip for each row: the entire recording in place of its windows."""
        clips = [clip for clip in self.clips if not clip.window]
        return clips + [recording.clip for recording in self.recordings.values()]

    def iterate_sources(self) -> Iterable[Source]:
        for clip in self.clips:
            yield from (clip.sources[name] for name in self.modalities if name in clip.sources)

    def match_class_spellings(self, classes_by_column: Mapping[str, Collection[str]]) -> None:
        """Spell the labels as a model's classes do, such as ``1.0`` for ``1``."""
        for name, classes in classes_by_column.items():
            replace_labels(self.clips, name, partial(find_class_spellings, classes=classes))

    def raise_on_problems(self, problems: Iterable[Problem], advice: str = "") -> None:
        """Raise with every problem that stops training, if any."""
        errors = [problem for problem in dict.fromkeys(problems) if problem.stops_training]
        if errors:
            errors.sort(key=lambda problem: problem.row or 0)
            raise UserError(f"{self.uri}:\n{truncate_lines(list(map(str, errors)))}{advice}")


class SideColumns(NamedTuple):
    """CM3T's columns. ``from_video`` says whether each side modality can be read from the video.

    ``class_columns`` are the task's columns that hold classes.
    """

    video: str
    from_video: Mapping[str, bool]
    class_columns: Sequence[str] = ()

    @property
    def class_column(self) -> str:
        """The column of the task's classes, if it has exactly one."""
        return normalize_column_name(self.class_columns[0]) if len(self.class_columns) == 1 else ""


def replace_labels(
    clips: list[Clip], name: str, find_replacements: Callable[[Iterable[str]], dict[str, str]]
) -> None:
    """``find_replacements`` gets the cells of the column ``name``."""
    column = normalize_column_name(name)
    if column == "label":
        replacements = find_replacements(clip.label for clip in clips)
        for clip in clips:
            clip.label = replacements.get(clip.label, clip.label)
    elif clips and column in clips[0].extra:
        replacements = find_replacements(clip.extra[column] for clip in clips)
        for clip in clips:
            clip.extra[column] = replacements.get(clip.extra[column], clip.extra[column])
