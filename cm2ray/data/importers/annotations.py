"""Uncut recordings and their annotation files, paired by name.

The files of one recording lie side by side, in a directory for each sensor, or in a directory of
their own. Any directory above them may name a split.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from cm2ray import storage
from cm2ray.data.annotations.tiers import get_base_name
from cm2ray.data.importers.annotation_search import ANNOTATION_NAME_PATTERN, classify_files
from cm2ray.data.importers.folders import rank_sensor, remove_sensor_name
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.rows import RESERVED_COLUMNS
from cm2ray.data.splits import SPLIT_NAMES
from cm2ray.errors import UserError, truncate_lines
from cm2ray.signals.kinds import get_file_kind
from cm2ray.signals.table import normalize_column_name

_ANNOTATION_WORD = re.compile(
    rf"^(?:{ANNOTATION_NAME_PATTERN})(?:$|[-_. ])|[-_. ](?:{ANNOTATION_NAME_PATTERN})$",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r"[-_. ]")
_LISTED_FILE_COUNT = 5


class _Name(NamedTuple):
    """A path without its suffix, and with the directory of its split taken out."""

    split: str
    directories: tuple[str, ...]
    stem: str

    @classmethod
    def from_path(cls, path: str) -> _Name:
        *directories, stem = posixpath.splitext(path)[0].split("/")
        splits = [SPLIT_NAMES.get(name.casefold(), "") for name in directories]
        others = tuple(name for name, split in zip(directories, splits, strict=True) if not split)
        return cls(next(filter(None, splits), ""), others, stem)

    @property
    def clip_id(self) -> str:
        return "/".join(filter(None, (self.split, *self.directories, self.stem)))


def _index_annotations(linked_recordings: dict[str, list[str]]) -> dict[_Name, list[str]]:
    """The annotation files by the name of their recording. Their own names take precedence."""
    by_own_name: dict[_Name, list[str]] = {}
    by_linked_name: dict[_Name, list[str]] = {}
    for path, recordings in linked_recordings.items():
        split, directories, stem = _Name.from_path(path)
        directories = tuple(name for name in directories if not _ANNOTATION_WORD.search(name))
        own_name = _Name(split, directories, _remove_annotation_word(stem))
        by_own_name.setdefault(own_name, []).append(path)
        stems = {posixpath.splitext(get_base_name(name))[0] for name in recordings}
        for linked_stem in stems:
            by_linked_name.setdefault(own_name._replace(stem=linked_stem), []).append(path)
    return by_linked_name | by_own_name


def _remove_annotation_word(stem: str) -> str:
    """``a_labels`` and ``a.mp4`` both give ``a``."""
    stem = _ANNOTATION_WORD.sub("", stem, count=1)
    return posixpath.splitext(stem)[0] if get_file_kind(stem) else stem


def _list_interpretations(path: str) -> Iterator[tuple[_Name, str]]:
    """Each name that the recording could have, with the sensor that the rest of ``path`` gives."""
    name = _Name.from_path(path)
    yield name, get_file_kind(path) or "video"
    for index, sensor in enumerate(name.directories):
        directories = name.directories[:index] + name.directories[index + 1 :]
        yield name._replace(directories=directories), sensor
        yield _Name(name.split, directories, remove_sensor_name(name.stem, sensor)), sensor
    separators = list(_SEPARATOR.finditer(name.stem))
    for separator in reversed(separators):
        yield name._replace(stem=name.stem[: separator.start()]), name.stem[separator.end() :]
    for separator in separators:
        yield name._replace(stem=name.stem[separator.end() :]), name.stem[: separator.start()]
    yield name._replace(stem=""), name.stem


class _Pairing(NamedTuple):
    name: _Name
    sensor: str
    annotation_path: str


def _pair_recording(path: str, annotations: dict[_Name, list[str]]) -> _Pairing | None:
    for name, sensor in _list_interpretations(path):
        column = normalize_column_name(sensor)
        paths = annotations.get(name) or annotations.get(name._replace(split=""))
        # In `walk_2.mp4` beside `walk.eaf`, the number names another recording and no sensor.
        if not paths or not column[:1].isalpha() or column in RESERVED_COLUMNS:
            continue
        # Subtitles beside another annotation file are a transcript or a camera's telemetry.
        paths = [other for other in paths if not other.lower().endswith((".srt", ".vtt"))] or paths
        if len(paths) > 1:
            raise UserError(f"{' and '.join(paths)} could each annotate {path}; keep one of them")
        return _Pairing(name, column, paths[0])
    return None


def _describe_items(items: list[str], description: str) -> list[str]:
    if not items:
        return []
    return [f"{len(items)} {description}:\n{truncate_lines(items, _LISTED_FILE_COUNT)}"]


def import_annotations(root: str) -> ManifestBuilder:
    root = storage.resolve_uri(root)
    contents = classify_files(root)
    annotations = _index_annotations(contents.annotations)
    rows_by_name: dict[_Name, dict[str, str]] = {}
    pairings = {path: _pair_recording(path, annotations) for path in contents.recordings}
    for path, pairing in pairings.items():
        if not pairing:
            continue
        name, sensor, annotation_path = pairing
        clip_id = name.clip_id or posixpath.basename(root)
        cells = {"clip_id": clip_id, "split": name.split}
        row = rows_by_name.setdefault(name, cells | {"annotations": f"{root}/{annotation_path}"})
        if sensor in row:
            raise UserError(
                f"{row[sensor]} and {root}/{path} are both the {sensor} of {clip_id}. Add each "
                "sensor's name to its file's name, or give each sensor a directory"
            )
        row[sensor] = f"{root}/{path}"
    if not rows_by_name:
        raise UserError(
            f"{root} holds {len(contents.recordings)} recording(s) and {len(contents.annotations)} "
            "annotation file(s), and no two have the same name, as walk.mp4 and walk.eaf do"
        )
    rows = [rows_by_name[name] for name in sorted(rows_by_name)]
    pairs = list(filter(None, pairings.values()))
    sensors = sorted({pair.sensor for pair in pairs}, key=lambda name: rank_sensor(name, rows))
    unpaired_recordings = [path for path, pairing in pairings.items() if not pairing]
    unused_files = sorted(contents.annotations.keys() - {pair.annotation_path for pair in pairs})
    notes = [
        *_describe_items(unpaired_recordings, "recording(s) have no annotation file"),
        *_describe_items(unused_files, "annotation file(s) have no recording"),
        *_describe_items(contents.other_files, "file(s) are neither recordings nor annotations"),
    ]
    for sensor in sensors:
        incomplete_ids = [row["clip_id"] for row in rows if sensor not in row]
        notes += _describe_items(incomplete_ids, f"row(s) have no {sensor}")
    file_columns = ["annotations", *sensors]
    split_columns = ["split"] if any(row["split"] for row in rows) else []
    return ManifestBuilder(["clip_id", *split_columns, *file_columns], file_columns, rows, notes)
