"""A manifest as CM3T reads it: one video, its side modalities and a task's targets."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from cm2ray import storage
from cm2ray.config import Settings
from cm2ray.data import rules
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.manifest_reading import read_manifests, read_manifests_with_side_modalities
from cm2ray.data.manifest_splitting import SplitOptions
from cm2ray.data.settings import SideSettings, TaskSettings
from cm2ray.data.side_alignment import FROM_VIDEO, get_speaker
from cm2ray.data.task import (
    LABEL_COLUMNS,
    Targets,
    Task,
    build_side_columns,
    fit_task,
    get_target_cells,
)
from cm2ray.errors import UserError, suggest_name
from cm2ray.model.metadata import ModelMetadata
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.dataset_loading import (
    SourceRefs,
    build_dataset,
    cut_uncut_rows,
    identify_sources,
    pause_garbage_collection,
    select_splits,
)
from cm2ray.pipeline.workspace import Workspace
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.table import normalize_column_name

_FILE_NAME = re.compile(r"[^\s.]\.[a-z]\w{1,3}$", re.IGNORECASE)
_SAMPLED_ROW_COUNT = 1000


@pause_garbage_collection()
def load_datasets(
    path: str,
    settings: Settings,
    base: ModelMetadata | None,
    options: SplitOptions,
    workspace: Workspace,
) -> list[Dataset]:
    """One for each split of the manifest. ``base`` is a model that is extended, not carried."""
    video, *sides = _choose_modalities(path, settings, base)
    base_sides = base.sides if base else {}
    from_video = {name: _infer_kind(settings, name) in FROM_VIDEO for name in sides}
    from_video |= {name: side.from_video for name, side in base_sides.items()}
    columns = build_side_columns(video, from_video, base.task if base else settings.task)
    manifests = read_manifests_with_side_modalities(path, columns, options)
    manifests = select_splits(manifests, base, options.history)
    _validate_side_columns(manifests[0], settings, sides, base_sides)
    task = base.task if base else settings.task
    if task.columns == LABEL_COLUMNS and task.kind == "single_label":
        manifests = cut_uncut_rows(manifests, settings, base, workspace)
    elif any(clip.annotations_uri for clip in manifests[0].clips):
        raise UserError("annotations need task.kind=single_label, with the column label")
    source_refs = identify_sources(manifests)
    return [_validate_split(manifest, source_refs, settings, base) for manifest in manifests]


def get_usable_mask(dataset: Dataset, split: str) -> np.ndarray:
    """Which clips are in ``split`` and have the video."""
    refs = dataset.refs[dataset.manifest.modalities[0]]
    return np.array([clip.split == split and clip.row in refs for clip in dataset.clips])


def read_task(
    dataset: Dataset, settings: Settings, base: ModelMetadata | None
) -> tuple[Task, Targets]:
    manifest = dataset.manifest
    is_train = get_usable_mask(dataset, "train")
    if not base:
        task = fit_task(settings.task, manifest, is_train)
        return task, task.read_targets(manifest)
    targets = base.task.read_targets(manifest)
    first_rows: dict[str, int] = {}
    for index, column in np.argwhere(targets.unknown & is_train[:, None]):
        first_rows.setdefault(targets.cells[index, column], dataset.clips[index].row)
    manifest.raise_on_problems(
        (Problem(row, f"the base does not know {cell!r}") for cell, row in first_rows.items()),
        "\nA base cannot gain classes. To learn another task, add carry=true.",
    )
    if (is_train & targets.labelled).sum() < 2:
        raise UserError(f"{manifest.uri}: train needs at least 2 clips with a video and targets")
    return base.task, targets


def _infer_kind(settings: Settings, side: str) -> str:
    return settings.get_side_settings(side).infer_kind(side)


def _choose_modalities(path: str, settings: Settings, base: ModelMetadata | None) -> list[str]:
    """The video, and then its side modalities."""
    names = settings.modalities or _infer_modalities(path, settings)
    if base:
        names = list(dict.fromkeys([*base.modalities, *names]))
    sides = names[1:]
    for name in settings.sides:
        if name not in sides:
            suggestion = suggest_name(name, sides)
            raise UserError(f"sides: {name!r} is not a side modality of this run.{suggestion}")
    if base and names == base.modalities:
        raise UserError(
            f"modalities: the base already has {', '.join(names)}. Name a new side modality, or "
            "add carry=true to take its cross-attention to new data"
        )
    return names


def _list_file_columns(manifest: Manifest) -> list[str]:
    """The columns that name files, according to their first cells."""
    clips = manifest.clips[:_SAMPLED_ROW_COUNT]
    columns = [name for clip in clips for name in clip.sources]
    for clip in clips:
        columns += [name for name, cell in clip.extra.items() if _FILE_NAME.search(cell)]
    return list(dict.fromkeys(columns))


def _infer_modalities(path: str, settings: Settings) -> list[str]:
    """The first video column, and the columns of files that ``sides`` or their names mark."""
    manifest = read_manifests(path, options=None)[0]
    file_columns = _list_file_columns(manifest)
    marked = [column for column in file_columns if _infer_kind(settings, column) != "array"]
    configured = set(map(normalize_column_name, settings.sides))
    videos = [name for name in manifest.modalities if name not in (*marked, *configured)]
    if not videos:
        raise UserError(f"modalities: name the column of {manifest.uri} that has the video")
    return [videos[0], *(name for name in marked if name not in configured), *settings.sides]


def _validate_side_columns(
    manifest: Manifest, settings: Settings, sides: Sequence[str], base_sides: Collection[str]
) -> None:
    """Raise if a side's column seems to have another name, and note the sides that have none."""
    used_columns = set(map(normalize_column_name, manifest.modalities))
    unused_columns = [name for name in _list_file_columns(manifest) if name not in used_columns]
    for name in manifest.from_video:
        kind = _infer_kind(settings, name)
        for column in unused_columns:
            if SideSettings().infer_kind(column) == kind:
                raise UserError(
                    f"modalities: {manifest.uri} has no column {name!r}, but it has {column!r}. "
                    f"Name that one, or remove it to take {kind} from the video"
                )
        manifest.notes.append(f"{name} is taken from the {manifest.modalities[0]} files.")
    for name in sides:
        if name in manifest.modalities:
            continue
        if name not in base_sides:
            suggestion = suggest_name(name, unused_columns)
            raise UserError(f"modalities: {manifest.uri} has no column for {name!r}.{suggestion}")
        manifest.notes.append(
            f"The manifest lacks the base's {name}, so nothing learns how much it counts."
        )


