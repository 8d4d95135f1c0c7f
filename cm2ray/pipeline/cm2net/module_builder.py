"""How a worker builds one CM²-Net stage from stored weights, and what is kept of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cm2ray.model.cm2net.branch import load_sensor
from cm2ray.model.cm2net.metadata import SensorMetadata
from cm2ray.model.weight_files import WeightFile
from cm2ray.model.weights import WeightStore
from cm2ray.networks.sensor import Sensor, build_trunk
from cm2ray.networks.settings import EncoderSpec, Regularization
from cm2ray.signals.signal import Signal
from cm2ray.training.cm2net import FixedLabels, LearnedLabels, Prompt, Stage
from cm2ray.training.loss_settings import Objective


@dataclass(frozen=True)
class PromptSource:
    """An earlier sensor. If ``runs_each_step``, its features are not read from a store."""

    sensor: SensorMetadata
    runs_each_step: bool
    with_backbone: bool


@dataclass(frozen=True)
class SensorModuleBuilder:
    """``labels`` holds text features if ``learns_labels``, and otherwise the fixed embeddings.

    ``head`` is an earlier sensor's, to start from. ``statistics`` are backbone features of training
    clips, by which the motion readout standardizes.
    """

    name: str
    signal: Signal
    spec: EncoderSpec
    backbone: WeightFile
    runs_backbone: bool
    head: WeightFile | None
    statistics: WeightFile | None
    labels: WeightFile
    learns_labels: bool
    centers_text: bool
    prompt_sources: tuple[PromptSource, ...]
    objective: Objective
    regularization: Regularization
    activation_checkpointing: bool
    seed: int

    def build_module(self, weights: WeightStore) -> Stage:
        torch.manual_seed(self.seed)
        sensor = self._build_sensor(weights)
        label_tensor = weights.load_tensor(self.labels)
        labels: LearnedLabels | FixedLabels
        if self.learns_labels:
            labels = LearnedLabels(label_tensor, self.spec.embedding_width, self.centers_text)
        else:
            labels = FixedLabels(label_tensor)
        return Stage(sensor, labels, self._build_prompts(weights), self.objective)

    @torch.no_grad()
    def export_weights(self, trained: dict[str, Tensor], weights: WeightStore) -> dict[str, Any]:
        """The prompts' mappings and the text head are dropped, since prediction needs neither."""
        stage = self.build_module(weights).eval()
        stage.load_state_dict(stage.state_dict() | trained)
        backbone_file = self.backbone
        if stage.sensor.trunk and not self.spec.adapters:
            state_dict = stage.sensor.trunk.backbone.state_dict()
            backbone_file = weights.save_state_dict("trunk", state_dict)
        sensor = SensorMetadata(
            name=self.name,
            encoder=self.spec,
            trunk=backbone_file,
            head=weights.save_state_dict("head", stage.sensor.get_head_weights()),
            **self.signal.get_metadata_fields(),
        )
        labels = (
            weights.save_tensor("labels", stage.labels()) if self.learns_labels else self.labels
        )
        return {"sensor": sensor.model_dump(mode="json"), "labels": labels.model_dump()}

    def _build_sensor(self, weights: WeightStore) -> Sensor:
        backbone = None
        if self.runs_backbone:
            # An earlier sensor may hold the same file's tensors, which must stay unchanged.
            tensors = weights.load_state_dict(self.backbone)
            copies = {name: tensor.clone() for name, tensor in tensors.items()}
            backbone = build_trunk(self.spec, copies, self.regularization)
            backbone.backbone.activation_checkpointing = self.activation_checkpointing
        sensor = Sensor(self.spec, backbone, self.regularization.readout)
        if self.head:
            sensor.load_head_weights(weights.load_state_dict(self.head))
        if sensor.readout and self.statistics:
            sensor.readout.fit_standardization(weights.load_tensor(self.statistics))
        return sensor

    def _build_prompts(self, weights: WeightStore) -> list[Prompt]:
        widths = [source.sensor.encoder.feature_width for source in self.prompt_sources]
        prompts = [Prompt(width, self.spec.feature_width) for width in widths]
        # These come last, so that the random initialization is the same with stored prompts.
        for prompt, source in zip(prompts, self.prompt_sources, strict=True):
            if source.runs_each_step:
                prompt.earlier = load_sensor(source.sensor, weights, source.with_backbone)
        return prompts
