"""The step that calibrates a model, measures it and describes it for ``model.json``."""

import statistics
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version as get_version
from typing import Any

import numpy as np

from cm2ray import storage
from cm2ray.config import EXECUTION_KEYS, Tree
from cm2ray.data.leakage import record_training_data
from cm2ray.data.splits import SPLITS
from cm2ray.errors import UserError
from cm2ray.evaluation.calibration import Calibration, fit_calibration
from cm2ray.evaluation.formatting import select_released_metrics
from cm2ray.evaluation.metrics import (
    Metrics,
    add_agreement,
    add_exclusion_counts,
    describe_fusion_regression,
)
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.evaluation.tasks import compute_metrics
from cm2ray.inference.events import add_event_metrics
from cm2ray.model.metadata import ModelMetadata
from cm2ray.model.serialization import parse_metadata
from cm2ray.model.weight_files import write_file
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import Dataset
from cm2ray.pipeline.events import describe_annotations
from cm2ray.pipeline.idle_clips import find_dead_clips, get_normal_idle_states
from cm2ray.pipeline.step import ComputeStep, Step, StepResult, StepResults
from cm2ray.pipeline.steps.event_fitting import add_event_calibration
from cm2ray.pipeline.steps.holdout import list_contaminated_modalities
from cm2ray.pipeline.steps.model_plan import ModelPlan, Stage

_LINEAGE_PACKAGES = ("cm2ray", "torch", "ray", "deepspeed")
_MIN_STEPS_TO_FAIL = 100


class ModelResult(StepResult):
    """``model``, ``metrics`` and ``excluded`` are the contents of the JSON files of those names."""

    model: dict[str, Any]
    metrics: dict[str, Any]
    excluded: list[dict[str, Any]]
    warning: str
    unchanged: list[dict[str, Any]]

    @property
    def metadata(self) -> ModelMetadata:
        return parse_metadata(self.model)