def _validate_split(
    manifest: Manifest, source_refs: SourceRefs, settings: Settings, base: ModelMetadata | None
) -> Dataset:
    manifest.raise_on_problems(manifest.problems)
    if not manifest.clips:
        raise UserError(f"{manifest.uri} has no clips in {manifest.split_column}")
    problems = _label_and_check_clips(manifest, base.task if base else settings.task)
    dataset = build_dataset(manifest, source_refs, problems, settings.unreadable == "exclude")
    video, *sides = manifest.modalities
    for side in sides:
        dataset.refs[side] = _combine_side_refs(dataset, video, side)
    if missing_count := sum(video not in clip.sources for clip in manifest.clips):
        dataset.notes.append(f"The {missing_count} clips without {video} are not used.")
    dataset = replace(dataset, base_modalities=base.modalities if base else [])
    dataset.notes.extend(_describe_targets(dataset, *read_task(dataset, settings, base)))
    return dataset


def _label_and_check_clips(manifest: Manifest, task: Task | TaskSettings) -> list[Problem]:
    """A single-label task's column becomes each clip's ``label``."""
    if task.kind != "single_label":
        target_problems = rules.find_target_problems(manifest, task.columns)
        return rules.find_clip_problems(manifest) + target_problems
    cells = get_target_cells(manifest, task.columns)
    for clip, (label,) in zip(manifest.clips, cells, strict=True):
        clip.label = label
    return rules.find_table_problems(manifest)


def _combine_side_refs(dataset: Dataset, video: str, side: str) -> dict[int, ClipRef]:
    """A side's features follow from its own file, the video's range and the speaker."""
    refs = {}
    for clip in dataset.select_clips(side):
        video_ref = dataset.refs[video].get(clip.row)
        if not video_ref:
            continue
        side_ref = dataset.refs[side][clip.row]
        speaker = get_speaker(clip, side)
        # The seed orders the clips that give the statistics, so it must not depend on their paths.
        seed = zlib.crc32(repr((side_ref.seed, video_ref.seed, speaker)).encode())
        key = storage.compute_digest((side_ref.key, video_ref.key, speaker))
        refs[clip.row] = ClipRef(seed, key)
    return refs


def _describe_targets(dataset: Dataset, task: Task, targets: Targets) -> list[str]:
    notes = []
    unlabelled_indices = np.flatnonzero(~targets.labelled)
    if counts := Counter(dataset.clips[index].split for index in unlabelled_indices):
        listing = ", ".join(f"{count} in {split}" for split, count in counts.items())
        notes.append(f"Clips without targets are only predicted: {listing}.")
    unknown_count = int(targets.unknown.any(1).sum())
    if task.kind == "verb_noun" and unknown_count:
        notes.append(
            f"{unknown_count} clips have a verb or noun that train lacks, and count as wrong."
        )
    return notes
