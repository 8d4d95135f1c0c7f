"""Scoring a model on a manifest, in this process, straight from the recordings."""

from typing import NamedTuple

import numpy as np

from cm2ray import storage
from cm2ray.data import leakage, rules
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.manifest_reading import read_manifests, read_manifests_with_side_modalities
from cm2ray.data.manifest_splitting import SplitOptions, select_split_manifest
from cm2ray.data.settings import AnnotationSettings
from cm2ray.data.splits import SPLITS
from cm2ray.data.task import LABEL_COLUMNS, build_side_columns
from cm2ray.errors import UserError
from cm2ray.evaluation.metrics import Metrics, add_agreement, add_exclusion_counts
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.evaluation.tasks import compute_metrics
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.events import add_event_metrics, require_events
from cm2ray.inference.progress import ProgressCallback, ScoringProgress, ignore_progress
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model
from cm2ray.model.serialization import read_history, read_inference_metadata
from cm2ray.signals.recordings import identify_clips
from cm2ray.signals.settings import Views

_EXCLUDE_ADVICE = "\nPass --exclude-unreadable to score the other clips."


class EvaluationOptions(NamedTuple):
    """The options of ``cm2ray evaluate``. ``split_column`` is its ``--part``."""

    split: str = "test"
    split_column: str = ""
    views: Views = Views()
    exclude_unreadable: bool = False
    include_trained_subjects: bool = False
    tier: str = ""


class Evaluation(NamedTuple):
    metrics: Metrics
    notes: list[str]


class ScoredManifest(NamedTuple):
    """``manifest`` has the evaluated clips. ``excluded`` has indices of those, by modality."""

    metadata: ModelMetadata
    manifest: Manifest
    scores: SubsetScores
    excluded: dict[str, set[int]]
    notes: list[str]


