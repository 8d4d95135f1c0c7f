"""Dividing a manifest's clips into train, val and test: by its columns, or automatically."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cm2ray import storage
from cm2ray.data.columns import (
    NUMBERED_SPLIT,
    find_split_column,
    find_subject_column,
    unify_subjects,
)
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.provenance import TrainingHistory
from cm2ray.data.splits import SPLIT_NAMES, assign_splits
from cm2ray.errors import UserError
from cm2ray.signals.fingerprints import FileIndex
from cm2ray.signals.table import Table, normalize_column_name


class SplitOptions(NamedTuple):
    """``split_column`` selects a column. An automatic split keeps ``history`` out of test.

    Unless it ``splits_automatically``, a file without a split column is all train.
    """

    split_column: str = ""
    history: TrainingHistory = TrainingHistory()
    file_index: FileIndex | None = None
    splits_automatically: bool = True


def _get_free_columns(manifest: Manifest, class_column: str) -> list[str]:
    """The columns that have no fixed meaning."""
    columns = manifest.clips[0].extra if manifest.clips else ()
    return [column for column in columns if column != class_column]


def read_subjects(manifest: Manifest, class_column: str) -> None:
    column = None
    if not any(clip.subject for clip in manifest.clips):
        column = find_subject_column(manifest.clips, _get_free_columns(manifest, class_column))
    if column:
        manifest.notes.append(f"The column {column!r} is taken as the subject.")
        for clip in manifest.clips:
            clip.subject = clip.extra[column]
    manifest.notes += unify_subjects(manifest.clips)


def split_by_columns(
    manifest: Manifest, table: Table, requested_column: str, class_column: str
) -> list[Manifest]:
    """A manifest for ``requested_column``, or for each split column. Empty if the file has none."""
    numbered_columns = [name for name in table.columns if NUMBERED_SPLIT.fullmatch(name)]
    if requested_column and requested_column != "split":
        if requested_column not in numbered_columns:
            listing = ", ".join(numbered_columns) or "none"
            raise UserError(
                f"--part is {requested_column!r}, but the numbered split columns are: {listing}"
            )
        return [
            _apply_split_column(replace(manifest, split_column=requested_column), requested_column)
        ]
    if "split" in table.columns:
        return [_apply_split_column(manifest, "split")]
    if requested_column:
        raise UserError("--part is 'split', but there is no such column")
    if numbered_columns:
        return [
            _apply_split_column(replace(manifest, split_column=name), name)
            for name in numbered_columns
        ]
    if column := find_split_column(manifest.clips, _get_free_columns(manifest, class_column)):
        manifest.notes.append(f"The column {column!r} is taken as the split.")
        return [_apply_split_column(manifest, column)]
    return []


def split_automatically(
    manifest: Manifest,
    sensors: list[str],
    origin_columns: list[str],
    class_column: str,
    history: TrainingHistory,
) -> None:
    sources = {
        clip.row: [clip.sources[name] for name in sensors if name in clip.sources]
        or list(clip.sources.values())
        for clip in manifest.clips
    }
    uris = {source.recording.uri for clip_sources in sources.values() for source in clip_sources}
    fingerprints = manifest.file_index.get_fingerprints(uris)
    # Copies of a recording get one name, which does not depend on the manifest's location.
    directory = storage.get_real_parent(manifest.uri)
    relative_names = sorted((uri.removeprefix(directory), uri) for uri in uris)
    names = {fingerprints[uri]: name for name, uri in reversed(relative_names)}
    recordings = {}
    usages = {}
    classes = []
    for clip in manifest.clips:
        contents = [(fingerprints[source.recording.uri], source) for source in sources[clip.row]]
        recordings[clip.row] = [names[fingerprint] for fingerprint, _ in contents]
        # Clips that were cut from one recording stay in one split.
        for name in origin_columns:
            if clip.extra[name]:
                recordings[clip.row].append(f"/{clip.extra[name]}")
        if history:
            usages[clip.row] = history.find_content(contents)
        label = "-" if clip.annotations_uri else clip.label
        classes.append(label if class_column == "label" else clip.extra.get(class_column, "-"))
    # A single subject is split by recording, and is then in every split.
    if history and len({clip.subject for clip in manifest.clips} - {""}) > 1:
        for clip in manifest.clips:
            usages[clip.row] = history.find_subject(clip.subject) or usages[clip.row]
    manifest.notes.append(assign_splits(manifest.clips, classes, recordings, usages))


def select_split_manifest(manifests: Sequence[Manifest], part: str) -> Manifest:
    """The manifest of the numbered split column ``part``, or the only one if nothing conflicts."""
    for manifest in manifests:
        if manifest.split_column == normalize_column_name(part):
            return manifest
    if len(manifests) == 1 and not (part and manifests[0].split_column):
        return manifests[0]
    names = ", ".join(manifest.split_column for manifest in manifests)
    cause = f"has no column {part}" if part else "splits its clips in several ways"
    raise UserError(f"{manifests[0].uri} {cause}; choose one of {names} with --part")


def _apply_split_column(manifest: Manifest, column: str) -> Manifest:
    """Take each clip's split from ``column``. One of several splits may leave a clip out."""
    clips = []
    problems = list(manifest.problems)
    headers = manifest.clips[0].extra if manifest.clips else ()
    split_columns = {column, *filter(NUMBERED_SPLIT.fullmatch, headers)}
    for clip in manifest.clips:
        cell = clip.extra[column]
        if split := SPLIT_NAMES.get(cell.casefold()):
            extra = {name: value for name, value in clip.extra.items() if name not in split_columns}
            clips.append(replace(clip, split=split, extra=extra))
        elif cell or not manifest.split_column:
            problems.append(Problem(clip.row, f"{column} is {cell!r}; use train, val or test"))
    notes = list(manifest.notes)
    if manifest.split_column:
        omitted_count = sum(not clip.extra[column] for clip in manifest.clips)
        if omitted_count:
            notes.append(f"{omitted_count} clips are not in {column}.")
    return replace(manifest, clips=clips, problems=problems, notes=notes)


def require_single_split(manifests: Sequence[Manifest]) -> None:
    if len(manifests) > 1:
        raise UserError(f"{manifests[0].uri} has several split columns; keep one, named split")
