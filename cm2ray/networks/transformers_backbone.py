"""An image or video model of ``transformers`` as a backbone.

Axes: B clips, T frames or tubelets, H and W pixels or the map of tokens, N tokens, C channels.
"""

from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from cm2ray.networks.backbone import Backbone, BackboneOutput
from cm2ray.networks.blocks import StoredBatchNorm
from cm2ray.networks.grid_pooling import pool_to_grid
from cm2ray.networks.plugin_settings import AdapterSettings
from cm2ray.networks.plugins import LayerAdapters
from cm2ray.networks.settings import Regularization, TransformersArchitecture
from cm2ray.networks.transformers_adapters import attach_adapters
from cm2ray.networks.transformers_families import FAMILIES


def parse_config(content: Mapping[str, Any]) -> Any:
    """The configuration object of one of ``FAMILIES``. Its class is one of the library's own."""
    import transformers

    model_class = getattr(transformers, FAMILIES[content["model_type"]].class_name)
    return model_class.config_class.from_dict(dict(content))


def build_vision_model(config: Any) -> Any:
    """The model on the CPU, with uninitialized weights.

    On the meta device it would lose the buffers that are computed and not stored.
    """
    import transformers
    from transformers.initialization import no_init_weights

    model_class = getattr(transformers, FAMILIES[config.model_type].class_name)
    with torch.device("cpu"), no_init_weights():
        return model_class(config)


def remove_pretraining_modules(model: Any) -> None:
    """Leave only trainable parameters that the features depend on, as ZeRO requires."""
    if model.config.model_type == "vjepa2":
        model.predictor = None
    if model.config.model_type == "vit":
        # Checkpoints of classifiers have no weights for the pooler.
        model.pooler = None
    for name, parameter in model.named_parameters():
        if name.endswith("mask_token"):
            parameter.requires_grad_(False)


def _replace_batch_norms(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, StoredBatchNorm(module.num_features, module.eps))


class TransformersBackbone(Backbone):
    def __init__(
        self, architecture: TransformersArchitecture, regularization: Regularization | None = None
    ) -> None:
        """``regularization`` is unused: the model's configuration has its drop probabilities."""
        super().__init__()
        self.architecture = architecture
        self._family = FAMILIES[architecture.config["model_type"]]
        self.model = build_vision_model(parse_config(architecture.config))
        remove_pretraining_modules(self.model)
        _replace_batch_norms(self.model)

    def build_adapters(self, settings: AdapterSettings) -> list[LayerAdapters]:
        """The adapters are attached at once, so ``forward`` does not use its ``adapters``."""
        names = self._family.layer_names
        if names is None:
            return []
        return attach_adapters(self.model, names, self.architecture.width, settings)

    def forward(
        self,
        clip_BTHWC: Tensor,
        present_B: Tensor | None = None,
        kept_BTK: Tensor | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> BackboneOutput:
        """The feature is the mean of the frames' ``pooler_output``, or else of all patch tokens."""
        if self.activation_checkpointing and self.training:
            self._enable_checkpointing()
        clip_count, frame_count, size = clip_BTHWC.shape[:3]
        step_count = frame_count // self.architecture.tubelet
        output = self._run_model(clip_BTHWC.movedim(-1, 2).to(self.model.dtype))
        tokens_BTHWC = self._arrange_tokens(output.last_hidden_state, step_count, size)
        pooled = getattr(output, "pooler_output", None)
        if pooled is None:
            feature = tokens_BTHWC.mean((1, 2, 3))
        else:
            feature = pooled.reshape(clip_count, step_count, self.architecture.width).mean(1)
        grid = pool_to_grid(tokens_BTHWC, self.architecture.grid)
        return BackboneOutput(feature, grid.flatten(2))

    def _enable_checkpointing(self) -> None:
        if (
            self.model.supports_gradient_checkpointing
            and not self.model.is_activation_checkpointing
        ):
            self.model.activation_checkpointing_enable({"use_reentrant": False})

    def _run_model(self, clip_BTCHW: Tensor) -> Any:
        if self.model.config.model_type == "vjepa2":
            return self.model.encoder(clip_BTCHW)
        pixels = clip_BTCHW if self._family.takes_clips else clip_BTCHW.flatten(0, 1)
        if self._family.resizing == "argument":
            return self.model(pixels, interpolate_pos_encoding=True)
        return self.model(pixels)

    def _arrange_tokens(self, hidden_state: Tensor, step_count: int, size: int) -> Tensor:
        """The patch tokens as ``(B, T, H, W, C)``."""
        if self._family.layer_names is None:
            return rearrange(hidden_state, "(b t) c h w -> b t h w c", t=step_count)
        map_size = size // self.model.config.patch_size
        if self._family.takes_clips:
            return hidden_state.unflatten(1, (step_count, map_size, map_size))
        # Class and register tokens come before the patches.
        patches = hidden_state[:, -(map_size**2) :]
        return rearrange(patches, "(b t) (h w) c -> b t h w c", t=step_count, h=map_size)
