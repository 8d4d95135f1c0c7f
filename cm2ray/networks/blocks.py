"""The local and global blocks of UniFormerV2. Attribute names are those of its checkpoints.

Axes: B clips, T frames, N tokens of a frame with the class token first, S packed tokens of a
clip, H heads, D channels of a head, C channels.
"""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.plugins import LayerAdapters
from cm2ray.networks.settings import Architecture
from cm2ray.networks.tokens import TokenLayout

_QUICK_GELU = 1.702


class DropPath(nn.Module):
    """Stochastic depth: drops a residual branch for each clip independently."""

    def __init__(self, drop_probability: float) -> None:
        super().__init__()
        self.drop_probability = drop_probability

    def forward(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_probability):
            return branch
        mask_shape = [len(branch)] + [1] * (branch.ndim - 1)
        return branch * F.dropout(branch.new_ones(mask_shape), self.drop_probability)


class StoredBatchNorm(nn.BatchNorm3d):
    """BatchNorm that uses its stored statistics in training too, and never updates them.

    All workers therefore keep the same buffers, and a clip's output does not depend on its batch.
    """

    def forward(self, volume: Tensor) -> Tensor:
        mean = self.get_buffer("running_mean").to(self.weight.dtype)
        variance = self.get_buffer("running_var").to(self.weight.dtype)
        return F.batch_norm(volume, mean, variance, self.weight, self.bias, eps=self.eps)


