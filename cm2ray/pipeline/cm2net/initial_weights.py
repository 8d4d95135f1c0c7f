"""The steps that a run starts from: the labels' text features and a pretrained backbone."""

from dataclasses import dataclass
from functools import cached_property

import torch

from cm2ray.model.cm2net.metadata import CM2NetMetadata, SensorMetadata
from cm2ray.model.weight_files import WeightFile, copy_weights
from cm2ray.networks import hub, pretrained, pretrained_tensors
from cm2ray.networks.clip_config import validate_clip_config
from cm2ray.networks.convert import build_initial_state_dict
from cm2ray.networks.registry import BACKBONES
from cm2ray.networks.settings import AnyArchitecture
from cm2ray.networks.transformers_loading import load_transformers_backbone
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, StepResult, StepResults


class TextResult(StepResult):
    labels: WeightFile


@dataclass(frozen=True, eq=False)
class TextStep(ComputeStep[TextResult]):
    kind = "text"
    version = 3
    result_type = TextResult

    context: Context

    @property
    def title(self) -> str:
        return self.context.format_title(f"encode {len(self._sentences)} labels")

    def get_cache_key_inputs(self) -> dict[str, object]:
        return {
            "sentences": self._sentences,
            "weights": self.context.identify_weights(self._uri),
            "config": self.context.identify_config_files(self._uri),
        }

    def compute_result(self, results: StepResults) -> TextResult:
        from cm2ray.networks.text import encode_sentences

        features, note = encode_sentences(self._sentences, self._uri)
        return TextResult(labels=self.context.weights.save_tensor("text", features), note=note)

    @property
    def _sentences(self) -> list[str]:
        return list(map(self.context.settings.text.build_sentence, self.context.dataset.classes))

    @cached_property
    def _uri(self) -> str:
        return pretrained.locate_weights(self.context.settings.text.weights)


class BackboneResult(StepResult):
    architecture: AnyArchitecture
    file: WeightFile


@dataclass(frozen=True, eq=False)
class PretrainedBackboneStep(ComputeStep[BackboneResult]):
    kind = "backbone"
    version = 2
    result_type = BackboneResult

    context: Context

    @property
    def title(self) -> str:
        encoder = self.context.settings.encoder
        return self.context.format_title(f"starting weights ({encoder.type}, {encoder.weights})")

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings = self.context.settings
        return {
            "type": settings.encoder.type,
            "weights": self._uri and self.context.identify_weights(self._uri),
            "sizes": settings.encoder.sizes,
            "frozen": settings.encoder.tuning != "full",
            "size": settings.clip.size,
            "seed": self._seed,
            **self._describe_transformers_model(),
        }

    def compute_result(self, results: StepResults) -> BackboneResult:
        context = self.context
        sensor = self._find_base_sensor()
        if sensor and context.base:
            copy_weights([sensor.trunk], context.base.uri, context.workspace.weights_directory)
            architecture = sensor.encoder.architecture
            note = "taken from the base"
            return BackboneResult(architecture=architecture, file=sensor.trunk, note=note)
        if context.settings.encoder.type == "transformers":
            return self._convert_transformers_model()
        torch.manual_seed(self._seed)
        tensors, note = None, ""
        if self._uri:
            anchor_keys = BACKBONES[context.settings.encoder.type].anchor_keys
            tensors, note = pretrained_tensors.read_network(self._uri, anchor_keys)
        architecture, state_dict = build_initial_state_dict(
            tensors, context.settings.encoder, context.settings.clip.size
        )
        file = context.weights.save_state_dict("trunk", state_dict)
        return BackboneResult(architecture=architecture, file=file, note=note)

    @cached_property
    def _uri(self) -> str | None:
        encoder = self.context.settings.encoder
        if encoder.weights == "random":
            return None
        if encoder.type == "transformers":
            return pretrained.locate_weights(encoder.weights, pretrained.SAFETENSORS)
        uri = pretrained.locate_weights(encoder.weights)
        if encoder.type == "uniformerv2":
            validate_clip_config(uri, encoder)
        return uri

    @property
    def _seed(self) -> int:
        """Pretrained weights leave little to chance, so runs with any seed share one backbone."""
        return 0 if self._uri else self.context.settings.seed

    def _convert_transformers_model(self) -> BackboneResult:
        encoder, clip = self.context.settings.encoder, self.context.settings.clip
        backbone = load_transformers_backbone(encoder, clip.size, clip.frames)
        file = self.context.weights.save_state_dict("trunk", backbone.state_dict)
        return BackboneResult(architecture=backbone.architecture, file=file, note=backbone.note)

    def _describe_transformers_model(self) -> dict[str, object]:
        encoder = self.context.settings.encoder
        if encoder.type != "transformers" or not self._uri:
            return {}
        return {"config": self.context.identify_config_files(self._uri), "grid": encoder.grid}

    def _find_base_sensor(self) -> SensorMetadata | None:
        """A sensor of the base whose backbone still is what this step gave."""
        # The key holds only a local file's path and metadata, so its weights must be compared.
        is_local = self._uri is not None and not hub.is_on_hub(self._uri)
        if is_local or not self.context.base:
            return None
        metadata = self.context.base.get_metadata(CM2NetMetadata)
        for entry in metadata.lineage:
            for name, key in entry.get("frozen_backbones", {}).items():
                if key == self.key:
                    return metadata.get_sensor(name)
        return None
