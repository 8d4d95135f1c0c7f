"""The plan of a CM3T model: one adapted video network with its side modalities."""

from collections.abc import Mapping
from typing import Any

from cm2ray import storage
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.model.cm3t.metadata import CM3TMetadata
from cm2ray.pipeline.cm3t.adaptation import Adaptation
from cm2ray.pipeline.cm3t.adaptation_inputs import AdaptationInputs
from cm2ray.pipeline.step import StepResults
from cm2ray.pipeline.steps.model_plan import ModelPlan
from cm2ray.pipeline.steps.scoring import ScoringStep


class CM3TPlan(ModelPlan):
    trains_jointly = True

    def __init__(self, inputs: AdaptationInputs) -> None:
        adaptation = Adaptation.from_inputs(inputs)
        self.context = inputs.context
        self.task = inputs.task
        self.new_modalities = adaptation.training_step.new_modalities
        self.stages = [adaptation]
        self.scoring_steps = [adaptation.scoring_step]
        self._inputs = inputs
        self._training_step = adaptation.training_step

    @property
    def added_modality_count(self) -> int:
        return max(len(self._inputs.side_steps), 1)

    def get_cache_key_inputs(self) -> dict[str, object]:
        # The targets, and the flags that some metrics are broken down by, are in these columns.
        columns = [clip.extra for clip in self.context.dataset.clips]
        return {"columns": storage.compute_digest(columns)}

    def build_metadata(self, results: StepResults, fields: Mapping[str, Any]) -> CM3TMetadata:
        return CM3TMetadata(
            task=self.task,
            video=self._inputs.video,
            network=results[self._training_step].network,
            **self._inputs.get_signal(results).get_metadata_fields(),
            **fields,
        )

    def describe_model(self, results: StepResults) -> str:
        result = results[self._training_step]
        fraction = result.parameters / result.backbone_parameters
        return f"{result.parameters:,} trained parameters, {fraction:.1%} of the backbone"

    def list_feature_maps(self) -> dict[str, ScoringStep]:
        return {get_subset_name(self.context.dataset.manifest.modalities): self.scoring_steps[0]}

    def list_notes(self, results: StepResults) -> list[str]:
        notes = [f"{self.describe_model(results)}."]
        for side, step in self._inputs.side_steps.items():
            if results[step].absent:
                notes.append(f"{side}: {results[step].note}.")
        return notes
