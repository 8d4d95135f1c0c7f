"""The parts of turning manifests into data sets that all methods share."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from cm2ray.config import Settings
from cm2ray.data import leakage, rules
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.provenance import TrainingHistory
from cm2ray.data.settings import AnnotationSettings
from cm2ray.data.synchronization.alignment import align_manifest
from cm2ray.data.windows import cut_windows
from cm2ray.errors import UserError
from cm2ray.model.metadata import ModelMetadata
from cm2ray.pipeline.dataset import EXCLUDE_ADVICE, Dataset
from cm2ray.pipeline.workspace import Workspace
from cm2ray.signals.recordings import NO_FILE, ClipRef, Source, identify_clips

SourceRefs = dict[Source, ClipRef | None]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """A large manifest makes millions of objects, and scanning them takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This ages the objects without a scan. Otherwise each generation would scan them.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def select_splits(
    manifests: list[Manifest], extended_model: ModelMetadata | None, history: TrainingHistory
) -> list[Manifest]:
    """The splits that a run can use, without the test clips that are in the base's ``history``."""
    for name in manifests[0].modalities:
        if "+" in name or "=" in name:
            raise UserError(f"modalities: {name!r} contains + or =, which results and commands use")
    if extended_model:
        for manifest in manifests:
            manifest.match_class_spellings(extended_model.task.classes_by_column)
    # Under another of a manifest's splits, the base would be tested on its training clips.
    base_split = extended_model and extended_model.lineage[-1].get("part")
    for manifest in manifests:
        if base_split and manifest.split_column == base_split:
            manifest.notes.append(f"Only {base_split} is used, on which the base was trained.")
            return [_exclude_base_clips(manifest, history)]
    return [_exclude_base_clips(manifest, history) for manifest in manifests]


def _exclude_base_clips(manifest: Manifest, history: TrainingHistory) -> Manifest:
    """Remove from test what the base was trained on, and note what val has of it."""
    if not history:
        return manifest
    usages = leakage.find_trained_clips(manifest, history)
    manifest = leakage.exclude_trained_clips(manifest, usages, "the base")
    val_clips = [clip for clip in manifest.clips if clip.split == "val"]
    notes = leakage.describe_trained_clips(val_clips, usages, "val: the base")
    return replace(manifest, notes=[*manifest.notes, *notes])


def cut_uncut_rows(
    manifests: list[Manifest],
    settings: Settings,
    extended_model: ModelMetadata | None,
    workspace: Workspace,
) -> list[Manifest]:
    """Correct the sensors' clocks, and replace the rows that are uncut recordings by windows."""
    if settings.sync:
        for manifest in manifests:
            manifest.raise_on_problems(align_manifest(manifest, workspace.prepare_cache))
    if extended_model:
        _require_base_layout(settings.annotations, extended_model)
        return [extended_model.cut_windows(each, settings.annotations) for each in manifests]
    return [cut_windows(manifest, settings.annotations) for manifest in manifests]


def _require_base_layout(settings: AnnotationSettings, base: ModelMetadata) -> None:
    """A model has one window, and one meaning for the time between annotations."""
    if base.clip_seconds and settings.window not in (None, base.clip_seconds):
        raise UserError(f"annotations.window must be the base's, which is {base.clip_seconds:g}")
    if base.events.step and settings.gaps not in (None, base.events.gaps):
        raise UserError(f"annotations.gaps must be the base's, which is {base.events.gaps}")


def identify_sources(manifests: list[Manifest]) -> SourceRefs:
    sources = (source for manifest in manifests for source in manifest.iterate_sources())
    return identify_clips(sources, manifests[0].file_index.get_metadata)


def build_dataset(
    manifest: Manifest, source_refs: SourceRefs, problems: list[Problem], exclude_unreadable: bool
) -> Dataset:
    """Raise on missing files and on the errors among ``problems``. The others become notes."""
    missing = [] if exclude_unreadable else list(rules.find_missing_files(manifest, source_refs))
    manifest.raise_on_problems(problems + missing, EXCLUDE_ADVICE if missing else "")

    notes = [*manifest.notes, *rules.summarize_warnings(problems)]
    refs = {}
    excluded = {}
    for name in manifest.modalities:
        clips = (clip for clip in manifest.clips if name in clip.sources)
        refs_by_row = {clip.row: source_refs[clip.sources[name]] for clip in clips}
        refs[name] = {row: ref for row, ref in refs_by_row.items() if ref}
        excluded[name] = {row: NO_FILE for row, ref in refs_by_row.items() if not ref}
        missing_count = len(manifest.clips) - len(refs_by_row)
        if missing_count:
            notes.append(f"{missing_count} of {len(manifest.clips)} clips have no {name}.")
    return Dataset(manifest, refs, excluded, notes)