class Mlp(nn.Module):
    def __init__(self, width: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.dropout = nn.Dropout(dropout)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # QuickGELU is silu(1.702 x) / 1.702. With both factors inside the matrix products, the
        # widest tensor of the block is traversed once instead of three times.
        rows = tokens.flatten(0, -2)
        hidden = torch.addmm(
            self.c_fc.bias, rows, self.c_fc.weight.T, beta=_QUICK_GELU, alpha=_QUICK_GELU
        )
        hidden = self.dropout(F.silu(hidden))
        rows = torch.addmm(self.c_proj.bias, hidden, self.c_proj.weight.T, alpha=1 / _QUICK_GELU)
        return rows.view(tokens.shape)


class _Attention(nn.Module):
    """The weights of multi-head attention.

    Subclasses omit the key bias. That bias shifts all of a query's logits equally, so its true
    gradient is zero, and Adam would amplify the rounding error in the gradient to full-sized steps.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)


class FrameAttention(_Attention):
    def forward(self, tokens_BSC: Tensor, layout: TokenLayout) -> Tensor:
        width = tokens_BSC.shape[-1]
        query_weight, key_value_weight = self.in_proj_weight.split([width, 2 * width])
        query_bias, _, value_bias = self.in_proj_bias.chunk(3)
        query = F.linear(tokens_BSC, query_weight, query_bias)
        key_value = F.linear(tokens_BSC, key_value_weight, F.pad(value_bias, (width, 0)))
        return self.out_proj(layout.compute_attention(query, key_value, self.heads))


class QueryAttention(_Attention):
    """One query attends to all tokens of a clip.

    The key weights are applied to the query, and the value weights to the weighted mean of the
    tokens. That is the same sum as projecting every token, at a fraction of the cost.
    """

    def forward(self, query_BC: Tensor, tokens_BSC: Tensor) -> Tensor:
        query_weight, key_weight, value_weight = self.in_proj_weight.chunk(3)
        query_bias, _, value_bias = self.in_proj_bias.chunk(3)
        head_shape = (self.heads, -1)
        query_BHD = F.linear(query_BC, query_weight, query_bias).unflatten(1, head_shape)
        query_BHD = query_BHD / math.sqrt(query_BHD.shape[-1])
        probe_BHC = torch.einsum("bhd,hdc->bhc", query_BHD, key_weight.unflatten(0, head_shape))
        mean_BHC = (probe_BHC @ tokens_BSC.mT).softmax(-1) @ tokens_BSC
        value_BHD = torch.einsum("bhc,hdc->bhd", mean_BHC, value_weight.unflatten(0, head_shape))
        return self.out_proj(value_BHD.flatten(1) + value_bias)


def apply_to_patch_volume(layer: nn.Module, dense_BTNC: Tensor) -> Tensor:
    """Apply a 3-D layer to the patch tokens. The output is zero at the class tokens."""
    grid_size = math.isqrt(dense_BTNC.shape[2] - 1)
    volume = rearrange(dense_BTNC[:, :, 1:], "b t (h w) c -> b c t h w", h=grid_size)
    # On CPUs, PyTorch's bf16 gradient of a depthwise convolution is slow, and sometimes wrong.
    with torch.autocast("cpu", enabled=False):
        volume = layer(volume)
    return F.pad(rearrange(volume, "b c t h w -> b t (h w) c"), (0, 0, 1, 0))


def _zero_parameters(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class LocalUnit(nn.Module):
    """LMHRA: mixes each patch with the same patch of the neighboring frames."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        inner_width = architecture.local_width
        self.pos_embed = nn.Sequential(
            StoredBatchNorm(width),
            nn.Conv3d(width, inner_width, 1),
            nn.Conv3d(inner_width, inner_width, (3, 1, 1), padding=(1, 0, 0), groups=inner_width),
            _zero_parameters(nn.Conv3d(inner_width, width, 1)),
        )

    def forward(self, dense_BTNC: Tensor) -> Tensor:
        return apply_to_patch_volume(self.pos_embed, dense_BTNC)


class LocalBlock(nn.Module):
    """CLIP's block on single frames, with up to two local units."""

    def __init__(self, architecture: Architecture, drop_path: float) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(architecture.width)
        self.attn = FrameAttention(architecture.width, architecture.heads)
        self.ln_2 = nn.LayerNorm(architecture.width)
        self.mlp = Mlp(architecture.width)
        self.lmhra1 = LocalUnit(architecture) if architecture.local_units > 0 else None
        self.lmhra2 = LocalUnit(architecture) if architecture.local_units > 1 else None
        self.drop_path = DropPath(drop_path)

    def forward(
        self, tokens_BSC: Tensor, layout: TokenLayout, adapters: LayerAdapters | None = None
    ) -> Tensor:
        if self.lmhra1:
            tokens_BSC = tokens_BSC + self.drop_path(layout.apply_to_dense(self.lmhra1, tokens_BSC))
        normalized = self.ln_1(tokens_BSC)
        tokens_BSC = tokens_BSC + self.drop_path(self.attn(normalized, layout))
        if adapters and adapters.attention:
            tokens_BSC = tokens_BSC + adapters.attention(normalized)
        if self.lmhra2:
            tokens_BSC = tokens_BSC + self.drop_path(layout.apply_to_dense(self.lmhra2, tokens_BSC))
        normalized = self.ln_2(tokens_BSC)
        tokens_BSC = tokens_BSC + self.drop_path(self.mlp(normalized))
        if adapters:
            tokens_BSC = tokens_BSC + adapters.mlp(normalized)
        return tokens_BSC


class GlobalBlock(nn.Module):
    """Updates the clip's query from all tokens of all frames. A new block is the identity."""

    def __init__(self, architecture: Architecture, dropout: float, drop_path: float) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(architecture.width)
        self.ln_3 = nn.LayerNorm(architecture.width)
        self.attn = QueryAttention(architecture.width, architecture.heads)
        self.ln_2 = nn.LayerNorm(architecture.width)
        self.mlp = Mlp(architecture.width, dropout)
        self.drop_path = DropPath(drop_path)
        nn.init.xavier_uniform_(self.mlp.c_fc.weight)
        _zero_parameters(self.attn.out_proj)
        _zero_parameters(self.mlp.c_proj)

    def forward(self, query_BC: Tensor, dense_BTNC: Tensor) -> Tensor:
        tokens = self.ln_3(dense_BTNC.flatten(1, 2))
        query_BC = query_BC + self.drop_path(self.attn(self.ln_1(query_BC), tokens))
        return query_BC + self.drop_path(self.mlp(self.ln_2(query_BC)))
