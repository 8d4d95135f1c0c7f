"""A sensor whose weights are final, and the steps that run it: for prompts, and as a probe."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cm2ray.data.rows import Clip
from cm2ray.model.cm2net.branch import SensorBranchBuilder
from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore
from cm2ray.pipeline.base import Base
from cm2ray.pipeline.cm2net.feature_networks import SensorFeatureBuilder, locate_feature_store
from cm2ray.pipeline.cm2net.initial_weights import PretrainedBackboneStep
from cm2ray.pipeline.cm2net.inputs import BaseSensorInputs, SensorInputs
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.feature_extraction import ClipView, FeatureExtractor
from cm2ray.pipeline.idle_clips import get_live_refs
from cm2ray.pipeline.step import ClipFiles, ComputeStep, Step, StepResult, StepResults
from cm2ray.pipeline.steps.base_copy import BaseCopyStep
from cm2ray.pipeline.steps.scoring import ScoringStep, TrainedBranch
from cm2ray.signals.readers import ClipReader, FeatureStore, Reader
from cm2ray.signals.recordings import ClipRef

_PROBE_CLIP_COUNT = 3


class TrainedSensor(TrainedBranch):
    """A sensor of the base, or one that this run trains. ``weights_step`` gives its weights."""

    def __init__(self, inputs: SensorInputs, weights_step: Step) -> None:
        self.context = inputs.context
        self.sensor = inputs.sensor
        self.inputs = inputs
        self.weights_step = weights_step

    @abstractmethod
    def get_metadata(self, results: StepResults) -> SensorMetadata: ...

    @abstractmethod
    def get_label_embeddings(self, results: StepResults) -> WeightFile: ...

    @abstractmethod
    def get_design(self) -> Mapping[str, object]:
        """The settings that another sensor must share to start from this one's weights."""

    @abstractmethod
    def uses_backbone(self, step: PretrainedBackboneStep) -> bool:
        """Whether this sensor's backbone is the one that ``step`` gives, unchanged."""

    @property
    def original_weights(self) -> WeightStore:
        """Where this sensor's files were first written."""
        return self.context.weights

    @cached_property
    def scoring_step(self) -> ScoringStep:
        """It scores each distinct clip once."""
        dataset = self.context.dataset
        refs = dataset.get_refs(dataset.clips, self.sensor)
        indices_by_ref = {ref: index for index, ref in enumerate(refs)}
        clip_indices = [indices_by_ref[ref] for ref in dataset.distinct_refs[self.sensor]]
        return ScoringStep(self, self.sensor, clip_indices)

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"name": self.sensor, "stage": self.weights_step, "frozen": self.inputs.is_frozen}

    def get_input_steps(self) -> list[Step]:
        return self.inputs.steps

    def get_builder(self, results: StepResults) -> SensorBranchBuilder:
        labels = self.get_label_embeddings(results)
        classes = self.context.dataset.classes
        with_backbone = not self.inputs.is_frozen
        return SensorBranchBuilder(self.get_metadata(results), labels, classes, with_backbone)

    def get_clip_reader(self, results: StepResults) -> ClipReader:
        return self.inputs.get_clip_reader(results)

    def get_input_reader(self, results: StepResults) -> Reader:
        return self.inputs.get_reader(results)

    def get_prompt_builder(self, results: StepResults) -> SensorFeatureBuilder:
        return SensorFeatureBuilder(self.get_metadata(results), not self.inputs.is_frozen)

    def get_prompt_store(self, results: StepResults) -> FeatureStore:
        builder = self.get_prompt_builder(results)
        reader = self.get_clip_reader(results)
        width = builder.sensor.encoder.feature_width
        return locate_feature_store(self.context.workspace.cache, builder, reader, width)

    def get_live_refs(self, results: StepResults, clips: Sequence[Clip]) -> list[ClipRef | None]:
        return get_live_refs(self.context, self.sensor, clips, results)


