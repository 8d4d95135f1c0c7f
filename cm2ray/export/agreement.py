"""Comparing int8 graphs with the float graphs, on the user's clips."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cm2ray.data import rules
from cm2ray.data.manifest import Manifest
from cm2ray.data.settings import AnnotationSettings
from cm2ray.data.task import Task
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import SideSubset
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.evaluate import read_model_manifests
from cm2ray.inference.progress import ScoringProgress
from cm2ray.model.branch import Branch, BranchOutput, SideFeatures
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.model import Model

MIN_AGREEMENT = 0.99
MIN_CLIP_COUNT = 20

_MAX_CLIP_COUNT = 200
# In standard deviations of a regression's targets.
_REGRESSION_TOLERANCE = 0.05


class Agreement(NamedTuple):
    agreeing_count: int
    clip_count: int

    @property
    def is_sufficient(self) -> bool:
        has_enough_clips = self.clip_count >= MIN_CLIP_COUNT
        return has_enough_clips and self.agreeing_count >= MIN_AGREEMENT * self.clip_count


def read_comparison_clips(metadata: ModelMetadata, path: str) -> Manifest:
    """The manifest's clips, or the windows of its annotated recordings. Labels are not used."""
    [manifest] = read_model_manifests(metadata, path, None)
    if metadata.task.kind == "single_label":
        manifest = metadata.cut_windows(manifest, AnnotationSettings())
    manifest.raise_on_problems(manifest.problems)
    if len(manifest.clips) < MIN_CLIP_COUNT:
        raise UserError(
            f"--int8: {path} has {len(manifest.clips)} clip(s); give at least {MIN_CLIP_COUNT}"
        )
    return manifest


def _find_equal_predictions(task: Task, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    if task.kind == "regression":
        return (np.abs(first - second) <= _REGRESSION_TOLERANCE).all(1)
    if task.kind == "multi_label":
        return ((first > 0) == (second > 0)).all(1)
    heads = zip(task.split_outputs(first), task.split_outputs(second), strict=True)
    return np.all([one.argmax(1) == other.argmax(1) for one, other in heads], axis=0)


class _ComparingBranch:
    """A ``Branch`` that notes for each clip whether all ``candidates`` predict as ``reference``."""

    def __init__(self, task: Task, reference: Branch, candidates: Sequence[Branch]) -> None:
        self.matches: list[bool] = []
        self._task = task
        self._reference = reference
        self._candidates = candidates

    def compute_scores(
        self, inputs: np.ndarray, side_features: SideFeatures, side_subsets: Sequence[SideSubset]
    ) -> BranchOutput:
        expected = self._reference.compute_scores(inputs, side_features, side_subsets)
        is_equal = np.ones(len(inputs), bool)
        for candidate in self._candidates:
            actual = candidate.compute_scores(inputs, side_features, side_subsets)
            for as_window in (False, True):
                pair = expected.get_scores(as_window)[:, -1], actual.get_scores(as_window)[:, -1]
                is_equal &= _find_equal_predictions(self._task, *pair)
        self.matches += is_equal.tolist()
        return expected


def measure_agreement(
    float_directory: str, int8_directory: str, sensor: str, manifest: Manifest
) -> Agreement:
    """On up to 200 of the sensor's clips, as clips and as windows."""
    clips = [clip for clip in manifest.clips if sensor in clip.sources]
    if not clips:
        return Agreement(0, 0)
    clips = clips[:: math.ceil(len(clips) / _MAX_CLIP_COUNT)]
    int8_model = Model(int8_directory, [sensor])
    candidates = [int8_model.branches[sensor]]
    if sensor in int8_model.metadata.per_frame_sensors:
        candidates.append(int8_model.with_frame_caches().branches[sensor])
    sides = [name for name in int8_model.metadata.get_sides(sensor) if name in manifest.modalities]
    model = Model(float_directory, [sensor, *sides])
    branch = model.branches[sensor] = _ComparingBranch(
        model.task, model.branches[sensor], candidates
    )
    progress = ScoringProgress(clips, model.modalities)
    ClipScorer(model, clips, progress).compute_scores()
    manifest.raise_on_problems(rules.list_unreadable_problems(clips, progress.errors))
    return Agreement(sum(branch.matches), len(branch.matches))
