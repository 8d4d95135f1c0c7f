"""A sensor that this run trains, and the order in which a run plans its sensors."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from cm2ray.evaluation.collapse import find_collapse
from cm2ray.model.cm2net.metadata import SensorMetadata
from cm2ray.model.cm2net.statistics import ClassStatistics
from cm2ray.model.weight_files import WeightFile
from cm2ray.pipeline.cm2net.datasets import require_sufficient_data
from cm2ray.pipeline.cm2net.initial_weights import PretrainedBackboneStep
from cm2ray.pipeline.cm2net.initialization import choose_initialization, get_design
from cm2ray.pipeline.cm2net.inputs import NewSensorInputs
from cm2ray.pipeline.cm2net.sensors import BaseSensor, TrainedSensor
from cm2ray.pipeline.cm2net.supervision import Supervision
from cm2ray.pipeline.cm2net.training import SensorTrainingStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.store import plan_stores


class NewSensor(TrainedSensor):
    """A ``Stage``. An ablation names its ``variant``, and may omit ``unused_rows`` from train."""

    inputs: NewSensorInputs

    def __init__(
        self,
        context: Context,
        sensor: str,
        earlier: Sequence[TrainedSensor],
        variant: str = "",
        unused_rows: Collection[int] = (),
    ) -> None:
        self.name = sensor
        self.supervision = Supervision(context, sensor, earlier, unused_rows)
        self.is_distilled = self.supervision.is_distilled
        uses_transfer = self.is_distilled and context.settings.loss.transfer > 0
        origin, backbone_step = choose_initialization(context, sensor, earlier, uses_transfer)
        inputs = NewSensorInputs(context, sensor, backbone_step, origin)
        first_sensor = earlier[0] if earlier else None
        self.training_step = SensorTrainingStep(
            inputs, self.supervision, origin, first_sensor, variant
        )
        super().__init__(inputs, self.training_step)

    def get_metadata(self, results: StepResults) -> SensorMetadata:
        return results[self.training_step].sensor

    def add_statistics(self, results: StepResults) -> SensorMetadata:
        """The metadata with class statistics. An unlabelled clip counts as its predicted class."""
        clips, features = self.scoring_step.load_features(results)
        predicted = self.scoring_step.load_full_scores(results, clips).argmax(1)
        labelled = self.supervision.get_label_indices(clips)
        classes = torch.from_numpy(np.where(labelled < 0, predicted, labelled))
        class_count = len(self.context.dataset.classes)
        statistics = ClassStatistics.from_features(torch.from_numpy(features), classes, class_count)
        file = statistics.save(self.context.weights)
        return self.get_metadata(results).model_copy(update={"statistics": file})

    def get_label_embeddings(self, results: StepResults) -> WeightFile:
        return results[self.training_step].labels

    def get_design(self) -> dict[str, object]:
        return get_design(self.context.settings)

    def uses_backbone(self, step: PretrainedBackboneStep) -> bool:
        return self.inputs.is_frozen and self.inputs.backbone_step.key == step.key

    def find_collapse(self, results: StepResults) -> str:
        """Compare the trained sensor with the labels of its training clips, or their teachers."""
        supervision = self.supervision
        clips = supervision.select_live_clips(results, supervision.train_clips)
        targets = supervision.get_label_indices(clips)
        if supervision.has_teacher:
            teacher_classes = supervision.compute_teacher_scores(results, clips).argmax(1)
            targets = np.where(targets < 0, teacher_classes, targets)
        scores = self.scoring_step.load_full_scores(results, clips)
        return find_collapse(scores, targets, self.context.dataset.classes)


def plan_sensor_stores(context: Context) -> Context:
    stored_context = plan_stores(context, context.dataset.sensors)
    if stored_context.dataset is not context.dataset:
        require_sufficient_data(stored_context.dataset)
    return stored_context


def plan_sensors(context: Context, count: int | None = None) -> list[TrainedSensor]:
    """Each sensor in learning order, or only the first ``count``."""
    sensors: list[TrainedSensor] = []
    for name, refs in context.dataset.refs.items():
        if len(sensors) == count:
            break
        if name in context.dataset.new_sensors:
            sensors.append(NewSensor(context.apply_sensor_settings(name), name, tuple(sensors)))
        elif context.base and refs:
            sensors.append(BaseSensor(context, name, context.base))
    return sensors
