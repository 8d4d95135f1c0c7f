"""The plan of a CM²-Net model: its sensors, and the proof that the earlier ones did not change."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cm2ray.data.task import Task
from cm2ray.model.cm2net.branch import SensorBranchBuilder
from cm2ray.model.cm2net.metadata import CM2NetMetadata
from cm2ray.model.metadata import ModelMetadata
from cm2ray.pipeline.cm2net.new_sensor import NewSensor
from cm2ray.pipeline.cm2net.sensors import ProbeStep, TrainedSensor
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.model_plan import ModelPlan
from cm2ray.pipeline.steps.scoring import ScoringStep

# A probe that ran on another kind of processor, or with other threads, has other rounding errors.
_PROBE_TOLERANCE = 1e-4


class CM2NetPlan(ModelPlan):
    """``baselines`` has sensors trained without prompts, whose features the report plots too."""

    stages: Sequence[NewSensor]

    def __init__(
        self,
        context: Context,
        sensors: Sequence[TrainedSensor],
        baselines: Mapping[str, ScoringStep] | None = None,
    ) -> None:
        self.context = context
        self.task = Task.from_classes(context.dataset.classes)
        self.new_modalities = context.dataset.new_sensors
        self.stages = [sensor for sensor in sensors if isinstance(sensor, NewSensor)]
        self.scoring_steps = [sensor.scoring_step for sensor in sensors]
        self._baselines = baselines or {}
        self._probe_steps = list(map(ProbeStep, sensors[:-1]))

    @property
    def added_modality_count(self) -> int:
        if self.context.base:
            return len(self.stages)
        return max(len(self.stages) - 1, 1)

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"probes": self._probe_steps}

    def build_metadata(self, results: StepResults, fields: Mapping[str, Any]) -> CM2NetMetadata:
        base = self.context.base
        base_sensors = base.get_metadata(CM2NetMetadata).sensors if base else []
        return CM2NetMetadata(
            classes=self.context.dataset.classes,
            label_embeddings=self.stages[0].get_label_embeddings(results),
            sensors=base_sensors + [stage.add_statistics(results) for stage in self.stages],
            **fields,
        )

    def get_lineage_fields(self) -> dict[str, object]:
        all_inputs = (stage.inputs for stage in self.stages)
        keys = {
            inputs.sensor: inputs.backbone_step.key
            for inputs in all_inputs
            if inputs.keeps_backbone
        }
        return {"frozen_backbones": keys}

    def list_feature_maps(self) -> dict[str, ScoringStep]:
        maps = {}
        for step in self.scoring_steps:
            sensor = step.branch.sensor
            if sensor in self._baselines:
                maps[f"{sensor}, no prompts"] = self._baselines[sensor]
                maps[f"{sensor}, prompted"] = step
            else:
                maps[sensor] = step
        return maps

    def list_unlabelled_notes(self) -> list[str]:
        notes = (stage.supervision.describe_unlabelled_clips() for stage in self.stages)
        return list(filter(None, notes))

    def list_notes(self, results: StepResults) -> list[str]:
        return self.list_unlabelled_notes()

    def verify_earlier_sensors(
        self, results: StepResults, metadata: ModelMetadata
    ) -> list[dict[str, Any]]:
        assert isinstance(metadata, CM2NetMetadata)
        return [self._verify_sensor(results, metadata, step) for step in self._probe_steps]

    def _verify_sensor(
        self, results: StepResults, metadata: CM2NetMetadata, probe_step: ProbeStep
    ) -> dict[str, Any]:
        source = probe_step.source
        builder = SensorBranchBuilder.from_metadata(metadata, source.sensor)
        expected_sensor = source.get_metadata(results)
        assert (builder.sensor.trunk, builder.sensor.head) == (
            expected_sensor.trunk,
            expected_sensor.head,
        )
        assert builder.label_embeddings == source.get_label_embeddings(results)
        expected = np.array(results[probe_step].scores, np.float32)
        actual = probe_step.compute_scores(results, builder, self.context.weights)
        difference = float(np.abs(actual - expected).max())
        assert difference < _PROBE_TOLERANCE, f"{source.sensor}'s scores changed by {difference}"
        return {"sensor": source.sensor, "clips": len(expected), "difference": difference}
