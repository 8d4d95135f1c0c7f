"""Changed tokens: on a fixed camera, run only the patches that differ from the first frame.

Axes: B clips, T frames, P patches of a frame, K kept patches, N = 1 + P tokens of a frame,
S tokens that a clip really runs, C channels.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

# A mean difference of this many gray levels is treated as sensor and codec noise.
_NOISE_LEVELS = 4
_PATCH_FRACTIONS = (0.25, 0.5)
_MIN_COVERAGE = 0.9


def compute_patch_changes(frames_BTHWC: Tensor, patch: int) -> Tensor:
    """Each later frame's absolute difference from the first, summed by patch: ``(B, T - 1, P)``.

    The frames are uint8 and the sums are integers, so every runtime computes the same values.
    """
    pixels = frames_BTHWC.to(torch.int16)
    difference = (pixels[:, 1:] - pixels[:, :1]).abs()
    by_patch = rearrange(difference, "b t (h p) (w q) c -> b t (h w) (p q c)", p=patch, q=patch)
    return by_patch.sum(-1, dtype=torch.int32)


def select_changed_patches(frames_BTHWC: Tensor, patch: int, count: int) -> Tensor:
    """The ``count`` most changed patches, as ``(B, T - 1, K)``. Ties go to the lower index."""
    changes = compute_patch_changes(frames_BTHWC, patch).long()
    index = torch.arange(changes.shape[-1], device=changes.device)
    return (changes * len(index) - index).topk(count).indices


def choose_patch_fraction(clips: Iterable[Tensor], patch: int) -> tuple[float, float]:
    """The smallest fraction of patches that covers nearly all change, and its coverage.

    Each clip is uint8 ``(T, H, W, 3)``. With a moving camera all patches change, and the fraction
    is 1.
    """
    coverages = []
    for clip in clips:
        levels = compute_patch_changes(clip[None], patch)[0] / (3 * patch**2)
        above_noise = (levels - _NOISE_LEVELS).clamp(min=0)
        change_by_rank = above_noise.sort(descending=True).values.sum(0)
        total_change = change_by_rank.sum()
        if total_change > 0:
            counts = [round(fraction * len(change_by_rank)) for fraction in _PATCH_FRACTIONS]
            coverages.append([change_by_rank[:count].sum() / total_change for count in counts])
    if coverages:
        mean_coverages = torch.tensor(coverages).mean(0).tolist()
        for fraction, coverage in zip(_PATCH_FRACTIONS, mean_coverages, strict=True):
            if coverage >= _MIN_COVERAGE:
                return fraction, coverage
    return 1.0, 1.0


class TokenLayout:
    """Every token of every frame, packed as ``(B, T * N, C)``: the ordinary model."""

    def __init__(self, num_frames: int, num_patches: int) -> None:
        self.num_frames = num_frames
        self.frame_length = 1 + num_patches

    def pack_tokens(self, dense_BTNC: Tensor) -> Tensor:
        return dense_BTNC.flatten(1, 2)

    def unpack_tokens(self, tokens_BSC: Tensor) -> Tensor:
        return tokens_BSC.unflatten(1, (self.num_frames, self.frame_length))

    def compute_attention(self, query_BSC: Tensor, key_value_BSC: Tensor, heads: int) -> Tensor:
        """Attention within each frame. Keys and values are concatenated."""
        return _attend_within_frames(
            self.unpack_tokens(query_BSC), self.unpack_tokens(key_value_BSC), heads
        ).flatten(1, 2)

    def apply_to_dense(self, function: Callable[[Tensor], Tensor], tokens_BSC: Tensor) -> Tensor:
        return self.pack_tokens(function(self.unpack_tokens(tokens_BSC)))


class ChangedLayout(TokenLayout):
    """All tokens of the first frame, then each later frame's class token and kept patches.

    Unpacking fills the other positions with the first frame's tokens.
    """

    def __init__(self, kept_BTK: Tensor, num_patches: int) -> None:
        num_clips, num_later, _ = kept_BTK.shape
        super().__init__(1 + num_later, num_patches)

        arange = partial(torch.arange, device=kept_BTK.device)
        length = self.frame_length
        later = F.pad(kept_BTK + 1, (1, 0)) + (1 + arange(num_later))[:, None] * length
        dense_indices_BS = torch.cat([arange(length).expand(num_clips, -1), later.flatten(1)], 1)
        packed_indices_BS = arange(dense_indices_BS.shape[1]).expand_as(dense_indices_BS)
        first_frame_indices = arange(length).repeat(num_clips, self.num_frames)
        source_indices = first_frame_indices.scatter(1, dense_indices_BS, packed_indices_BS)
        # Rows are indexed across the batch, so packing and unpacking are one index_select each.
        clip_indices = arange(num_clips)[:, None]
        self._pack_rows = dense_indices_BS + clip_indices * source_indices.shape[1]
        self._unpack_rows = source_indices + clip_indices * dense_indices_BS.shape[1]

    def pack_tokens(self, dense_BTNC: Tensor) -> Tensor:
        return _select_rows(dense_BTNC, self._pack_rows)

    def unpack_tokens(self, tokens_BSC: Tensor) -> Tensor:
        return super().unpack_tokens(_select_rows(tokens_BSC, self._unpack_rows))

    def compute_attention(self, query_BSC: Tensor, key_value_BSC: Tensor, heads: int) -> Tensor:
        key_value = self.unpack_tokens(key_value_BSC)
        first_query = query_BSC[:, None, : self.frame_length]
        later_query = query_BSC[:, self.frame_length :].unflatten(1, (self.num_frames - 1, -1))
        first_key_value, later_key_value = key_value.split([1, self.num_frames - 1], 1)
        first_output = _attend_within_frames(first_query, first_key_value, heads)
        later_output = _attend_within_frames(later_query, later_key_value, heads)
        return torch.cat([first_output.flatten(1, 2), later_output.flatten(1, 2)], 1)


def _select_rows(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.flatten(0, -2).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _attend_within_frames(query_BTNC: Tensor, key_value_BTNC: Tensor, heads: int) -> Tensor:
    query = rearrange(query_BTNC, "b t n (h d) -> (b t) h n d", h=heads)
    key, value = rearrange(key_value_BTNC, "b t n (k h d) -> k (b t) h n d", k=2, h=heads)
    attended = F.scaled_dot_product_attention(query, key, value)
    return rearrange(attended, "(b t) h n d -> b t n (h d)", b=query_BTNC.shape[0])
