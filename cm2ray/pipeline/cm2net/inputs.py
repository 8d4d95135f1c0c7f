"""The path from a sensor's stored clips to what its trainable layers take."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch

from cm2ray.model.cm2net.metadata import SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.pipeline.cm2net.feature_networks import FrozenBackboneBuilder, locate_feature_store
from cm2ray.pipeline.cm2net.initial_weights import BackboneResult
from cm2ray.pipeline.cm2net.profile import ProfileStep
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.dataset import join_keys
from cm2ray.pipeline.feature_extraction import ClipView, FeatureExtractor
from cm2ray.pipeline.step import ClipFiles, ComputeStep, Step, StepResult, StepResults
from cm2ray.signals.readers import ClipReader, FeatureStore, Reader
from cm2ray.signals.recordings import ClipRef
from cm2ray.signals.signal import Signal

_STATISTICS_SAMPLE_SIZE = 256


class SensorWeights(Protocol):
    """A sensor whose weights exist once ``weights_step`` has run."""

    sensor: str
    weights_step: Step

    def get_metadata(self, results: StepResults) -> SensorMetadata: ...


class SensorInputs(ABC):
    """If ``is_frozen``, the backbone runs once for each view, and later steps read its features.

    ``source_step`` gives the signal's normalization and the backbone.
    """

    def __init__(self, context: Context, sensor: str, source_step: Step, is_frozen: bool) -> None:
        self.context = context
        self.sensor = sensor
        self.source_step = source_step
        self.is_frozen = is_frozen

    @abstractmethod
    def get_signal(self, results: StepResults) -> Signal: ...

    @abstractmethod
    def get_backbone(self, results: StepResults) -> FrozenBackboneBuilder:
        """The backbone as it is before this run trains the sensor."""

    @cached_property
    def steps(self) -> list[Step]:
        """The steps that the readers need."""
        steps = [self.context.store_steps[self.sensor], self.source_step]
        return [*steps, BackboneFeatureStep(self)] if self.is_frozen else steps

    @cached_property
    def training_refs(self) -> list[ClipRef]:
        return self.context.dataset.select_training_refs(self.sensor)

    @cached_property
    def bf16_keys(self) -> frozenset[str]:
        """The clips that the frozen backbone encodes in bfloat16."""
        return frozenset()

    @property
    def precision_key_inputs(self) -> dict[str, object]:
        """What each step that reads the stored features adds to its cache key."""
        return {"bf16_clips": sorted(self.bf16_keys)} if self.bf16_keys else {}

    def get_clip_reader(self, results: StepResults) -> ClipReader:
        store = self.context.get_clip_store(self.get_signal(results))
        return ClipReader(store, self.context.settings.augment)

    def get_feature_store(self, results: StepResults) -> FeatureStore:
        backbone = self.get_backbone(results)
        reader = self.get_clip_reader(results)
        width = backbone.spec.backbone_width
        store = locate_feature_store(self.context.workspace.cache, backbone, reader, width)
        return replace(store, bf16_keys=self.bf16_keys)

    def get_reader(self, results: StepResults) -> Reader:
        return self.get_feature_store(results) if self.is_frozen else self.get_clip_reader(results)

    def create_extractor(self, results: StepResults) -> FeatureExtractor:
        weights_directory = self.context.workspace.weights_directory
        reader = self.get_clip_reader(results)
        return FeatureExtractor(self.get_backbone(results), reader, weights_directory)


class BaseSensorInputs(SensorInputs):
    """For a base's sensor. Its backbone runs once, for its prompts and its scores together."""

    def __init__(self, context: Context, metadata: SensorMetadata, base_step: Step) -> None:
        super().__init__(context, metadata.name, base_step, context.settings.store_prompts)
        self._metadata = metadata

    def get_signal(self, results: StepResults) -> Signal:
        return self._metadata.signal

    def get_backbone(self, results: StepResults) -> FrozenBackboneBuilder:
        metadata = self._metadata
        head = metadata.head if metadata.encoder.adapters else None
        return FrozenBackboneBuilder(metadata.encoder, metadata.trunk, head)


