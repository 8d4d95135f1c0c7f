"""Losses over a group of clips that is spread across workers, with rows masked out.

Every worker computes the loss of the full group. Masks replace branches, because ZeRO needs all
workers to use the same parameters in every step.
"""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from cm2ray.training.loss_settings import TRANSFER_TAU

# Low enough to vanish in a softmax, and finite, so that a fully masked row gives no NaN.
_MASKED = -1e9


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # All workers hold the same gradient, so the sum needs no communication. The result must be
        # the sum: the engine divides by the number of workers when it averages.
        return gradient.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()


def gather_rows(rows: Tensor) -> Tensor:
    """The rows of all workers. Gradients are correct if every worker computes the same loss."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return rows
    return _Gather.apply(rows.contiguous())


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def compute_contrastive_loss(left: Tensor, right: Tensor, mask: Tensor, tau: float) -> Tensor:
    """CL of Eq. 13 and 14 between unit rows that pair up in order, as a mean over the rows."""
    logits = (left @ right.T / tau).masked_fill(~(mask[:, None] & mask), _MASKED)
    pair_log_probabilities = logits.log_softmax(1).diagonal() + logits.log_softmax(0).diagonal()
    return compute_masked_mean(-pair_log_probabilities, mask)


def compute_classification_loss(
    scores: Tensor, targets: Tensor, mask: Tensor, tau: float, smoothing: float = 0.0
) -> Tensor:
    """L_cls: cross-entropy on the cosine scores of Eq. 2."""
    losses = F.cross_entropy(scores / tau, targets, reduction="none", label_smoothing=smoothing)
    return compute_masked_mean(losses, mask)


def compute_transfer_loss(
    scores: Tensor, teacher: Tensor, mask: Tensor, smoothing: float = 0.0
) -> Tensor:
    """Cross-entropy against the earlier sensors' scores, for clips without a label.

    Both sides have one temperature, since cosines at a higher one could never match the target.
    """
    targets = (teacher / TRANSFER_TAU).softmax(1)
    return compute_classification_loss(scores, targets, mask, TRANSFER_TAU, smoothing)
