"""A trained CM3T network, as a branch to score and as a stage of the run."""

from functools import cached_property

from cm2ray.evaluation.collapse import find_collapse
from cm2ray.evaluation.scores import get_subset_name, list_side_subsets
from cm2ray.model.cm3t.branch import AdaptedBranchBuilder
from cm2ray.pipeline.cm3t.adaptation_inputs import AdaptationInputs
from cm2ray.pipeline.cm3t.training import AdaptationStep
from cm2ray.pipeline.step import Step, StepResults
from cm2ray.pipeline.steps.scoring import ScoringStep, TrainedBranch
from cm2ray.signals.readers import ClipReader, Reader


class Adaptation(TrainedBranch):
    is_distilled = False

    def __init__(self, training_step: AdaptationStep) -> None:
        self.training_step = training_step
        self.context = training_step.context
        self.sensor = training_step.inputs.video
        self.side_names = [step.side for step in training_step.side_steps]
        self.name = get_subset_name(training_step.new_modalities)

    @classmethod
    def from_inputs(cls, inputs: AdaptationInputs) -> Adaptation:
        """With the recipe's own settings, and all side modalities."""
        return cls(AdaptationStep(inputs.context, inputs, list(inputs.side_steps.values())))

    @cached_property
    def scoring_step(self) -> ScoringStep:
        """It scores every clip that has the video, with each subset of the side modalities."""
        indices = self._select_clip_indices()
        subsets = list_side_subsets(self.side_names)
        return ScoringStep(self, self.training_step.description, indices, subsets)

    def plan_split_scoring(self, split: str) -> ScoringStep:
        """A step that scores only ``split``, and only with all side modalities together."""
        clips = self.context.dataset.clips
        indices = [index for index in self._select_clip_indices() if clips[index].split == split]
        return ScoringStep(self, self.training_step.description, indices, [tuple(self.side_names)])

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"stage": self.training_step}

    def get_input_steps(self) -> list[Step]:
        return self.training_step.get_data_dependencies()

    def get_builder(self, results: StepResults) -> AdaptedBranchBuilder:
        return AdaptedBranchBuilder(results[self.training_step].network)

    def get_clip_reader(self, results: StepResults) -> ClipReader:
        return self.training_step.inputs.get_clip_reader(results)

    def get_side_readers(self, results: StepResults) -> dict[str, Reader]:
        return {step.side: step.get_reader(results) for step in self.training_step.side_steps}

    def get_ablation_columns(self, results: StepResults) -> dict[str, object]:
        return {"parameters": results[self.training_step].parameters}

    def find_collapse(self, results: StepResults) -> str:
        """Describe the first head's collapse on the training clips, if all heads collapsed."""
        inputs = self.training_step.inputs
        scores = self.scoring_step.load_full_scores(results, inputs.train_clips)
        targets = inputs.target_values[: len(inputs.train_clips)]
        heads = zip(inputs.task.split_outputs(scores), targets.T, inputs.task.classes, strict=False)
        collapses = [find_collapse(*head) for head in heads]
        return collapses[0] if collapses and all(collapses) else ""

    def _select_clip_indices(self) -> list[int]:
        dataset = self.context.dataset
        refs = dataset.get_refs(dataset.clips, self.sensor)
        return [index for index, ref in enumerate(refs) if ref]
