"""A manifest as CM²-Net reads it: sensors in learning order, and one label for each clip."""

from dataclasses import replace

from cm2ray import storage
from cm2ray.config import Settings
from cm2ray.data import rules
from cm2ray.data.manifest import Manifest
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.data.manifest_splitting import SplitOptions
from cm2ray.data.teacher_table import TeacherScores, align_classes, apply_teacher_table
from cm2ray.errors import UserError
from cm2ray.model.cm2net.metadata import CM2NetMetadata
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


@pause_garbage_collection()
def load_datasets(
    path: str,
    settings: Settings,
    base: CM2NetMetadata | None,
    options: SplitOptions,
    workspace: Workspace,
) -> list[Dataset]:
    """One for each split of the manifest."""
    base_sensors = base.modalities if base else []
    manifests = read_manifests(path, settings.modalities, base_sensors, options=options)
    if base and set(manifests[0].modalities) <= set(base_sensors):
        raise UserError(
            f"modalities: the base already has {', '.join(base_sensors)}. Name a new "
            "sensor that the manifest has a column for"
        )
    manifests = select_splits(manifests, base, options.history)
    teachers = [_read_teacher(settings, manifest) for manifest in manifests]
    manifests = cut_uncut_rows(manifests, settings, base, workspace)
    source_refs = identify_sources(manifests)
    return [
        _validate_split(manifest, source_refs, settings, base, teacher)
        for manifest, teacher in zip(manifests, teachers, strict=True)
    ]


def _read_teacher(settings: Settings, manifest: Manifest) -> TeacherScores | None:
    if not settings.teacher:
        return None
    return apply_teacher_table(storage.resolve_uri(settings.teacher), manifest)


def require_sufficient_data(dataset: Dataset) -> None:
    clips_by_sensor = {name: dataset.select_clips(name) for name in dataset.refs}
    problems = rules.find_insufficient_data(
        dataset.clips, clips_by_sensor, dataset.base_modalities, dataset.teacher_probabilities
    )
    dataset.manifest.raise_on_problems(problems)


def _validate_split(
    manifest: Manifest,
    source_refs: SourceRefs,
    settings: Settings,
    base: CM2NetMetadata | None,
    teacher: TeacherScores | None,
) -> Dataset:
    problems = rules.find_table_problems(manifest, base.classes if base else ())
    dataset = build_dataset(manifest, source_refs, problems, settings.unreadable == "exclude")
    if base:
        dataset = replace(dataset, classes=base.classes, base_modalities=base.modalities)
    else:
        labels = {clip.label for clip in manifest.clips if clip.split == "train"}
        dataset = replace(dataset, classes=sorted(labels - {""}))
    if teacher:
        classes, probabilities = align_classes(teacher, dataset.classes, is_fixed=base is not None)
        dataset = replace(dataset, classes=classes, teacher_probabilities=probabilities)
    if absent := [name for name in dataset.base_modalities if name not in dataset.sensors]:
        dataset.notes.append(
            f"The base's {', '.join(absent)} cannot be a teacher: the manifest has no such clips."
        )
    require_sufficient_data(dataset)
    return dataset
