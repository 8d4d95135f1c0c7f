"""The baseline: CM²-Net as the paper trains it, in plain PyTorch with fused attention.

It runs all tokens, and the earlier encoders at every step. Its weights have the names of ours, so a
test can show that both compute the same feature.
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

# Frozen layers would otherwise take a path that does not use the fused kernel on CPUs.
torch.backends.mha.set_fastpath_enabled(False)


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.c_fc(tokens)
        return self.c_proj(hidden * torch.sigmoid(1.702 * hidden))


class Block(nn.Module):
    """Self-attention or, with ``cross``, a query that attends to other tokens."""

    def __init__(self, width: int, heads: int, cross: bool = False) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(width)
        self.ln_2 = nn.LayerNorm(width)
        self.ln_3 = nn.LayerNorm(width) if cross else None
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = Mlp(width)

    def forward(self, tokens: Tensor, others: Tensor | None = None) -> Tensor:
        query = self.ln_1(tokens)
        source = self.ln_3(others) if self.ln_3 else query
        tokens = tokens + self.attn(query, source, source, need_weights=False)[0]
        return tokens + self.mlp(self.ln_2(tokens))


class Encoder(nn.Module):
    """UniFormerV2, by default B/16 as released for Kinetics."""

    compilable = True

    def __init__(self, width=768, depth=12, heads=12, patch=16, size=224, global_blocks=4) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(3, width, (1, patch, patch), (1, patch, patch), bias=False)
        self.class_embedding = nn.Parameter(torch.randn(width) / width**0.5)
        num_positions = 1 + (size // patch) ** 2
        self.positional_embedding = nn.Parameter(torch.randn(num_positions, width) / width**0.5)
        self.ln_pre = nn.LayerNorm(width)
        self.norm = nn.LayerNorm(width)
        self.resblocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.dpe = nn.ModuleList(
            nn.Conv3d(width, width, 3, padding=1, groups=width) for _ in range(global_blocks)
        )
        self.dec = nn.ModuleList(Block(width, heads, cross=True) for _ in range(global_blocks))
        self.temporal_cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.balance = nn.Parameter(torch.zeros(width))

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 ``(clips, frames, height, width, 3)`` to a feature for each clip."""
        volume = self.conv1((frames.movedim(-1, 1) / 255 - 0.45) / 0.225)
        num_clips, _, _, grid_size, _ = volume.shape
        tokens = rearrange(volume, "b c t h w -> (b t) (h w) c")
        tokens = torch.cat([self.class_embedding.expand(len(tokens), 1, -1), tokens], 1)
        tokens = self.ln_pre(tokens + self.positional_embedding)
        query = self.temporal_cls_token.expand(num_clips, -1, -1)
        for index, block in enumerate(self.resblocks, start=len(self.dec) - len(self.resblocks)):
            tokens = block(tokens)
            if index >= 0:
                grid = rearrange(
                    tokens[:, 1:], "(b t) (h w) c -> b c t h w", b=num_clips, h=grid_size
                )
                positions = rearrange(self.dpe[index](grid), "b c t h w -> (b t) (h w) c")
                positioned = tokens + F.pad(positions, (0, 0, 1, 0))
                query = self.dec[index](
                    query, positioned.reshape(num_clips, -1, positioned.shape[-1])
                )
        mean_weight = self.balance.sigmoid()
        mean = tokens[:, 0].unflatten(0, (num_clips, -1)).mean(1)
        return self.norm((1 - mean_weight) * query[:, 0] + mean_weight * mean)


def build_head(in_width: int, out_width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_width, in_width), nn.GELU(), nn.Linear(in_width, out_width))


def compute_contrastive_loss(left: Tensor, right: Tensor) -> Tensor:
    logits = F.normalize(left) @ F.normalize(right).T
    pairs = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)


class Stage(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.encoder = Encoder()
        self.head = build_head(768, 256)
        self.labels = build_head(512, 256)
        self.text = nn.Buffer(torch.randn(num_classes, 512))
        self.earlier = nn.ModuleList(Encoder() for _ in range(2)).requires_grad_(False)
        self.mappings = nn.ModuleList(build_head(768, 768) for _ in range(2))

    def forward(self, targets: Tensor, frames: Tensor, *earlier_frames: Tensor) -> Tensor:
        feature = self.encoder(frames)
        embedding = F.normalize(self.head(feature))
        labels = F.normalize(self.labels(self.text))
        loss = F.cross_entropy(embedding @ labels.T, targets)
        loss = loss + compute_contrastive_loss(labels[targets], embedding)
        for encoder, mapping, inputs in zip(
            self.earlier, self.mappings, earlier_frames, strict=False
        ):
            with torch.no_grad():
                prompt = encoder.eval()(inputs)
            loss = loss + compute_contrastive_loss(mapping(prompt), feature) / len(earlier_frames)
        return loss / 2
