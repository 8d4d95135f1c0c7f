"""The step that converts a pretrained Video Swin, or initializes one at random."""

from dataclasses import dataclass
from functools import cached_property

import torch

from cm2ray.model.weight_files import WeightFile
from cm2ray.networks import pretrained, pretrained_tensors
from cm2ray.networks.plugin_settings import SwinArchitecture
from cm2ray.networks.swin_weights import SWIN_ANCHOR_KEYS, build_initial_swin_state_dict
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import ComputeStep, StepResult, StepResults


class SwinResult(StepResult):
    architecture: SwinArchitecture
    file: WeightFile


@dataclass(frozen=True, eq=False)
class SwinStep(ComputeStep[SwinResult]):
    kind = "swin"
    version = 1
    result_type = SwinResult

    context: Context

    @property
    def title(self) -> str:
        weights = self.context.settings.backbone.weights
        return self.context.format_title(f"starting weights (Video Swin, {weights})")

    def get_cache_key_inputs(self) -> dict[str, object]:
        settings = self.context.settings.backbone
        uri = self._uri
        weights = self.context.identify_weights(uri) if uri else settings.random_architecture
        return {
            "weights": weights,
            "window": settings.window,
            "inflated_frames": settings.inflated_frames,
            "seed": self._seed,
        }

    def compute_result(self, results: StepResults) -> SwinResult:
        torch.manual_seed(self._seed)
        tensors, note = None, ""
        if self._uri:
            tensors, note = pretrained_tensors.read_network(self._uri, SWIN_ANCHOR_KEYS)
        settings = self.context.settings.backbone
        architecture, state_dict = build_initial_swin_state_dict(tensors, settings)
        file = self.context.weights.save_state_dict("trunk", state_dict)
        return SwinResult(architecture=architecture, file=file, note=note)

    @cached_property
    def _uri(self) -> str | None:
        weights = self.context.settings.backbone.weights
        if weights == "random":
            return None
        return pretrained.locate_weights(weights, pretrained.SAFETENSORS)

    @property
    def _seed(self) -> int:
        return 0 if self._uri else self.context.settings.seed
