"""Cross-attention adapters, through which a side modality reaches the video's tokens.

Axes: B clips, G windows, N tokens of a window, S steps of the side modality, A attention heads,
D channels of a head, M random features, C and F channels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.plugin_settings import AdapterSettings, SideSpec, Window
from cm2ray.networks.plugins import Adapter, build_zero_linear
from cm2ray.networks.windows import get_windows

_CONTEXT_STEPS = 16
_CONTEXT_WIDTH = 256
_HEAD_WIDTH = 32
_EPSILON = 1e-6
_MAX_DEVIATIONS = 8
_MASKED = -1e4


class SideEncoder(nn.Module):
    """Features ``(B, steps, F)`` to the context ``(B, 16, 256)`` that all layers share."""

    def __init__(self, spec: SideSpec) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(spec.steps, spec.width))
        self.std = nn.Buffer(torch.ones(spec.width))
        self.conv = nn.Conv1d(spec.width, _CONTEXT_WIDTH, 3, padding=1)

    def fit_standardization(self, features_BSF: Tensor) -> None:
        """Each step has a separate mean, since much of a speech model's output encodes time."""
        self.mean.copy_(features_BSF.mean(0))
        deviation = (features_BSF - self.mean).square().mean((0, 1)).sqrt()
        self.std.copy_(torch.where(deviation > _EPSILON, deviation, 1))

    def forward(self, features_BSF: Tensor) -> Tensor:
        # A feature that hardly varied in training must not dominate when it varies later.
        features = ((features_BSF - self.mean) / self.std).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        features = features.to(self.conv.weight.dtype)
        return F.adaptive_avg_pool1d(F.gelu(self.conv(features.mT)), _CONTEXT_STEPS).mT


def draw_random_features(count: int, width: int) -> Tensor:
    """FAVOR+'s projection: Gaussian rows, orthogonal within each block of ``width``."""
    num_blocks = math.ceil(count / width)
    blocks = [nn.init.orthogonal_(torch.empty(width, width)) for _ in range(num_blocks)]
    return torch.cat(blocks)[:count] * torch.randn(count, width).norm(dim=1, keepdim=True)


def compute_performer_attention(
    query_GBAND: Tensor,
    key_BAND: Tensor,
    value_GBAND: Tensor,
    valid_GN: Tensor,
    features_MD: Tensor,
) -> Tensor:
    """Softmax attention approximated by positive random features (Choromanski et al., 2021)."""

    def map_features(rows: Tensor, axes: tuple[int, ...]) -> Tensor:
        rows = rows.float() * rows.shape[-1] ** -0.25
        exponents = rows @ features_MD.float().T - rows.square().sum(-1, keepdim=True) / 2
        return (exponents - exponents.detach().amax(axes, keepdim=True)).exp() + _EPSILON

    with torch.autocast(key_BAND.device.type, enabled=False):
        # A column of ones gives the denominator, and the mask keeps padding out of both.
        values = F.pad(value_GBAND.float(), (0, 1), value=1) * valid_GN[:, None, None, :, None]
        key_value_sums = torch.einsum("banm,gband->gbamd", map_features(key_BAND, (-2, -1)), values)
        attended = map_features(query_GBAND, (-1,)) @ key_value_sums
        return (attended[..., :-1] / attended[..., -1:]).to(value_GBAND.dtype)


class Contribution(NamedTuple):
    """What a side modality adds to each token, and the logit of its weight in the fusion."""

    tokens: Tensor
    logits: Tensor