def evaluate_model(
    model_path: str,
    manifest_path: str,
    options: EvaluationOptions,
    on_progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Metrics for each subset of modalities. Clips without labels give agreement."""
    metadata, manifest, scores, excluded, notes = score_manifest(
        model_path, manifest_path, options, on_progress
    )
    targets = metadata.task.read_targets(manifest)
    is_selected = np.ones(len(manifest.clips), bool)
    metrics = compute_metrics(
        metadata.task, scores, targets, manifest.clips, is_selected, metadata.temperatures
    )
    is_ignored = np.array([clip.is_ignored for clip in manifest.clips])
    add_agreement(metrics, scores, ~targets.labelled & ~is_ignored)
    add_event_metrics(metrics, manifest, "all", scores, metadata)
    add_exclusion_counts(metrics, excluded)
    if unknown_classes := sorted(set(targets.cells[targets.unknown])):
        notes.append(
            f"The model does not know {', '.join(unknown_classes)}; those clips count as wrong."
        )
    return Evaluation(metrics, notes)


def score_manifest(
    model_path: str, manifest_path: str, options: EvaluationOptions, on_progress: ProgressCallback
) -> ScoredManifest:
    if options.split not in (*SPLITS, "all"):
        raise UserError(f"--split must be one of {', '.join(SPLITS)} or all, not {options.split!r}")
    model_directory = storage.resolve_uri(model_path)
    metadata = read_inference_metadata(model_directory)
    manifest = _read_evaluated_clips(model_directory, metadata, manifest_path, options)
    progress = ScoringProgress(manifest.clips, manifest.modalities, on_progress)
    if not progress.total_count:
        raise UserError(
            f"{manifest.uri} has no labelled clips in {options.split}; choose another --split"
        )
    if not options.exclude_unreadable:
        refs = identify_clips(manifest.iterate_sources(), manifest.file_index.get_metadata)
        manifest.raise_on_problems(rules.find_missing_files(manifest, refs), _EXCLUDE_ADVICE)

    model = Model(model_directory, manifest.modalities)
    scorer = ClipScorer(
        model, manifest.clips, progress, options.views, sliding_window=bool(manifest.layout)
    )
    scores = scorer.compute_scores(all_side_subsets=True)
    problems = rules.list_unreadable_problems(manifest.clips, progress.errors)
    if not options.exclude_unreadable:
        manifest.raise_on_problems(problems, _EXCLUDE_ADVICE)

    notes = [*manifest.notes, *(f"Excluded {problem}" for problem in problems)]
    notes += rules.summarize_recording_warnings(
        (manifest.clips[index], name, warning)
        for name, warnings in progress.warnings.items()
        for index, warning in sorted(warnings.items())
    )
    notes += _describe_dead_sensors(manifest, progress)
    return ScoredManifest(metadata, manifest, scores, _find_excluded_clips(model, progress), notes)


def read_model_manifests(
    metadata: ModelMetadata, path: str, options: SplitOptions | None
) -> list[Manifest]:
    """``read_manifests``, with the model's spelling of each class."""
    manifests = _read_model_modalities(metadata, path, options)
    for manifest in manifests:
        manifest.match_class_spellings(metadata.task.classes_by_column)
    return manifests


def _read_model_modalities(
    metadata: ModelMetadata, path: str, options: SplitOptions | None
) -> list[Manifest]:
    """``read_manifests``, with those of the model's modalities that the file has."""
    if not metadata.sides and metadata.task.columns == LABEL_COLUMNS:
        return read_manifests(path, (), metadata.modalities, options=options)
    from_video = {name: side.from_video for name, side in metadata.sides.items()}
    columns = build_side_columns(metadata.modalities[0], from_video, metadata.task)
    manifests = read_manifests_with_side_modalities(path, columns, options)
    for manifest in manifests:
        missing_sides = [name for name in metadata.sides if name not in manifest.modalities]
        notes = [f"The manifest has no column for {name}." for name in missing_sides]
        manifest.notes = manifest.notes + notes
    return manifests


def _read_evaluated_clips(
    model_directory: str, metadata: ModelMetadata, path: str, options: EvaluationOptions
) -> Manifest:
    history = read_history(model_directory, metadata)
    manifests = read_model_manifests(metadata, path, SplitOptions(options.split_column, history))
    # Under another of a manifest's splits, the model would be tested on its training clips.
    manifest = select_split_manifest(
        manifests, options.split_column or metadata.lineage[-1].get("part", "")
    )
    manifest.raise_on_problems(_find_problems(manifest, metadata, options.split))
    usages = leakage.find_trained_clips(manifest, history, options.include_trained_subjects)
    if options.split == "test":
        manifest = _exclude_trained_clips(manifest, metadata, usages)
    _keep_measurable_clips(manifest, metadata, options.split)
    if options.split in ("val", "all"):
        manifest.notes += leakage.describe_trained_clips(manifest.clips, usages, "The model")
    return _cut_windows(manifest, metadata, options.tier)


def _cut_windows(manifest: Manifest, metadata: ModelMetadata, tier: str) -> Manifest:
    if any(clip.annotations_uri for clip in manifest.clips):
        require_events(metadata)
    if metadata.task.kind != "single_label":
        return manifest
    tier = tier or metadata.lineage[-1].get("settings", {}).get("annotations", {}).get("tier", "")
    manifest = metadata.cut_windows(manifest, AnnotationSettings(tier=tier))
    manifest.raise_on_problems(manifest.problems)
    manifest.notes = manifest.notes + rules.summarize_warnings(manifest.problems)
    return manifest


def _find_problems(manifest: Manifest, metadata: ModelMetadata, split: str) -> list[Problem]:
    """Training's checks. Frames that occur in two splits matter only to a held-out split."""
    problems = rules.find_clip_problems(manifest) if split in ("val", "test") else manifest.problems
    if metadata.encodes_label_text:
        return [*problems, *rules.find_label_problems(manifest)]
    return [*problems, *rules.find_target_problems(manifest, metadata.task.columns)]


def _exclude_trained_clips(
    manifest: Manifest, metadata: ModelMetadata, usages: dict[int, str]
) -> Manifest:
    remaining = leakage.exclude_trained_clips(manifest, usages, "the model")
    if remaining is not manifest and not any(clip.split == "test" for clip in remaining.clips):
        raise UserError(
            f"{manifest.uri}: no test clip is left. {remaining.notes[-1]} To score new recordings "
            "of those subjects, add --include-trained-subjects"
        )
    if not metadata.has_complete_history:
        remaining.notes.append(leakage.NO_RECORD_NOTE)
    return remaining


def _keep_measurable_clips(manifest: Manifest, metadata: ModelMetadata, split: str) -> None:
    """Keep the clips of ``split`` that have targets and a sensor, or two sensors to compare."""
    if not manifest.clips:
        return
    sensors = [name for name in metadata.signals if name in manifest.modalities]
    is_labelled = metadata.task.read_targets(manifest).labelled
    clips = []
    skipped_count = 0
    for clip, has_targets in zip(manifest.clips, is_labelled, strict=True):
        if split not in (clip.split, "all"):
            continue
        sensor_count = sum(name in clip.sources for name in sensors)
        if sensor_count >= (1 if has_targets or clip.annotations_uri else 2):
            clips.append(clip)
        elif has_targets:
            skipped_count += 1
    manifest.clips = clips
    if skipped_count:
        manifest.notes.append(
            f"{skipped_count} clips have no {' or '.join(sensors)}, and are not scored."
        )


def _find_excluded_clips(model: Model, progress: ScoringProgress) -> dict[str, set[int]]:
    """As in training, a side without a signal is missing, and does not count as excluded."""
    excluded = {name: set(errors) for name, errors in progress.errors.items()}
    for name in model.signals:
        excluded[name].update(progress.no_signal[name])
    return excluded


def _describe_dead_sensors(manifest: Manifest, progress: ScoringProgress) -> list[str]:
    notes = []
    for name, errors in progress.no_signal.items():
        if errors:
            index = min(errors)
            notes.append(
                f"{name} has no signal in {len(errors)} clip(s), and counts as missing there. "
                f"In row {manifest.clips[index].manifest_row}, {errors[index]}."
            )
    return notes
