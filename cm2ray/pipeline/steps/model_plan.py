"""What a method plans for one split of the manifest, from which shared steps build the model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol

from cm2ray.data.task import Targets, Task
from cm2ray.evaluation.scores import SubsetScores
from cm2ray.model.metadata import ModelMetadata
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import StepResults, TrainingStep
from cm2ray.pipeline.steps.scoring import ScoringStep


class Stage(Protocol):
    """One training of the run. ``is_distilled`` says that some of its clips have no label."""

    @property
    def name(self) -> str: ...

    @property
    def training_step(self) -> TrainingStep: ...

    @property
    def is_distilled(self) -> bool: ...

    def find_collapse(self, results: StepResults) -> str:
        """A description, if the trained network predicts one class for its training clips."""


class ModelPlan(ABC):
    """``scoring_steps`` has one step for each sensor that the manifest has, in learning order."""

    # Whether one stage trains all modalities, so that the report shows no before and after.
    trains_jointly: ClassVar[bool] = False

    context: Context
    task: Task
    new_modalities: list[str]
    stages: Sequence[Stage]
    scoring_steps: Sequence[ScoringStep]

    @cached_property
    def targets(self) -> Targets:
        return self.task.read_targets(self.context.dataset.manifest)

    @property
    def frozen_modalities(self) -> list[str]:
        """A subset of only these keeps the base's calibration."""
        return self.context.dataset.base_modalities

    @abstractmethod
    def get_cache_key_inputs(self) -> Mapping[str, object]:
        """What decides the model and its metrics beyond the scores, the labels and the settings."""

    @abstractmethod
    def build_metadata(self, results: StepResults, fields: Mapping[str, Any]) -> ModelMetadata:
        """``fields`` has the values of the fields that ``ModelMetadata`` itself declares."""

    @property
    @abstractmethod
    def added_modality_count(self) -> int:
        """How many of the last modalities the report presents as added to the earlier ones."""

    @abstractmethod
    def list_feature_maps(self) -> Mapping[str, ScoringStep]:
        """By title, the steps whose embeddings the report plots."""

    @abstractmethod
    def list_notes(self, results: StepResults) -> list[str]:
        """Sentences for the report."""

    def describe_model(self, results: StepResults) -> str:
        """A note for the plan's line on the model."""
        return ""

    def get_lineage_fields(self) -> dict[str, object]:
        return {}

    def verify_earlier_sensors(
        self, results: StepResults, metadata: ModelMetadata
    ) -> list[dict[str, Any]]:
        """Evidence for the report that later stages left earlier sensors' predictions unchanged."""
        return []

    def load_scores(self, results: StepResults, as_windows: bool = False) -> SubsetScores:
        clips = self.context.dataset.clips
        return SubsetScores(
            {
                step.branch.sensor: step.load_scores(results, clips, as_windows)
                for step in self.scoring_steps
            }
        )