class CrossAttention(nn.Module):
    """The side modality supplies the keys, which weight the video's values within a window.

    In ``late`` fusion the side modality supplies the values too. The first modality of a layer is
    not ``gated``. Later modalities' logits are relative to the first, so adding a modality leaves
    the earlier ones unchanged.
    """

    def __init__(self, width: int, window: Window, spec: SideSpec, late: bool, gated: bool) -> None:
        super().__init__()
        inner_width = max(width // 4, 1)
        bottleneck_width = max(width // 16, 1)
        self.window = window
        self.late = late
        self.heads = math.gcd(inner_width, max(inner_width // _HEAD_WIDTH, 1))
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, inner_width)
        self.key = nn.Linear(_CONTEXT_WIDTH, inner_width, bias=False)
        self.value = nn.Linear(_CONTEXT_WIDTH if late else width, inner_width)
        self.output = build_zero_linear(inner_width, width)
        self.scale = nn.Parameter(torch.ones(1))
        self.approximate = spec.kernel == "performer" and not late
        if not late:
            # A key for each position in a window. Identical keys would give uniform attention.
            self.spread = nn.Parameter(torch.randn(*window, _CONTEXT_STEPS) / _CONTEXT_STEPS**0.5)
        if self.approximate:
            head_width = inner_width // self.heads
            num_features = max(int(head_width * math.log(head_width)), 4)
            self.features = nn.Buffer(draw_random_features(num_features, head_width))
        self.adapter = (
            Adapter(width, bottleneck_width, AdapterSettings(heads=1)) if spec.carried else None
        )
        self.gate = _Gate(width, bottleneck_width) if gated else None

    def forward(self, tokens_BTHWC: Tensor, context_BSC: Tensor) -> Contribution:
        attend = self._attend_to_side if self.late else self._attend_within_windows
        update = self.output(self.scale * attend(self.norm(tokens_BTHWC), context_BSC))
        if self.adapter:
            update = update + self.adapter(update)
        logits = self.gate(tokens_BTHWC, update) if self.gate else torch.zeros_like(update[..., :1])
        return Contribution(update, logits)

    def _split_heads(self, rows: Tensor) -> Tensor:
        return rearrange(rows, "... n (a d) -> ... a n d", a=self.heads)

    def _attend_to_side(self, tokens_BTHWC: Tensor, context_BSC: Tensor) -> Tensor:
        query = self.query(tokens_BTHWC)
        rows = query.flatten(1, 3)
        key = self.key(context_BSC)
        value = self.value(context_BSC)
        query_BAND, key, value = map(self._split_heads, (rows, key, value))
        attended = F.scaled_dot_product_attention(query_BAND, key, value)
        return rearrange(attended, "b a n d -> b n (a d)").reshape(query.shape)

    def _attend_within_windows(self, tokens_BTHWC: Tensor, context_BSC: Tensor) -> Tensor:
        windows = get_windows(tokens_BTHWC, self.window)
        query = self._split_heads(windows.split_tokens(self.query(tokens_BTHWC)))
        value = self._split_heads(windows.split_tokens(self.value(tokens_BTHWC)))
        frames, height, width = windows.size
        spread_NS = self.spread[:frames, :height, :width].flatten(0, 2)
        key = self._split_heads(spread_NS @ self.key(context_BSC))
        if self.approximate:
            attended = compute_performer_attention(
                query, key, value, windows.valid_GN, self.features
            )
        else:
            valid = windows.valid_GN[:, None, None, None]
            attended = F.scaled_dot_product_attention(query, key.expand_as(query), value, valid)
        return windows.merge_tokens(rearrange(attended, "g b a n d -> g b n (a d)"))


class _Gate(nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, inner_width, bias=False)
        self.key = nn.Linear(width, inner_width, bias=False)
        nn.init.zeros_(self.query.weight)

    def forward(self, tokens: Tensor, update: Tensor) -> Tensor:
        query = self.query(F.layer_norm(tokens, tokens.shape[-1:]))
        return (query * self.key(update)).sum(-1, keepdim=True) / math.sqrt(query.shape[-1])


def fuse_contributions(contributions: Sequence[Contribution], present: Sequence[Tensor]) -> Tensor:
    """Weight by a softmax over each clip's present modalities. A clip with none gets 0."""
    masks = torch.stack(list(present))[:, :, None, None, None, None]
    logits = torch.stack([contribution.logits.float() for contribution in contributions])
    weights = logits.masked_fill(~masks, _MASKED).softmax(0) * masks
    terms = [
        weight.to(contribution.tokens.dtype) * contribution.tokens
        for weight, contribution in zip(weights, contributions, strict=True)
    ]
    return sum(terms[1:], terms[0])
