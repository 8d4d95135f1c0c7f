"""Partitioning a volume of tokens into Video Swin's windows, and merging the windows again.

Padding, shifting and partitioning are one gather. The windows are sorted by their shift mask, and
at most eight masks are distinct, so attention needs no mask as large as all windows together.

Axes: B clips, T, H and W the grid of tokens, G windows, N tokens of a window, C channels.
"""

import math
from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from cm2ray.networks.plugin_settings import Window

_MASKED = -100.0


class Windows:
    """``counts[i]`` consecutive windows use ``masks[i]``, which has shape ``(N, N)``."""

    def __init__(
        self, grid: Window, full_size: Window, shifted: bool, device: torch.device
    ) -> None:
        self.grid = grid
        # On an axis no longer than the window, the window shrinks to the axis and does not shift.
        self.size = tuple(map(min, grid, full_size))
        shifts = [
            size // 2 if shifted and length > size else 0
            for length, size in zip(grid, full_size, strict=True)
        ]
        padded_grid = [
            math.ceil(length / size) * size for length, size in zip(grid, self.size, strict=True)
        ]
        num_tokens = math.prod(grid)

        # Padding has the index num_tokens.
        indices = torch.full(padded_grid, num_tokens)
        indices[: grid[0], : grid[1], : grid[2]] = torch.arange(num_tokens).view(grid)
        indices = self._partition_volume(indices.roll([-shift for shift in shifts], (0, 1, 2)))
        # Tokens that the shift wrapped around form separate attention regions within a window.
        wrapped_T, wrapped_H, wrapped_W = (
            torch.arange(length) >= length - shift
            for length, shift in zip(padded_grid, shifts, strict=True)
        )
        regions = self._partition_volume(
            4 * wrapped_T[:, None, None] + 2 * wrapped_H[:, None] + wrapped_W
        )
        patterns, pattern_indices, counts = regions.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        indices = indices[pattern_indices.argsort(stable=True)]

        self.counts: list[int] = counts.tolist()
        self.masks = [(_MASKED * (pattern[:, None] != pattern)).to(device) for pattern in patterns]
        self.valid_GN = (indices < num_tokens).to(device)
        self._is_padded = indices.numel() > num_tokens
        self._token_indices_GN = indices.to(device)
        self._inverse_indices = indices.flatten().argsort()[:num_tokens].to(device)

    def _partition_volume(self, volume: Tensor) -> Tensor:
        sizes = dict(zip("thw", self.size, strict=True))
        return rearrange(volume, "(a t) (b h) (c w) -> (a b c) (t h w)", **sizes)

    def split_tokens(self, tokens_BTHWC: Tensor) -> Tensor:
        """``(G, B, N, C)``, with zeros where a window reaches past the grid."""
        tokens = tokens_BTHWC.flatten(1, 3)
        if self._is_padded:
            tokens = F.pad(tokens, (0, 0, 0, 1))
        clip_indices = torch.arange(tokens.shape[0], device=tokens.device)[:, None]
        rows = self._token_indices_GN[:, None] + clip_indices * tokens.shape[1]
        return tokens.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    def merge_tokens(self, windows_GBNC: Tensor) -> Tensor:
        _, num_clips, length, _ = windows_GBNC.shape
        clip_indices = torch.arange(num_clips, device=windows_GBNC.device)[:, None]
        window_indices = self._inverse_indices // length
        rows = (window_indices * num_clips + clip_indices) * length + self._inverse_indices % length
        tokens = windows_GBNC.flatten(0, 2).index_select(0, rows.flatten())
        return tokens.unflatten(0, (num_clips, *self.grid))


def get_windows(tokens_BTHWC: Tensor, full_size: Window, shifted: bool = False) -> Windows:
    return _get_cached_windows(
        tuple(tokens_BTHWC.shape[1:4]), full_size, shifted, tokens_BTHWC.device
    )


def _cache_results[T](function: Callable[..., T]) -> Callable[..., T]:
    """``torch.compile`` can read a dictionary, but would trace through ``lru_cache``."""
    cache: dict[tuple, T] = {}

    def get_cached(*arguments: object) -> T:
        if arguments not in cache:
            # Tensors that were created in inference mode could not be used in training later.
            with torch.inference_mode(False):
                cache[arguments] = function(*arguments)
        return cache[arguments]

    return get_cached


_get_cached_windows = _cache_results(Windows)


@_cache_results
def get_bias_rows(full_size: Window, device: torch.device) -> Tensor:
    """The row of the position bias table for each query and key of a full window."""
    positions = torch.cartesian_prod(*map(torch.arange, full_size))
    dt, dh, dw = (positions[:, None] - positions + torch.tensor(full_size) - 1).unbind(-1)
    return ((dt * (2 * full_size[1] - 1) + dh) * (2 * full_size[2] - 1) + dw).to(device)
