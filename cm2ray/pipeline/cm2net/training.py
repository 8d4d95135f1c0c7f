"""The step that trains one sensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cm2ray.data.batches import BatchSource, Column
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.pipeline.cm2net.descriptors import DescriptorStep
from cm2ray.pipeline.cm2net.initial_weights import TextStep
from cm2ray.pipeline.cm2net.inputs import NewSensorInputs
from cm2ray.pipeline.cm2net.module_builder import PromptSource, SensorModuleBuilder
from cm2ray.pipeline.cm2net.sensors import PromptStep, TrainedSensor
from cm2ray.pipeline.cm2net.supervision import Supervision
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.events import (
    build_event_model,
    create_validator,
    decode_window_classes,
    describe_annotations,
)
from cm2ray.pipeline.sampling import build_batch_plan, compute_val_weights
from cm2ray.pipeline.step import Step, StepResults, TrainingResult, TrainingStep
from cm2ray.pipeline.steps.base_copy import BaseCopyStep
from cm2ray.training.job import TrainingSpec
from cm2ray.training.loss_settings import TRANSFER_TAU, Objective
from cm2ray.training.pseudo_labels import refine_teacher_scores
from cm2ray.training.settings import TrainSettings

# An origin's readout on the same frozen backbone predicts usefully from the first step on.
_STUDENT_WEIGHT = 0.5


def _is_unlabelled_cut_clip(clip: Clip) -> bool:
    return clip.split == "train" and not (clip.label or clip.window)


class SensorTrainingResult(TrainingResult):
    sensor: SensorMetadata
    labels: WeightFile


@dataclass(frozen=True, eq=False)
class SensorTrainingStep(TrainingStep[SensorTrainingResult]):
    """``first_sensor`` is the earliest of the earlier sensors, which fixed the label embeddings."""

    kind = "stage"
    version = 3
    result_type = SensorTrainingResult

    inputs: NewSensorInputs
    supervision: Supervision
    origin: TrainedSensor | None
    first_sensor: TrainedSensor | None
    variant: str

    @property
    def context(self) -> Context:
        return self.inputs.context

    @property
    def title(self) -> str:
        parts = [f"train {self.inputs.sensor}"]
        if self.variant:
            parts.append(self.variant)
        elif self.supervision.prompt_weights:
            parts.append(f"prompted by {', '.join(self.supervision.prompt_weights)}")
        return self.context.format_title(", ".join(parts))

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings, dataset = self.context.settings, self.context.dataset
        sensor, supervision = self.inputs.sensor, self.supervision
        prompts = [
            [*self._describe_use(source, supervision.train_clips), source.context.settings.augment]
            for source in supervision.prompt_sources
        ]
        teachers = [
            self._describe_use(teacher, supervision.unlabelled_clips)
            for teacher in supervision.teachers
        ]
        return {
            "name": sensor,
            "train_clips": dataset.join_clip_keys(supervision.train_clips, sensor),
            "val_clips": dataset.join_clip_keys(supervision.val_clips, sensor),
            "targets": [clip.label for clip in supervision.clips],
            "annotations": describe_annotations(self.context, "train", "val"),
            "classes": dataset.classes,
            "prompts": prompts,
            "teachers": [teachers, supervision.describe_table()],
            "descriptors": self._descriptor_step,
            "store_prompts": settings.store_prompts or not prompts,
            "profile": self.inputs.profile_step,
            "statistics": self.inputs.statistics_step,
            "origin": self.origin and [self.origin.sensor, self.origin.weights_step],
            "labels": self._label_step,
            "centre_text": settings.text.centre and self._learns_labels,
            "objective": self._objective,
            "augment": settings.augment,
            "noise": settings.encoder.dropout,
            "tuning": settings.encoder.tuning,
            "train": self._train_settings,
            "epochs": [settings.epochs, self.context.epoch_fraction],
            "seed": settings.seed,
            "precision": self.context.runtime.precision,
            **self.inputs.precision_key_inputs,
        }

    def get_data_dependencies(self) -> list[Step]:
        supervision = self.supervision
        steps = [*self.inputs.steps, *(teacher.scoring_step for teacher in supervision.teachers)]
        for source in supervision.prompt_sources:
            steps += source.get_input_steps()
            if self.context.settings.store_prompts:
                dataset = source.context.dataset
                refs = dataset.select_distinct_refs(supervision.train_clips, source.sensor)
                steps.append(PromptStep(source, refs))
        return steps

    def build_spec(self, results: StepResults) -> TrainingSpec:
        settings, supervision = self.context.settings, self.supervision
        train_clips = supervision.select_live_clips(results, supervision.train_clips)
        val_clips = supervision.select_live_clips(results, supervision.val_clips)
        train_count = len(train_clips)
        if train_count < 2:
            raise UserError(
                f"{self.inputs.sensor} needs 2 training clips in which it and its teachers have a "
                "signal"
            )
        targets = supervision.get_label_indices(train_clips + val_clips)
        values = {"target": targets}
        classes = targets
        if supervision.has_teacher:
            values["teacher"] = self._compute_teacher_scores(results, train_clips + val_clips)
            window_classes = self._decode_windows(train_clips, values["teacher"])
            classes = np.maximum(targets, np.pad(window_classes, (0, len(val_clips)), "edge"))
        metric_name = "val"
        if val_clips and not val_clips[0].label:
            targets[train_count:] = values["teacher"][train_count:].argmax(1)
            metric_name = "val agreement"
        elif val_clips and settings.train.balanced:
            values["weight"] = compute_val_weights(targets, train_count)
            metric_name = "val mean-1"
        plan = build_batch_plan(self.context, classes, train_count)
        source = BatchSource(plan, self._build_columns(results, train_clips, val_clips), values)
        builder = self._create_builder(results)
        validator = create_validator(
            self.context, val_clips, self.context.dataset.classes, TRANSFER_TAU
        )
        spec = TrainingSpec(builder, source, self._train_settings, metric_name)
        return spec.with_validator(validator)

    @property
    def _train_settings(self) -> TrainSettings:
        settings = self.context.settings
        if settings.encoder.tuning != "adapters":
            return settings.train
        # At the readout's learning rate, the first steps move the backbone's features by several
        # of the standard deviations that the readout was standardized with.
        return settings.train.scale_backbone_learning_rate(settings.encoder.lr_share)

    @property
    def _learns_labels(self) -> bool:
        return not (self.first_sensor or self.context.base)

    @cached_property
    def _label_step(self) -> Step:
        if self.first_sensor:
            return self.first_sensor.weights_step
        if self.context.base:
            return BaseCopyStep(self.context, self.context.base)
        return TextStep(self.context)

    @cached_property
    def _descriptor_step(self) -> DescriptorStep | None:
        clips = list(filter(_is_unlabelled_cut_clip, self.supervision.train_clips))
        if not (clips and self._objective.transfer_weight):
            return None
        refs = self.context.dataset.select_distinct_refs(clips, self.inputs.sensor)
        return DescriptorStep(self.inputs, refs)

    def _compute_teacher_scores(self, results: StepResults, clips: list[Clip]) -> np.ndarray:
        """Refined for the unlabelled training clips. Validation compares with the plain ones."""
        scores = self.supervision.compute_teacher_scores(results, clips)
        rows = [row for row, clip in enumerate(clips) if _is_unlabelled_cut_clip(clip)]
        if rows and self._descriptor_step:
            refs = self.context.dataset.get_refs([clips[row] for row in rows], self.inputs.sensor)
            descriptors = self._descriptor_step.load_descriptors(results, refs)
            scores[rows] = refine_teacher_scores(scores[rows], descriptors)
        return scores

    def _decode_windows(self, clips: list[Clip], scores: np.ndarray) -> np.ndarray:
        """Replace each unlabelled window's ``scores`` by the class of the teachers' event there.

        Returns those classes, and -1 for other clips. Without a background class, a window outside
        all events gets equal scores, so that the student is uncertain there too.
        """
        classes = np.full(len(clips), -1)
        rows = [row for row, clip in enumerate(clips) if clip.window and not clip.label]
        if rows:
            model = build_event_model(self.context, self.context.dataset.classes, TRANSFER_TAU)
            windows = [clips[row] for row in rows]
            classes[rows] = decode_window_classes(self.context, windows, scores[rows], model)
            scores[rows] = classes[rows, None] == np.arange(scores.shape[1])
        return classes

    def _get_labels(self, results: StepResults) -> WeightFile:
        if self.context.base:
            return self.context.base.get_metadata(CM2NetMetadata).label_embeddings
        return results[self._label_step].labels

    @property
    def _objective(self) -> Objective:
        loss = self.context.settings.loss
        # The product keeps the setting's numeric type, which the cache key depends on.
        transfer_weight = loss.transfer * self.supervision.is_distilled
        mixes_student = transfer_weight and self.origin and self.inputs.is_frozen
        return Objective(
            text_weight=loss.lambda_,
            tau=loss.tau,
            prompt_weights=tuple(self.supervision.prompt_weights.values()),
            transfer_weight=transfer_weight,
            own_share=_STUDENT_WEIGHT if mixes_student else 0.0,
            smoothing=loss.smoothing,
        )

    def _describe_use(self, other: TrainedSensor, clips: Sequence[Clip]) -> list[object]:
        clip_keys = self.context.dataset.join_clip_keys(clips, other.sensor)
        return [other.sensor, other.weights_step, clip_keys]

    def _build_columns(
        self, results: StepResults, train_clips: list[Clip], val_clips: list[Clip]
    ) -> dict[str, Column]:
        refs = self.context.dataset.get_refs(train_clips + val_clips, self.inputs.sensor)
        columns = {"input": Column(self.inputs.get_reader(results), refs)}
        for index, source in enumerate(self.supervision.prompt_sources):
            reader = source.get_input_reader(results)
            if self.context.settings.store_prompts:
                reader = source.get_prompt_store(results)
            prompt_refs = source.get_live_refs(results, train_clips) + [None] * len(val_clips)
            columns[f"prompt{index}"] = Column(reader, prompt_refs)
        return columns

    def _create_builder(self, results: StepResults) -> SensorModuleBuilder:
        inputs, settings = self.inputs, self.context.settings
        backbone = inputs.get_backbone(results)
        prompt_sources = tuple(
            PromptSource(
                source.get_metadata(results),
                runs_each_step=not settings.store_prompts,
                with_backbone=not source.inputs.is_frozen,
            )
            for source in self.supervision.prompt_sources
        )
        return SensorModuleBuilder(
            name=inputs.sensor,
            signal=inputs.get_signal(results),
            spec=backbone.spec,
            backbone=backbone.file,
            runs_backbone=not inputs.is_frozen,
            head=self.origin.get_metadata(results).head if self.origin else None,
            statistics=results[inputs.statistics_step].file if inputs.statistics_step else None,
            labels=self._get_labels(results),
            learns_labels=self._learns_labels,
            centers_text=settings.text.centre,
            prompt_sources=prompt_sources,
            objective=self._objective,
            regularization=settings.encoder.dropout,
            activation_checkpointing=settings.activation_checkpointing,
            seed=settings.seed,
        )
