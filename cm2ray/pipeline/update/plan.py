"""The plan of an updated model: the base's sensors, each with a correction of its scores."""

from collections.abc import Mapping
from typing import Any

from cm2ray.data.task import Task
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.pipeline.cm2net.initial_weights import PretrainedBackboneStep
from cm2ray.pipeline.cm2net.sensors import BaseSensor, TrainedSensor
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.model_plan import ModelPlan
from cm2ray.pipeline.steps.scoring import ScoringStep
from cm2ray.pipeline.steps.store import plan_stores
from cm2ray.pipeline.update.steps import CorrectionStep, LabelsStep


class _UpdatedSensor(TrainedSensor):
    def __init__(self, source: BaseSensor, labels_step: LabelsStep) -> None:
        self._source = source
        self._step = CorrectionStep(source, labels_step)
        super().__init__(source.inputs, self._step)

    def get_metadata(self, results: StepResults) -> SensorMetadata:
        return results[self._step].sensor

    def get_label_embeddings(self, results: StepResults) -> WeightFile:
        return results[self._step.labels_step].file

    def get_design(self) -> Mapping[str, object]:
        return self._source.get_design()

    def uses_backbone(self, step: PretrainedBackboneStep) -> bool:
        return self._source.uses_backbone(step)


class UpdatePlan(ModelPlan):
    trains_jointly = True

    def __init__(self, context: Context) -> None:
        assert context.base
        self._base = context.base.get_metadata(CM2NetMetadata)
        self.context = plan_stores(context, context.dataset.sensors)
        dataset = self.context.dataset
        sources = [BaseSensor(self.context, name, context.base) for name in dataset.sensors]
        labels_step = LabelsStep(sources[0])
        self._sensors = [_UpdatedSensor(source, labels_step) for source in sources]
        self._added_classes = dataset.classes[len(self._base.classes) :]
        self.task = Task.from_classes(dataset.classes)
        self.new_modalities = []
        self.stages = []
        self.scoring_steps = [sensor.scoring_step for sensor in self._sensors]

    @property
    def frozen_modalities(self) -> list[str]:
        """A val that lacks most classes would give worse temperatures than the base has."""
        dataset = self.context.dataset
        val_labels = {clip.label for clip in dataset.clips if clip.split == "val"}
        has_most_classes = 2 * len(val_labels & {*dataset.classes}) > len(dataset.classes)
        return [] if has_most_classes else dataset.base_modalities

    @property
    def added_modality_count(self) -> int:
        return 0

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {}

    def build_metadata(self, results: StepResults, fields: Mapping[str, Any]) -> CM2NetMetadata:
        updated = {sensor.sensor: sensor.get_metadata(results) for sensor in self._sensors}
        sensors = []
        for sensor in self._base.sensors:
            unseen = [*sensor.unseen_classes, *self._added_classes]
            absent_sensor = sensor.model_copy(update={"unseen_classes": unseen})
            sensors.append(updated.get(sensor.name, absent_sensor))
        return CM2NetMetadata(
            classes=self.context.dataset.classes,
            label_embeddings=self._sensors[0].get_label_embeddings(results),
            sensors=sensors,
            **fields,
        )

    def get_lineage_fields(self) -> dict[str, object]:
        return {"updated": self.context.dataset.sensors, "added_classes": self._added_classes}

    def list_feature_maps(self) -> dict[str, ScoringStep]:
        return {step.branch.sensor: step for step in self.scoring_steps}

    def list_notes(self, results: StepResults) -> list[str]:
        return [f"New classes: {', '.join(self._added_classes) or 'none'}."]
