"""UniFormerV2 (Li et al., 2022).

Axes: B clips, T frames, H and W pixels, N tokens of a frame, S packed tokens of a clip,
K kept patches, C channels.
"""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cm2ray.networks.backbone import Backbone, BackboneOutput
from cm2ray.networks.blocks import GlobalBlock, LocalBlock, apply_to_patch_volume
from cm2ray.networks.plugin_settings import NUM_STAGES, AdapterSettings
from cm2ray.networks.plugins import LayerAdapters
from cm2ray.networks.settings import Architecture, Regularization
from cm2ray.networks.tokens import ChangedLayout, TokenLayout, select_changed_patches


def _compute_linear_ramp(maximum: float, count: int) -> list[float]:
    return [maximum * index / max(count - 1, 1) for index in range(count)]


class UniFormerV2(Backbone):
    supports_compile = True

    def __init__(
        self, architecture: Architecture, regularization: Regularization | None = None
    ) -> None:
        super().__init__()
        regularization = regularization or Regularization()
        self.architecture = architecture
        width = architecture.width
        patch = architecture.patch
        kernel = (3 if architecture.downsample else 1, patch, patch)
        self.conv1 = nn.Conv3d(3, width, kernel, bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width) / width**0.5)
        self.positional_embedding = nn.Parameter(
            torch.randn(1 + architecture.num_patches, width) / width**0.5
        )
        self.ln_pre = nn.LayerNorm(width)
        self.resblocks = nn.ModuleList(
            LocalBlock(architecture, drop_probability)
            for drop_probability in _compute_linear_ramp(
                regularization.local_path, architecture.depth
            )
        )
        self.dpe = nn.ModuleList()
        self.dec = nn.ModuleList()
        for drop_probability in _compute_linear_ramp(
            regularization.global_path, architecture.global_blocks
        ):
            position = nn.Conv3d(width, width, 3, padding=1, groups=width)
            nn.init.zeros_(position.get_parameter("bias"))
            self.dpe.append(position)
            self.dec.append(GlobalBlock(architecture, regularization.global_mlp, drop_probability))
        if architecture.global_blocks:
            self.temporal_cls_token = nn.Parameter(torch.zeros(1, 1, width))
            if architecture.balance:
                self.balance = nn.Parameter(torch.zeros(width))
        self.norm = nn.LayerNorm(width)

    def select_patches(self, frames_BTHWC: Tensor, count: int) -> Tensor:
        return select_changed_patches(frames_BTHWC, self.architecture.patch, count)

    def pool_frames(self, features_BTC: Tensor, frame_tokens_BTS: Tensor) -> Tensor:
        return self.norm(frame_tokens_BTS[..., : self.architecture.width].mean(1))

    def build_adapters(self, settings: AdapterSettings) -> list[LayerAdapters]:
        # Each quarter of the blocks counts as a stage.
        depth = self.architecture.depth
        stages = [index * NUM_STAGES // depth for index in range(depth)]
        return [LayerAdapters(self.architecture.width, stage, settings) for stage in stages]

    def forward(
        self,
        clip_BTHWC: Tensor,
        present_B: Tensor | None = None,
        kept_BTK: Tensor | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> BackboneOutput:
        """Each clip's output is independent of the other rows, so ``present_B`` is unused.

        A frame's two tokens are its final class token, and its mean patch token after three
        quarters of the blocks, where the tokens still encode position well.
        """
        architecture = self.architecture
        patches = self._extract_patches(clip_BTHWC)
        if kept_BTK is None:
            layout = TokenLayout(patches.shape[1], architecture.num_patches)
        else:
            layout = ChangedLayout(kept_BTK, architecture.num_patches)
        tokens = self._embed_patches(patches, layout)
        first_global = architecture.depth - architecture.global_blocks
        query = None
        if architecture.global_blocks:
            query = self.temporal_cls_token[0].expand(tokens.shape[0], -1)
        for index, block in enumerate(self.resblocks):
            tokens = self._run_block(block, tokens, layout, adapters[index] if adapters else None)
            if index == max(architecture.depth * 3 // 4 - 1, 0):
                mean_patches = layout.unpack_tokens(tokens)[:, :, 1:].mean(2)
            if index >= first_global:
                query = self._run_block(
                    self._run_global_block, index - first_global, query, tokens, layout
                )
        class_tokens = layout.unpack_tokens(tokens)[:, :, 0]
        feature = self.norm(self._fuse_features(query, class_tokens.mean(1)))
        return BackboneOutput(feature, torch.cat([class_tokens, mean_patches], -1))

    def _extract_patches(self, clip_BTHWC: Tensor) -> Tensor:
        """The pixels under each position of ``conv1``, as ``(B, T, P, pixels)``."""
        if self.architecture.downsample:
            windows = F.pad(clip_BTHWC, (0, 0, 0, 0, 0, 0, 1, 1)).unfold(1, 3, 2)
        else:
            windows = clip_BTHWC.unsqueeze(-1)
        patch = self.architecture.patch
        return rearrange(windows, "b t (h p) (w q) c k -> b t (h w) (k p q c)", p=patch, q=patch)

    def _embed_patches(self, patches: Tensor, layout: TokenLayout) -> Tensor:
        # A row of zeros replaces each class token, so that only kept patches are projected.
        kernel = rearrange(self.conv1.weight, "o c k p q -> o (k p q c)")
        tokens = F.linear(layout.pack_tokens(F.pad(patches, (0, 0, 1, 0))).to(kernel.dtype), kernel)
        positions = self.positional_embedding
        table = torch.cat([positions[:1] + self.class_embedding, positions[1:]])
        return self.ln_pre(tokens + layout.pack_tokens(table.expand(*patches.shape[:2], -1, -1)))

    def _run_global_block(
        self, index: int, query_BC: Tensor, tokens: Tensor, layout: TokenLayout
    ) -> Tensor:
        dense = layout.unpack_tokens(tokens)
        return self.dec[index](query_BC, dense + apply_to_patch_volume(self.dpe[index], dense))

    def _fuse_features(self, query_BC: Tensor | None, mean_BC: Tensor) -> Tensor:
        if query_BC is None:
            return mean_BC
        if not self.architecture.balance:
            return query_BC
        mean_weight = self.balance.sigmoid()
        return (1 - mean_weight) * query_BC + mean_weight * mean_BC

    def _run_block(self, function: Any, *arguments: object) -> Tensor:
        """Activation checkpointing stores only the input, and reruns the block in backward."""
        if self.activation_checkpointing and self.training:
            return checkpoint(function, *arguments, use_reentrant=False)
        return function(*arguments)
