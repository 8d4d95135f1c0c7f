"""Video Swin (Liu et al., 2022). Attribute names are those of its official checkpoints.

Axes: B clips, T, H and W frames and pixels or the grid of tokens, G windows, N tokens of a window,
L prefix tokens, C channels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from cm2ray.networks.blocks import DropPath
from cm2ray.networks.plugin_settings import SwinArchitecture, Window
from cm2ray.networks.windows import get_bias_rows, get_windows

PATCH = (2, 4, 4)


class Prefixes(NamedTuple):
    """Concatenated keys and values that every window attends to, in addition to its tokens."""

    key_value_LC: Tensor
    offset: float


class WindowAttention(nn.Module):
    def __init__(self, width: int, heads: int, window: Window, shifted: bool) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.shifted = shifted
        num_offsets = math.prod(2 * size - 1 for size in window)
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(num_offsets, heads))
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens_BTHWC: Tensor, prefixes: Prefixes | None = None) -> Tensor:
        windows = get_windows(tokens_BTHWC, self.window, self.shifted)
        qkv_GBNC = self.qkv(windows.split_tokens(tokens_BTHWC))
        # A shrunken window uses a corner of the full window's index, as the official code does.
        length = qkv_GBNC.shape[2]
        rows = get_bias_rows(self.window, qkv_GBNC.device)[:length, :length]
        bias = self.relative_position_bias_table.T[:, rows]
        parts = [
            self._compute_attention(part.flatten(0, 1), bias + mask, prefixes)
            for part, mask in zip(qkv_GBNC.split(windows.counts), windows.masks, strict=True)
        ]
        attended = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.proj(windows.merge_tokens(attended.unflatten(0, qkv_GBNC.shape[:2])))

    def _compute_attention(self, qkv: Tensor, bias: Tensor, prefixes: Prefixes | None) -> Tensor:
        width = qkv.shape[-1] // 3
        query, key_value = qkv.split([width, 2 * width], -1)
        if prefixes is not None:
            # One softmax over both is prefix tuning's gated addition. The gate has no parameter.
            prefix_key_value = prefixes.key_value_LC.to(qkv.dtype).expand(qkv.shape[0], -1, -1)
            key_value = torch.cat([prefix_key_value, key_value], 1)
            bias = F.pad(bias, (prefix_key_value.shape[1], 0), value=prefixes.offset)
        query = rearrange(query, "g n (h d) -> g h n d", h=self.heads)
        key, value = rearrange(key_value, "g n (k h d) -> k g h n d", k=2, h=self.heads)
        attended = F.scaled_dot_product_attention(query, key, value, bias[None].to(qkv.dtype))
        return rearrange(attended, "g h n d -> g n (h d)")


class _Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class SwinLayer(nn.Module):
    def __init__(self, attention: WindowAttention, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.mlp = _Mlp(width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens)))
        return tokens + self.drop_path(self.mlp(self.norm2(tokens)))


class _PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width)
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens_BTHWC: Tensor) -> Tensor:
        height, width = tokens_BTHWC.shape[2:4]
        if height % 2 or width % 2:
            tokens_BTHWC = F.pad(tokens_BTHWC, (0, 0, 0, width % 2, 0, height % 2))
        tokens = rearrange(tokens_BTHWC, "b t (h p) (w q) c -> b t h w (q p c)", p=2, q=2)
        return self.reduction(self.norm(tokens))


class _PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv3d(3, width, PATCH, PATCH)
        self.norm = nn.LayerNorm(width)

    def forward(self, clip_BTHWC: Tensor) -> Tensor:
        sizes = zip(clip_BTHWC.shape[1:4], PATCH, strict=True)
        pad_t, pad_h, pad_w = (-size % patch_size for size, patch_size in sizes)
        if pad_t or pad_h or pad_w:
            clip_BTHWC = F.pad(clip_BTHWC, (0, 0, 0, pad_w, 0, pad_h, 0, pad_t))
        clip_BCTHW = clip_BTHWC.movedim(-1, 1).to(self.proj.weight.dtype)
        return self.norm(self.proj(clip_BCTHW).movedim(1, -1))


class _Stage(nn.Module):
    def __init__(self, architecture: SwinArchitecture, stage: int, drop_path: float) -> None:
        super().__init__()
        width = architecture.get_stage_width(stage)
        first_layer = sum(architecture.depths[:stage])
        last_layer = max(len(architecture.layers) - 1, 1)
        self.blocks = nn.ModuleList()
        for index in range(architecture.depths[stage]):
            attention = WindowAttention(
                width, architecture.heads[stage], architecture.window, shifted=index % 2 == 1
            )
            drop_probability = drop_path * (first_layer + index) / last_layer
            self.blocks.append(SwinLayer(attention, width, drop_probability))
        self.downsample = _PatchMerging(width) if stage < len(architecture.depths) - 1 else None


# Replaces a layer's ``forward``. The arguments are the layer's index, the layer and the tokens.
RunLayer = Callable[[int, SwinLayer, Tensor], Tensor]


class VideoSwin(nn.Module):
    def __init__(self, architecture: SwinArchitecture, drop_path: float = 0.0) -> None:
        super().__init__()
        self.activation_checkpointing = False
        self.patch_embed = _PatchEmbedding(architecture.width)
        self._stages = [
            _Stage(architecture, stage, drop_path) for stage in range(len(architecture.depths))
        ]
        self.layers = nn.ModuleList(self._stages)
        self.norm = nn.LayerNorm(architecture.feature_width)

    def forward(
        self, clip_BTHWC: Tensor, run_layer: RunLayer = lambda index, layer, tokens: layer(tokens)
    ) -> Tensor:
        """Normalized pixels to the last tokens, ``(B, T / 2, H / 32, W / 32, C)``."""
        return self.compute_stage_outputs(clip_BTHWC, run_layer)[-1]

    def compute_stage_outputs(self, clip_BTHWC: Tensor, run_layer: RunLayer) -> list[Tensor]:
        """Each stage's tokens before they are merged. The last have passed the final norm."""
        tokens = self.patch_embed(clip_BTHWC)
        outputs = []
        index = 0
        for stage in self._stages:
            for layer in stage.blocks:
                assert isinstance(layer, SwinLayer)
                if self.activation_checkpointing and self.training:
                    tokens = checkpoint(run_layer, index, layer, tokens, use_reentrant=False)
                else:
                    tokens = run_layer(index, layer, tokens)
                index += 1
            if stage.downsample:
                outputs.append(tokens)
                tokens = stage.downsample(tokens)
        return [*outputs, self.norm(tokens)]
