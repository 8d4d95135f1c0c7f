"""CM3T: a Video Swin with plug-ins in its layers, side modalities and a linear head."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cm2ray.networks.cross import CrossAttention, SideEncoder, fuse_contributions
from cm2ray.networks.motion_head import MotionHead
from cm2ray.networks.plugin_settings import AdaptedSpec, SideSpec, SwinArchitecture
from cm2ray.networks.plugins import LayerAdapters, Prefix
from cm2ray.networks.swin import Prefixes, SwinLayer, VideoSwin

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class PixelNormalization(nn.Module):
    """uint8 RGB, with the channels last, to ImageNet's normalization."""

    def __init__(self) -> None:
        super().__init__()
        mean = torch.tensor(_IMAGENET_MEAN)
        std = torch.tensor(_IMAGENET_STD)
        self.scale = nn.Buffer(1 / (255 * std), persistent=False)
        self.shift = nn.Buffer(-mean / std, persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return torch.addcmul(self.shift, frames.to(self.scale.dtype), self.scale)


class SideInput(NamedTuple):
    """A side modality's features ``(B, steps, F)``, and a mask of the clips that have them."""

    features: Tensor
    present: Tensor


class VideoPlugins(nn.Module):
    """The modules that train on the video alone: each layer's adapters and prefix, and the head."""

    def __init__(self, spec: AdaptedSpec) -> None:
        super().__init__()
        architecture = spec.architecture
        self.adapters = nn.ModuleList()
        self.prefixes = nn.ModuleList()
        for layer in architecture.layers:
            width = architecture.get_stage_width(layer.stage)
            if spec.adapters:
                self.adapters.append(LayerAdapters(width, layer.stage, spec.adapters))
            if spec.prefix and spec.prefix.length:
                self.prefixes.append(Prefix(width, spec.prefix))
        self.head = nn.Linear(architecture.feature_width, spec.num_outputs)
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.motion_head = None
        if spec.motion_head:
            self.motion_head = MotionHead(architecture, spec.motion_head, spec.num_outputs)


class SidePlugins(nn.Module):
    """The modules of one side modality. ``occupied_layers`` already hold an earlier modality."""

    def __init__(
        self, architecture: SwinArchitecture, spec: SideSpec, occupied_layers: set[int]
    ) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = SideEncoder(spec)
        self.layers = nn.ModuleDict()
        for index in spec.get_layer_indices(architecture):
            width = architecture.get_stage_width(architecture.layers[index].stage)
            late = spec.late_fusion and index == len(architecture.layers) - 1
            self.layers[str(index)] = CrossAttention(
                width, architecture.window, spec, late, gated=index in occupied_layers
            )


class _EncodedSide(NamedTuple):
    plugins: SidePlugins
    context: Tensor
    present: Tensor


class AdaptedSwin(nn.Module):
    compilable = True

    def __init__(
        self,
        spec: AdaptedSpec,
        sides: Sequence[SideSpec],
        backbone_weights: Mapping[str, Tensor],
        drop_path: float = 0.0,
        head_dropout: float = 0.0,
    ) -> None:
        """The frozen backbone uses the tensors of ``backbone_weights`` without copying them."""
        super().__init__()
        self.spec = spec
        self.pixels = PixelNormalization()
        self.dropout = nn.Dropout(head_dropout)
        with torch.device("meta"):
            self.trunk = VideoSwin(spec.architecture, drop_path)
        self.trunk.load_state_dict(backbone_weights, assign=True)
        self.trunk.requires_grad_(False)
        self.video = VideoPlugins(spec)
        self.sides: list[SidePlugins] = []
        occupied_layers: set[int] = set()
        for side_spec in sides:
            self.sides.append(SidePlugins(spec.architecture, side_spec, occupied_layers))
            occupied_layers.update(side_spec.get_layer_indices(spec.architecture))
        self.side_plugins = nn.ModuleList(self.sides)

    def forward(
        self, frames_BTHWC: Tensor, sides: Sequence[SideInput | None] = ()
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the pooled feature of uint8 clips. ``None`` omits a side modality."""
        encoded_sides = [
            _EncodedSide(plugins, plugins.encoder(side_input.features), side_input.present)
            for plugins, side_input in zip(self.sides, sides, strict=False)
            if side_input is not None
        ]
        run_layer = partial(self._run_layer, encoded_sides)
        stage_outputs = self.trunk.compute_stage_outputs(self.pixels(frames_BTHWC), run_layer)
        feature = stage_outputs[-1].mean((1, 2, 3))
        outputs = self.video.head(self.dropout(feature))
        if self.video.motion_head:
            outputs = outputs + self.video.motion_head(stage_outputs)
        return outputs, feature

    def _run_layer(
        self, sides: Sequence[_EncodedSide], index: int, layer: SwinLayer, tokens: Tensor
    ) -> Tensor:
        adapters = self.video.adapters[index] if self.video.adapters else None
        assert adapters is None or isinstance(adapters, LayerAdapters)
        prefixes = None
        if self.video.prefixes and self.spec.prefix:
            prefixes = Prefixes(self.video.prefixes[index](), self.spec.prefix.offset)

        normalized = layer.norm1(tokens)
        tokens = unadapted = tokens + layer.drop_path(layer.attn(normalized, prefixes))
        if adapters and adapters.attention:
            tokens = tokens + adapters.attention(normalized)
        tokens = _apply_cross_attention(sides, index, tokens, unadapted, late=False)

        normalized = layer.norm2(tokens)
        tokens = unadapted = tokens + layer.drop_path(layer.mlp(normalized))
        if adapters:
            tokens = tokens + adapters.mlp(normalized)
        return _apply_cross_attention(sides, index, tokens, unadapted, late=True)


def _apply_cross_attention(
    sides: Sequence[_EncodedSide], layer_index: int, tokens: Tensor, unadapted: Tensor, late: bool
) -> Tensor:
    """Add the contributions of the side modalities with a module at this point of the layer."""
    key = str(layer_index)
    contributions = []
    present_masks = []
    for side in sides:
        if key in side.plugins.layers and side.plugins.layers[key].late == late:
            # Carried modules were trained with other adapters, so they read the backbone's output.
            inputs = unadapted if side.plugins.spec.carried else tokens
            contributions.append(side.plugins.layers[key](inputs, side.context))
            present_masks.append(side.present)
    if not contributions:
        return tokens
    return tokens + fuse_contributions(contributions, present_masks)
