"""What all CM3T stages on one data set share: the stored clips, the side features and the task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.data.task import Targets
from cm2ray.pipeline.cm3t.datasets import get_usable_mask, read_task
from cm2ray.pipeline.cm3t.sides import SideFeatureStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import Dataset, join_keys
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.pipeline.steps.base_copy import BaseCopyStep
from cm2ray.pipeline.steps.store import exclude_unreadable, plan_stores
from cm2ray.signals.readers import ClipReader
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.signal import Signal

_NORMALIZATION_SAMPLE_SIZE = 128


class NormalizationResult(StepResult):
    """``value_range`` is the signal's normalization."""

    value_range: Any


@dataclass(frozen=True, eq=False)
class NormalizationStep(ComputeStep[NormalizationResult]):
    kind = "range"
    version = 1
    result_type = NormalizationResult

    context: Context
    sensor: str
    refs: Sequence[ClipRef]

    @property
    def title(self) -> str:
        return self.context.format_title(f"profile {self.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        store_key = self.context.get_signal(self.sensor).store_key
        return {"clips": join_keys(self.refs), "store": store_key}

    def get_data_dependencies(self) -> list[Step]:
        return [self.context.store_steps[self.sensor]]

    def compute_result(self, results: StepResults) -> NormalizationResult:
        store = self.context.get_clip_store(self.context.get_signal(self.sensor))
        signal = store.signal.fit_normalization(list(map(store.read_clip, self.refs)))
        return NormalizationResult(value_range=signal.normalization)


class AdaptationInputs:
    """``clips`` are the training clips, then the validation clips. ``target_values`` are theirs."""

    def __init__(self, context: Context) -> None:
        self.video, *sides = context.dataset.manifest.modalities
        context = plan_stores(context, [self.video])
        context = replace(context, dataset=_drop_clips_without_video(context.dataset, self.video))
        self.side_steps = {side: SideFeatureStep(context, side) for side in sides}
        self.context = exclude_unreadable(context, self.side_steps)

        dataset = self.context.dataset
        self.task, targets = read_task(dataset, context.settings, context.extended_model)
        train_indices = _select_indices(dataset, targets, "train")
        indices = train_indices + _select_indices(dataset, targets, "val")
        self.clips = [dataset.clips[index] for index in indices]
        self.train_clips: list[Clip] = self.clips[: len(train_indices)]
        self.target_values = targets.values[indices]
        self.signal_step = self._plan_signal_step()

    def get_signal(self, results: StepResults) -> Signal:
        signal = self.context.get_signal(self.video)
        if isinstance(self.signal_step, NormalizationStep):
            return signal.with_normalization(results[self.signal_step].value_range)
        return signal

    def get_clip_reader(self, results: StepResults) -> ClipReader:
        store = self.context.get_clip_store(self.get_signal(results))
        return ClipReader(store, self.context.settings.augment)

    def select_training_refs(self, modality: str) -> list[ClipRef]:
        return self.context.dataset.select_distinct_refs(self.train_clips, modality)

    def _plan_signal_step(self) -> Step:
        """The step that gives the video's normalization."""
        context = self.context
        if context.base and context.extended_model:
            return BaseCopyStep(context, context.base)
        refs = self.select_training_refs(self.video)[:_NORMALIZATION_SAMPLE_SIZE]
        return NormalizationStep(context, self.video, refs)


def _drop_clips_without_video(dataset: Dataset, video: str) -> Dataset:
    rows = dataset.refs[video]
    refs = {
        name: {row: ref for row, ref in refs_by_row.items() if row in rows}
        for name, refs_by_row in dataset.refs.items()
    }
    return replace(dataset, refs=refs)


def _select_indices(dataset: Dataset, targets: Targets, split: str) -> list[int]:
    """The clips of ``split`` that have the video, and targets that the task knows."""
    has_known_targets = targets.labelled & ~targets.unknown.any(1)
    return np.flatnonzero(has_known_targets & get_usable_mask(dataset, split)).tolist()
