"""The step that trains CM3T's plug-ins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cm2ray import storage
from cm2ray.data.batches import BatchSource, Column
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.model.cm3t.metadata import AdaptedNetworkMetadata, CM3TMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.networks.plugin_settings import AdaptedSpec, MotionHeadSpec, SideSpec
from cm2ray.networks.swin import PATCH
from cm2ray.pipeline.cm3t.adaptation_inputs import AdaptationInputs
from cm2ray.pipeline.cm3t.initial_weights import SwinStep
from cm2ray.pipeline.cm3t.module_builder import AdaptationModuleBuilder, NewSide
from cm2ray.pipeline.cm3t.sides import SideFeatureStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.events import create_validator, describe_annotations
from cm2ray.pipeline.sampling import build_batch_plan, compute_val_weights
from cm2ray.pipeline.step import Step, StepResults, TrainingResult, TrainingStep
from cm2ray.training.job import TrainingSpec

_STATISTICS_SAMPLE_SIZE = 256
_METRIC_NAMES = {"single_label": "val", "verb_noun": "val action"}


class AdaptationResult(TrainingResult):
    """``parameters`` counts those that were trained."""

    network: AdaptedNetworkMetadata
    parameters: int
    backbone_parameters: int


@dataclass(frozen=True, eq=False)
class AdaptationStep(TrainingStep[AdaptationResult]):
    """An ablation's ``variant`` has its own ``context``, and may have fewer ``side_steps``."""

    kind = "adapt"
    version = 1
    result_type = AdaptationResult

    context: Context
    inputs: AdaptationInputs
    side_steps: Sequence[SideFeatureStep]
    variant: str = ""

    @property
    def new_modalities(self) -> list[str]:
        modalities = [self.inputs.video, *(step.side for step in self.side_steps)]
        return [name for name in modalities if name not in self.context.dataset.base_modalities]

    @property
    def description(self) -> str:
        names = get_subset_name(self.new_modalities)
        return f"{names}, {self.variant}" if self.variant else names

    @property
    def title(self) -> str:
        return self.context.format_title(f"train {self.description}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings, inputs = self.context.settings, self.inputs
        clip_keys = self.context.dataset.join_clip_keys(inputs.clips, inputs.video)
        trains_plugins = settings.backbone.tuning == "adapters" and not self._base_network
        return {
            "clips": [len(inputs.train_clips), clip_keys],
            "store": self.context.get_signal(inputs.video).store_key,
            "task": inputs.task,
            "targets": storage.compute_digest(inputs.target_values.tolist()),
            "sides": list(map(self._describe_side, self.side_steps)),
            "cross": settings.cross if self.side_steps else None,
            "carried": [step.side for step in self._new_side_steps if self._is_carried(step)],
            "start": [self._backbone_step, inputs.signal_step],
            "backbone": settings.backbone,
            "plugins": [settings.adapters, settings.prefix] if trains_plugins else None,
            "annotations": describe_annotations(self.context, "train", "val"),
            "augment": settings.augment,
            "train": settings.train,
            "epochs": [settings.epochs, self.context.epoch_fraction],
            "seed": settings.seed,
            "precision": self.context.runtime.precision,
            **self._describe_samples(),
        }

    def get_data_dependencies(self) -> list[Step]:
        return [self.context.store_steps[self.inputs.video], *self.side_steps]

    def build_spec(self, results: StepResults) -> TrainingSpec:
        settings, inputs = self.context.settings, self.inputs
        train_count = len(inputs.train_clips)
        targets = inputs.task.normalize_targets(inputs.target_values)
        values = {"target": targets}
        metric_name = _METRIC_NAMES.get(inputs.task.kind, "")
        if settings.train.balanced and len(targets) > train_count:
            values["weight"] = compute_val_weights(targets[:, 0], train_count)
            metric_name = "val mean-1"
        builder = self._create_builder(results)
        plan = build_batch_plan(self.context, targets[:, 0], train_count)
        source = BatchSource(plan, self._build_columns(results, builder), values)
        train = settings.train.scale_backbone_learning_rate(settings.backbone.lr_share)
        spec = TrainingSpec(builder, source, train, metric_name)
        val_clips = inputs.clips[train_count:]
        classes = inputs.task.classes[0] if inputs.task.classes else ()
        temperature = CM3TMetadata.default_temperature
        return spec.with_validator(create_validator(self.context, val_clips, classes, temperature))

    @property
    def _base_network(self) -> AdaptedNetworkMetadata | None:
        model = self.context.extended_model
        return model.network if isinstance(model, CM3TMetadata) else None

    @property
    def _new_side_steps(self) -> list[SideFeatureStep]:
        return [step for step in self.side_steps if step.side in self.new_modalities]

    @cached_property
    def _backbone_step(self) -> Step:
        return self.inputs.signal_step if self._base_network else SwinStep(self.context)

    def _is_carried(self, step: SideFeatureStep) -> bool:
        return self.context.settings.carry and step.base_side is not None

    def _describe_side(self, step: SideFeatureStep) -> list[object]:
        return [
            step.describe_extraction(),
            self.context.dataset.join_clip_keys(self.inputs.clips, step.side),
            self.context.settings.get_side_settings(step.side).stages,
            step.alignment,
        ]

    def _describe_samples(self) -> dict[str, object]:
        """For each new side with more training clips than the statistics take, their order."""
        samples: dict[str, object] = {}
        for step in self._new_side_steps:
            refs = self.inputs.select_training_refs(step.side)
            if len(refs) > _STATISTICS_SAMPLE_SIZE:
                samples[f"sample of {step.side}"] = join_keys(refs)
        return samples

    def _build_columns(
        self, results: StepResults, builder: AdaptationModuleBuilder
    ) -> dict[str, Column]:
        inputs, dataset = self.inputs, self.context.dataset
        refs = dataset.get_refs(inputs.clips, inputs.video)
        columns = {"input": Column(inputs.get_clip_reader(results), refs)}
        names = [side.name for side in builder.base_sides] + [s.name for s in builder.new_sides]
        for step in self.side_steps:
            refs = dataset.get_refs(inputs.clips, step.side)
            columns[f"side{names.index(step.side)}"] = Column(step.get_reader(results), refs)
        return columns

    def _describe_network(self, results: StepResults) -> tuple[AdaptedSpec, WeightFile]:
        if base_network := self._base_network:
            return base_network.spec, base_network.trunk
        settings = self.context.settings
        swin = results[self._backbone_step]
        has_plugins = settings.backbone.tuning == "adapters"
        spec = AdaptedSpec(
            swin.architecture,
            settings.adapters if has_plugins else None,
            settings.prefix if has_plugins else None,
            self.inputs.task.num_outputs,
            self._describe_motion_head(),
        )
        return spec, swin.file

    def _describe_motion_head(self) -> MotionHeadSpec | None:
        backbone = self.context.settings.backbone
        if not backbone.motion_stages:
            return None
        step_count = math.ceil(self.context.settings.clip.frames / PATCH[0])
        return MotionHeadSpec(backbone.motion_stages, backbone.motion_grid, step_count)

    def _create_builder(self, results: StepResults) -> AdaptationModuleBuilder:
        settings, base_network = self.context.settings, self._base_network
        spec, backbone_file = self._describe_network(results)
        new_sides = (self._create_side(results, step, spec) for step in self._new_side_steps)
        return AdaptationModuleBuilder(
            spec=spec,
            backbone_file=backbone_file,
            base_plugins=base_network.plugins if base_network else None,
            base_sides=tuple(base_network.sides) if base_network else (),
            new_sides=tuple(new_sides),
            task=self.inputs.task,
            backbone=settings.backbone,
            side_dropout=settings.cross.dropout,
            activation_checkpointing=settings.activation_checkpointing,
            seed=settings.seed,
        )

    def _create_side(
        self, results: StepResults, step: SideFeatureStep, network_spec: AdaptedSpec
    ) -> NewSide:
        settings = self.context.settings
        absent_keys = set(results[step].absent)
        refs = self.inputs.select_training_refs(step.side)
        sample = tuple(ref for ref in refs if ref.key not in absent_keys)[:_STATISTICS_SAMPLE_SIZE]
        if len(sample) < 2:
            raise UserError(
                f"{step.side}: fewer than 2 training clips have this side modality. Remove it "
                "from modalities, or give it a column with other files"
            )
        reader = step.get_reader(results)
        carried_weights = None
        if step.base_side and self._is_carried(step):
            self._require_base_architecture(network_spec)
            spec = replace(step.base_side.spec, carried=True)
            carried_weights = step.base_side.plugins
        else:
            step_count, width = reader.shape
            stages = settings.get_side_settings(step.side).stages
            cross = settings.cross
            spec = SideSpec(step_count, width, stages, cross.kernel, cross.late_fusion)
        extractor = step.get_extractor(results)
        return NewSide(step.side, extractor, *step.alignment, spec, reader, sample, carried_weights)

    def _require_base_architecture(self, spec: AdaptedSpec) -> None:
        assert self.context.base
        expected = self.context.base.get_metadata(CM3TMetadata).network.spec.architecture
        actual = spec.architecture
        if (actual.width, actual.depths) != (expected.width, expected.depths):
            raise UserError("carry: backbone.weights must be a Swin of the same size as the base's")