class BaseSensor(TrainedSensor):
    def __init__(self, context: Context, sensor: str, base: Base) -> None:
        self._base_uri = base.uri
        self._model = base.get_metadata(CM2NetMetadata)
        self._metadata = self._model.get_sensor(sensor)
        base_step = BaseCopyStep(context, base)
        super().__init__(BaseSensorInputs(context, self._metadata, base_step), base_step)

    @property
    def original_weights(self) -> WeightStore:
        return WeightStore(self._base_uri)

    def get_metadata(self, results: StepResults) -> SensorMetadata:
        return self._metadata

    def get_label_embeddings(self, results: StepResults) -> WeightFile:
        return self._model.label_embeddings

    def get_design(self) -> dict[str, object]:
        encoder, clip = self._metadata.encoder, self._metadata.clip
        return {
            "encoder.type": encoder.architecture.type,
            "encoder.motion_readout": encoder.motion_readout,
            "adapters": encoder.adapters,
            "clip.frames": clip and clip.frames,
            "clip.size": clip and clip.size,
        }

    def uses_backbone(self, step: PretrainedBackboneStep) -> bool:
        backbone = self.context.graph.run_while_planning(step)
        if backbone.architecture != self._metadata.encoder.architecture:
            return False
        return backbone.file.sha256 == self._metadata.trunk.sha256


@dataclass(frozen=True, eq=False)
class PromptStep(ComputeStep[StepResult]):
    """Stores a sensor's feature for each view of ``refs``, so that training need not run it."""

    kind = "prompts"
    version = 2

    source: TrainedSensor
    refs: Sequence[ClipRef]

    @property
    def title(self) -> str:
        return self.source.context.format_title(f"store the features of {self.source.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "source": self.source.get_cache_key_inputs(),
            "clips": join_keys(self.refs),
            "augment": self.source.context.settings.augment,
        }

    def get_data_dependencies(self) -> list[Step]:
        return self.source.get_input_steps()

    def locate_clip_files(self, results: StepResults) -> ClipFiles:
        store = self.source.get_prompt_store(results)
        return ClipFiles(store.directory, self.source.sensor, self.refs)

    def compute_result(self, results: StepResults) -> StepResult:
        source = self.source
        store = source.get_prompt_store(results)
        views = [ClipView(ref, index) for ref in self.refs for index in range(store.view_count)]
        extractor = FeatureExtractor(
            source.get_prompt_builder(results),
            source.get_input_reader(results),
            source.context.workspace.weights_directory,
        )
        extractor.store_features(source.context.runtime, self.title, views, store)
        return StepResult()


class ProbeResult(StepResult):
    scores: list[list[float]]


@dataclass(frozen=True, eq=False)
class ProbeStep(ComputeStep[ProbeResult]):
    """Records a few of a sensor's scores, to compare the final model with."""

    kind = "probe"
    version = 2
    result_type = ProbeResult

    source: TrainedSensor

    @property
    def title(self) -> str:
        return self.source.context.format_title(f"note what {self.source.sensor} predicts")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {"source": self.source.get_cache_key_inputs(), "clips": join_keys(self._refs)}

    def get_data_dependencies(self) -> list[Step]:
        return self.source.get_input_steps()

    def compute_result(self, results: StepResults) -> ProbeResult:
        source = self.source
        labels = source.get_label_embeddings(results)
        classes = source.context.dataset.classes
        builder = SensorBranchBuilder(source.get_metadata(results), labels, classes)
        scores = self.compute_scores(results, builder, source.original_weights)
        return ProbeResult(scores=scores.tolist())

    def compute_scores(
        self, results: StepResults, builder: SensorBranchBuilder, weights: WeightStore
    ) -> np.ndarray:
        """The scores that ``builder``'s files give for the probe's clips, from the frames."""
        reader = self.source.get_clip_reader(results)
        inputs = np.stack(list(map(reader.read_view, self._refs)))
        return builder.build_branch(weights, "cpu").compute_scores(inputs, {}, [()]).scores[:, 0]

    @property
    def _refs(self) -> list[ClipRef]:
        return self.source.context.dataset.distinct_refs[self.source.sensor][:_PROBE_CLIP_COUNT]
