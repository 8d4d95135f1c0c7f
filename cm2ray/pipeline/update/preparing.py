"""The checks of an update's base and manifest, which need no decoding."""

from collections import Counter
from dataclasses import replace

from cm2ray.config import Settings
from cm2ray.data import rules
from cm2ray.data.manifest import Manifest
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.data.manifest_splitting import require_single_split
from cm2ray.errors import UserError
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.model import require_known_names
from cm2ray.pipeline.base import build_split_options, open_base
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.dataset_loading import (
    build_dataset,
    cut_uncut_rows,
    identify_sources,
    select_splits,
)
from cm2ray.pipeline.preparing import create_contexts
from cm2ray.pipeline.workspace import Workspace

_MIN_CLIPS_FOR_STATISTICS = 2
# Up to this count, starting Ray takes longer than the work.
_MAX_IN_PROCESS_CLIP_COUNT = 2000


def prepare_update(settings: Settings) -> Context:
    workspace = Workspace(settings)
    base = open_base(settings, workspace)
    if not base:
        raise UserError("base: name the model to update, as in base=runs/a/model")
    model = base.get_metadata(CM2NetMetadata)
    require_known_names(settings.modalities or (), model.modalities)
    options = build_split_options(workspace, base)._replace(splits_automatically=False)
    sensors = settings.modalities or model.modalities
    manifests = read_manifests(settings.manifest, (), sensors, options=options)
    manifests = select_splits(manifests, model, options.history)
    require_single_split(manifests)
    [manifest] = cut_uncut_rows(manifests, settings, model, workspace)
    dataset = _build_dataset(manifest, model, settings)
    _require_statistics(dataset, model)
    is_small = len(dataset.clips) <= _MAX_IN_PROCESS_CLIP_COUNT
    [context] = create_contexts([dataset], settings, workspace, base, is_small)
    added = ", ".join(dataset.classes[len(model.classes) :]) or "none"
    workspace.console.print(f"{len(dataset.clips)} clips. New classes: {added}")
    return context


def _build_dataset(manifest: Manifest, model: CM2NetMetadata, settings: Settings) -> Dataset:
    problems = rules.find_update_problems(manifest, model.classes)
    source_refs = identify_sources([manifest])
    dataset = build_dataset(manifest, source_refs, problems, settings.unreadable == "exclude")
    train_clips = [clip for clip in manifest.clips if clip.split == "train"]
    labels = {clip.label for clip in train_clips} - {""}
    if not labels:
        raise UserError(f"{manifest.uri} has no labelled clips in train. Fill in the column label")
    if unused_count := sum(not (clip.label or clip.is_ignored) for clip in train_clips):
        dataset.notes.append(f"{unused_count} clips have no label, and are not used.")
    classes = [*model.classes, *sorted(labels.difference(model.classes))]
    return replace(dataset, classes=classes, base_modalities=model.modalities)


def _require_statistics(dataset: Dataset, model: CM2NetMetadata) -> None:
    for sensor in model.sensors:
        if sensor.statistics or sensor.name not in dataset.sensors:
            continue
        counts = Counter(clip.label for clip in dataset.select_clips(sensor.name, "train"))
        seen = [label for label in model.classes if label not in sensor.unseen_classes]
        if missing := [label for label in seen if counts[label] < _MIN_CLIPS_FOR_STATISTICS]:
            raise UserError(
                f"base: it has no class statistics for {sensor.name}, because an earlier release "
                f"trained it. Train it again, or add at least {_MIN_CLIPS_FOR_STATISTICS} training "
                f"clips of each of its classes to the manifest. {len(missing)} lack them, such as "
                f"{missing[0]!r}"
            )
