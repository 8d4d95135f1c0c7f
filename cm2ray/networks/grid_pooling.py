"""Averaging a map of tokens to a small grid, which keeps where in the frame each feature is.

Axes: B clips, T frames, H and W the map of tokens, C channels.
"""

import math

import torch
from torch import Tensor


def pool_to_grid(tokens_BTHWC: Tensor, grid: int) -> Tensor:
    """``(B, T, grid, grid, C)``, with the cells of ``adaptive_avg_pool2d``.

    ONNX has no adaptive pooling for a size that ``grid`` does not divide.
    """
    rows = _pool_axis(tokens_BTHWC, 2, grid)
    return _pool_axis(rows, 3, grid)


def _pool_axis(tokens: Tensor, axis: int, cell_count: int) -> Tensor:
    length = tokens.shape[axis]
    cells = []
    for index in range(cell_count):
        start = index * length // cell_count
        end = math.ceil((index + 1) * length / cell_count)
        cells.append(tokens.narrow(axis, start, end - start).mean(axis))
    return torch.stack(cells, axis)