class NewSensorInputs(SensorInputs):
    """``origin`` is the sensor whose readout, head and adapters this one starts with."""

    def __init__(
        self,
        context: Context,
        sensor: str,
        backbone_step: Step[BackboneResult],
        origin: SensorWeights | None,
    ) -> None:
        encoder = context.settings.encoder
        self.backbone_step = backbone_step
        self.keeps_backbone = encoder.tuning != "full"
        self.adapter_source = origin if context.settings.encoder_adapters else None
        self.profile_step = ProfileStep(context, sensor, backbone_step)
        self.statistics_step = StatisticsStep(self) if encoder.motion_readout else None
        super().__init__(context, sensor, self.profile_step, encoder.tuning == "frozen")

    @cached_property
    def bf16_keys(self) -> frozenset[str]:
        """Only training clips, so that metrics and calibration are those of ``predict``."""
        if not self.is_frozen or self.context.runtime.frozen_precision == "fp32":
            return frozenset()
        return frozenset(ref.key for ref in self.training_refs)

    def get_signal(self, results: StepResults) -> Signal:
        normalization = results[self.profile_step].value_range
        return self.context.get_signal(self.sensor).with_normalization(normalization)

    def get_backbone(self, results: StepResults) -> FrozenBackboneBuilder:
        head = self.adapter_source.get_metadata(results).head if self.adapter_source else None
        spec = results[self.profile_step].spec
        return FrozenBackboneBuilder(spec, results[self.backbone_step].file, head)


@dataclass(frozen=True, eq=False)
class BackboneFeatureStep(ComputeStep[StepResult]):
    """Stores a frozen backbone's output for each view of a training clip, and one of any other."""

    kind = "summaries"
    version = 2

    inputs: SensorInputs

    @property
    def title(self) -> str:
        return self.inputs.context.format_title(f"run the frozen backbone on {self.inputs.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        inputs = self.inputs
        return {
            "name": inputs.sensor,
            "source": inputs.source_step,
            "augment": inputs.context.settings.augment,
            "train": join_keys(inputs.training_refs),
            "clips": join_keys(inputs.context.dataset.distinct_refs[inputs.sensor]),
            **inputs.precision_key_inputs,
        }

    def get_data_dependencies(self) -> list[Step]:
        return [self.inputs.context.store_steps[self.inputs.sensor]]

    def locate_clip_files(self, results: StepResults) -> ClipFiles:
        inputs = self.inputs
        refs = inputs.context.dataset.distinct_refs[inputs.sensor]
        return ClipFiles(inputs.get_feature_store(results).directory, inputs.sensor, refs)

    def compute_result(self, results: StepResults) -> StepResult:
        inputs = self.inputs
        store = inputs.get_feature_store(results)
        training_refs = set(inputs.training_refs)
        views = []
        for ref in inputs.context.dataset.distinct_refs[inputs.sensor]:
            view_count = store.view_count if ref in training_refs else 1
            views += [ClipView(ref, view_index) for view_index in range(view_count)]
        extractor = inputs.create_extractor(results)
        extractor.store_features(inputs.context.runtime, self.title, views, store)
        return StepResult()


class StatisticsResult(StepResult):
    file: WeightFile


@dataclass(frozen=True, eq=False)
class StatisticsStep(ComputeStep[StatisticsResult]):
    """Saves the backbone features of training clips, by which the motion readout standardizes."""

    kind = "statistics"
    version = 1
    result_type = StatisticsResult

    inputs: NewSensorInputs

    @property
    def title(self) -> str:
        return self.inputs.context.format_title(f"readout statistics of {self.inputs.sensor}")

    def get_cache_key_inputs(self) -> dict[str, object]:
        source = self.inputs.adapter_source
        return {
            "profile": self.inputs.profile_step,
            "adapters": source and [source.sensor, source.weights_step],
            "clips": join_keys(self._refs),
            **self.inputs.precision_key_inputs,
        }

    def get_data_dependencies(self) -> list[Step]:
        return self.inputs.steps

    def compute_result(self, results: StepResults) -> StatisticsResult:
        inputs = self.inputs
        if inputs.is_frozen:
            features = np.stack(list(map(inputs.get_feature_store(results).read_view, self._refs)))
        else:
            extractor = inputs.create_extractor(results)
            features = extractor.compute_features(inputs.context.runtime, self.title, self._refs)
        file = inputs.context.weights.save_tensor("summaries", torch.from_numpy(features))
        return StatisticsResult(file=file)

    @property
    def _refs(self) -> list[ClipRef]:
        return self.inputs.training_refs[:_STATISTICS_SAMPLE_SIZE]
