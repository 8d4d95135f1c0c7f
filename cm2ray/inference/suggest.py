"""``cm2ray suggest``: the unlabelled clips to label next, as a manifest."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy.spatial.distance import cdist

from cm2ray import storage
from cm2ray.data import rules
from cm2ray.data.importers.manifest_builder import ManifestBuilder
from cm2ray.data.manifest import Manifest
from cm2ray.data.manifest_reading import read_manifests
from cm2ray.data.manifest_splitting import SplitOptions, require_single_split
from cm2ray.data.rows import Clip
from cm2ray.data.settings import AnnotationSettings
from cm2ray.errors import UserError
from cm2ray.evaluation import acquisition
from cm2ray.evaluation.calibration import compute_log_probabilities
from cm2ray.evaluation.scores import SubsetScores, has_scores
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.progress import ProgressCallback, ScoringProgress, ignore_progress
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.cm2net.statistics import ClassStatistics
from cm2ray.model.model import Model
from cm2ray.model.serialization import read_metadata
from cm2ray.model.weights import WeightStore
from cm2ray.signals.recordings import Source

MAX_COUNT = 2000
_FIRST_COLUMNS = ("clip_id", "label", "predicted", "reason")


def suggest_clips(
    model_path: str, manifest_path: str, count: int, on_progress: ProgressCallback = ignore_progress
) -> ManifestBuilder:
    if not 1 <= count <= MAX_COUNT:
        raise UserError(f"--count must be from 1 to {MAX_COUNT}, not {count}")
    directory = storage.resolve_uri(model_path)
    metadata = read_metadata(directory)
    if not isinstance(metadata, CM2NetMetadata):
        raise UserError(f"{directory} is a CM3T model, and suggest needs one of `cm2ray continual`")
    manifest = _read_unlabelled_clips(manifest_path, metadata)
    progress = ScoringProgress(manifest.clips, manifest.modalities, on_progress)
    features: dict[str, np.ndarray] = {}
    model = Model(directory, manifest.modalities)
    scores = ClipScorer(
        model, manifest.clips, progress, sliding_window=bool(manifest.layout), features=features
    ).compute_scores()
    manifest.raise_on_problems(rules.list_unreadable_problems(manifest.clips, progress.errors))
    # A clip without a signal has no scores, and a window at rest has scores of 0.
    combined = scores.combined
    rows = np.flatnonzero(has_scores(combined) & (combined != 0).any(1))
    if not len(rows):
        raise UserError(f"{manifest.uri}: no unlabelled clip has a signal")
    distances = _measure_distances(metadata, WeightStore(directory), features)
    needs = _measure_needs(metadata, scores, rows, distances[rows])
    clips = [manifest.clips[row] for row in rows]
    selected = acquisition.select_clips(
        needs.sum(1), _join_features(features)[rows], count, _OverlapFinder(clips)
    )
    records = []
    for index in selected:
        record = _describe_clip(clips[index], manifest.modalities)
        record["predicted"] = metadata.classes[combined[rows[index]].argmax()]
        record["reason"] = acquisition.REASONS[needs[index].argmax()]
        records.append(record)
    notes = [*manifest.notes, "Fill in the column label. The best suggestions come first."]
    if len(records) < count:
        notes.append(f"Only {len(records)} of the unlabelled clips are distinct and have a signal.")
    columns = list(dict.fromkeys(chain(_FIRST_COLUMNS, *records)))
    sensors = [name for name in manifest.modalities if name in columns]
    next_command = "cm2ray update base=MODEL output=OUTPUT manifest="
    return ManifestBuilder(columns, sensors, records, notes, next_command)


def _read_unlabelled_clips(path: str, metadata: CM2NetMetadata) -> Manifest:
    """Held-out rows are left out, since the suggested ones are for training."""
    options = SplitOptions(splits_automatically=False)
    manifests = read_manifests(path, (), metadata.modalities, options=options)
    require_single_split(manifests)
    [manifest] = manifests
    manifest.raise_on_problems(manifest.problems)
    clips = [clip for clip in manifest.clips if not (clip.label or clip.annotations_uri)]
    manifest.clips = [clip for clip in clips if clip.split == "train"]
    if not manifest.clips:
        raise UserError(f"{manifest.uri} has no rows without a label, outside val and test")
    if held_out_count := len(clips) - len(manifest.clips):
        manifest.notes.append(f"{held_out_count} unlabelled row(s) of val and test are left out.")
    return metadata.cut_windows(manifest, AnnotationSettings())


def _measure_distances(
    metadata: CM2NetMetadata, weights: WeightStore, features: dict[str, np.ndarray]
) -> np.ndarray:
    """From each clip to its nearest class, in units of a class's spread, by the farthest sensor."""
    distances = np.zeros(len(next(iter(features.values()))))
    for name, values in features.items():
        if file := metadata.get_sensor(name).statistics:
            statistics = ClassStatistics.load(weights, file)
            means = statistics.means_KD[statistics.counts_K > 0].numpy()
            spread = max(float(statistics.covariance_DD.trace().sqrt()), 1e-6)
            distances = np.fmax(distances, cdist(values, means).min(1) / spread)
    return distances


def _measure_needs(
    metadata: CM2NetMetadata, scores: SubsetScores, rows: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    def compute_probabilities(subset: str) -> np.ndarray:
        temperature = metadata.temperatures.get(subset, metadata.default_temperature)
        return np.exp(compute_log_probabilities(scores.fuse_rows(subset, rows), temperature))

    by_sensor = np.stack(list(map(compute_probabilities, scores.sensors)))
    return acquisition.measure_needs(compute_probabilities(list(scores)[-1]), by_sensor, distances)


def _join_features(features: dict[str, np.ndarray]) -> np.ndarray:
    """All sensors side by side, on one scale. A missing sensor takes its mean."""
    parts = []
    for values in features.values():
        centered = np.nan_to_num(values - np.nanmean(values, 0))
        parts.append(centered / max(float(np.linalg.norm(centered)), 1e-12))
    return np.hstack(parts)


class _OverlapFinder:
    def __init__(self, clips: Sequence[Clip]) -> None:
        windows = [clip.window[:3] if clip.window else (-1, 0, 0) for clip in clips]
        self._rows, self._starts, self._ends = np.array(windows).T

    def __call__(self, index: int) -> Sequence[int]:
        is_overlapping = (self._starts < self._ends[index]) & (self._ends > self._starts[index])
        return np.flatnonzero(is_overlapping & (self._rows == self._rows[index])).tolist()


def _describe_clip(clip: Clip, sensors: Sequence[str]) -> dict[str, str]:
    record = {"clip_id": clip.clip_id, "subject": clip.subject}
    for name in filter(clip.sources.__contains__, sensors):
        record |= _describe_source(name, clip.sources[name])
    return {key: cell for key, cell in record.items() if cell}


def _describe_source(name: str, source: Source) -> dict[str, str]:
    recording, (start, end, unit) = source
    cells = {name: recording.location, f"{name}_fps": str(recording.fps or "")}
    if end is not None:
        suffix = "_frame" if unit == "frames" else ""
        return cells | {f"{name}_start{suffix}": str(start), f"{name}_end{suffix}": str(end)}
    return cells | {f"{name}_offset": str(start or "")}