@dataclass(frozen=True, eq=False)
class ModelStep(ComputeStep[ModelResult]):
    """``holdout_plan`` gives the calibration, if val has no labels."""

    kind = "model"
    version = 6
    result_type = ModelResult

    plan: ModelPlan
    holdout_plan: ModelPlan | None = None

    @property
    def context(self) -> Context:
        return self.plan.context

    @property
    def title(self) -> str:
        return self.context.format_title("calibrate and measure")

    @cached_property
    def resolved_settings(self) -> Tree:
        """The settings with what the run chose for them, as ``settings.yaml`` holds them."""
        chosen = {
            "modalities": self.plan.new_modalities or self.context.settings.modalities,
            "precision": self.context.runtime.precision,
            "frozen_precision": self.context.runtime.frozen_precision,
        }
        tree = self.context.settings.to_tree()
        return tree | {key: value for key, value in chosen.items() if key in tree}

    def get_cache_key_inputs(self) -> dict[str, object]:
        dataset = self.context.dataset
        return {
            "branches": self.plan.scoring_steps,
            "holdout": self.holdout_plan and self.holdout_plan.scoring_steps,
            "data": [dataset.fingerprint, dataset.manifest.split_column],
            "annotations": describe_annotations(self.context, *SPLITS),
            "excluded": dataset.excluded,
            "method": self.plan.get_cache_key_inputs(),
            "settings": self._get_model_settings(),
            "subjects": storage.compute_digest([clip.subject for clip in dataset.clips]),
        }

    def get_data_dependencies(self) -> list[Step]:
        return list(self.context.store_steps.values())

    def compute_result(self, results: StepResults) -> ModelResult:
        plan = self.plan
        warnings = [_check_collapse(stage, results) for stage in plan.stages]
        scores = plan.load_scores(results)
        metadata = self._build_metadata(results, scores)
        # The top-1 of windows can fall where event F1 rises.
        if plan.task.kind == "single_label" and not self.context.dataset.manifest.layout:
            is_val = self.context.dataset.get_split_mask("val")
            val_targets = np.where(is_val, plan.targets.values[:, 0], -1)
            warnings.append(describe_fusion_regression(scores, val_targets))
        live_dataset = self._exclude_dead_clips(results)
        metrics = self._compute_metrics(results, scores, metadata, live_dataset)
        metadata = metadata.model_copy(update={"metrics": select_released_metrics(metrics)})
        return ModelResult(
            model=self._add_training_data(results, metadata).model_dump(mode="json"),
            metrics=metrics,
            excluded=live_dataset.list_exclusions(),
            warning=" ".join(filter(None, warnings)),
            unchanged=plan.verify_earlier_sensors(results, metadata),
            note=plan.describe_model(results),
        )

    def _get_model_settings(self) -> Tree:
        items = self.resolved_settings.items()
        return {key: value for key, value in items if key not in EXECUTION_KEYS}

    def _build_metadata(self, results: StepResults, scores: SubsetScores) -> ModelMetadata:
        temperatures = self._fit_calibration(results, as_windows=False).temperatures
        windows = self._fit_calibration(results, as_windows=True)
        if base_model := self.context.extended_model:
            temperatures = base_model.temperatures | temperatures
            windows = base_model.windows | windows
        layout = self.context.dataset.manifest.layout
        if base_model and (base_model.clip_seconds or not layout):
            clip_seconds: float | None = base_model.clip_seconds
        elif layout:
            clip_seconds = layout.window
        else:
            clip_seconds = self._measure_clip_seconds(results, scores.sensors[0])
        fields = {
            "clip_seconds": clip_seconds,
            "temperatures": temperatures,
            "windows": windows,
            "lineage": self._build_lineage(),
        }
        metadata = self.plan.build_metadata(results, fields)
        return add_event_calibration(metadata, self.holdout_plan or self.plan, results)

    def _fit_calibration(self, results: StepResults, as_windows: bool) -> Calibration:
        plan = self.holdout_plan or self.plan
        dataset = plan.context.dataset
        scores = plan.load_scores(results, as_windows)
        is_val = dataset.get_split_mask("val")
        calibration = fit_calibration(
            plan.task, scores, plan.targets, is_val, plan.frozen_modalities
        )
        return calibration.exclude_modalities(list_contaminated_modalities(plan.context))

    def _measure_clip_seconds(self, results: StepResults, sensor: str) -> float | None:
        """The median duration of the training clips."""
        seconds = results[self.context.store_steps[sensor]].seconds
        refs = self.context.dataset.select_training_refs(sensor)
        durations = [seconds[ref.key] for ref in refs if ref.key in seconds]
        return statistics.median(durations) if durations else None

    def _build_lineage(self) -> list[dict[str, Any]]:
        dataset, base = self.context.dataset, self.context.base
        entry = {
            "modalities": self.plan.new_modalities,
            "base": base and {"path": base.uri, "fingerprint": base.fingerprint},
            "data": dataset.fingerprint,
            "part": dataset.manifest.split_column,
            "excluded": sum(map(len, dataset.excluded.values())),
            "settings": self._get_model_settings(),
            "versions": {package: get_version(package) for package in _LINEAGE_PACKAGES},
        }
        earlier_entries = base.metadata.lineage if base else []
        return [*earlier_entries, entry | self.plan.get_lineage_fields()]

    def _add_training_data(self, results: StepResults, metadata: ModelMetadata) -> ModelMetadata:
        """Add the record of what the model was trained on, and its sensors' normal idle states."""
        context = self.context
        # The weights give each model its own salt, and equal runs still give equal files.
        salt = storage.compute_digest(sorted(file.sha256 for file in metadata.files)).encode()
        content = record_training_data(context.dataset.manifest, salt)
        records = [write_file(context.workspace.weights_directory, "training", content)]
        states = {
            sensor: get_normal_idle_states(context, sensor, results)
            for sensor in context.store_steps
        }
        if context.base:
            records = context.base.metadata.training_records + records
            states = context.base.metadata.idle_states | states
        idle_states = {
            name: values for name, values in states.items() if values and name in metadata.signals
        }
        return metadata.model_copy(update={"training_records": records, "idle_states": idle_states})

    def _exclude_dead_clips(self, results: StepResults) -> Dataset:
        context = self.context
        dead_clips = {name: find_dead_clips(context, name, results) for name in context.store_steps}
        return context.dataset.exclude_clips(dead_clips)

    def _compute_metrics(
        self,
        results: StepResults,
        scores: SubsetScores,
        metadata: ModelMetadata,
        live_dataset: Dataset,
    ) -> dict[str, Metrics]:
        task, targets = self.plan.task, self.plan.targets
        clips = live_dataset.clips
        manifest = live_dataset.manifest
        window_scores = (
            self.plan.load_scores(results, as_windows=True) if manifest.layout else scores
        )
        is_unlabelled = ~targets.labelled & ~np.array([clip.is_ignored for clip in clips])
        metrics_by_split = {}
        for split in SPLITS:
            is_in_split = self.context.dataset.get_split_mask(split)
            metrics = compute_metrics(
                task, scores, targets, clips, is_in_split, metadata.temperatures
            )
            add_agreement(metrics, scores, is_in_split & is_unlabelled)
            add_event_metrics(metrics, manifest, split, window_scores, metadata)
            if not metrics:
                continue
            rows = {clip.row for clip in clips if clip.split == split}
            excluded = {
                name: rows.intersection(reasons) for name, reasons in live_dataset.excluded.items()
            }
            metrics_by_split[split] = add_exclusion_counts(metrics, excluded)
        return metrics_by_split


def _check_collapse(stage: Stage, results: StepResults) -> str:
    """Raise if ``stage`` collapsed, or return a warning if it was a short run on labels.

    Accuracy exposes a trial run of a few steps. Without labels, nothing would.
    """
    collapse = stage.find_collapse(results)
    if not collapse:
        return ""
    message = f"Training {stage.name} collapsed: {collapse}."
    step_count = results[stage.training_step].history[-1]["step"]
    if stage.is_distilled or step_count >= _MIN_STEPS_TO_FAIL:
        raise UserError(
            f"{message} No model was written. Check that the sensors' clips are paired and "
            "show several classes, or change epochs, train.lr or train.balanced"
        )
    return f"{message} Train for more epochs before you use this model."
