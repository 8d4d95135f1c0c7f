"""Fitting a linear correction of a frozen sensor's scores, from new clips and class statistics.

Features that are drawn from the statistics stand in for the earlier clips. The constants were
chosen on the training subjects of UTD-MHAD.

Axes: N samples, K classes, U updated classes, D features.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cm2ray.model.cm2net.statistics import ClassStatistics
from cm2ray.training.loss_settings import TRANSFER_TAU

# In standard deviations of a class. New people lie further out than the training clips did.
_REPLAY_SPREAD = 2.0
_CLIP_NOISE = 0.5
_MAX_SAMPLES_PER_CLASS = 200
_MIN_SAMPLES_PER_CLASS = 10
_SAMPLE_COUNT = 5000
# From this count on, a class's new clips weigh as much as all earlier clips of a class.
_FULL_WEIGHT_CLIP_COUNT = 5
_WEIGHT_DECAY = 1e-5
_MAX_ITERATIONS = 40
_RELATIVE_JITTER = 1e-4


class Samples(NamedTuple):
    features_ND: Tensor
    classes_N: Tensor


def _count_samples(class_count: int) -> int:
    count = _SAMPLE_COUNT // max(class_count, 1)
    return min(max(count, _MIN_SAMPLES_PER_CLASS), _MAX_SAMPLES_PER_CLASS)


def _factorize(covariance_DD: Tensor) -> Tensor:
    """Fewer clips than features give a singular covariance."""
    covariance_DD = covariance_DD.double()
    jitter = _RELATIVE_JITTER * covariance_DD.diagonal().mean() + 1e-12
    return torch.linalg.cholesky(covariance_DD + jitter * torch.eye(len(covariance_DD))).float()


def _draw_samples(
    earlier: ClassStatistics, new: ClassStatistics, clips: Samples
) -> tuple[Samples, Tensor]:
    """Samples of the earlier classes and noisy copies of ``clips``, with a weight for each."""
    factor_DD = _factorize(earlier.merge(new).covariance_DD)
    earlier_classes = earlier.counts_K.nonzero()[:, 0]
    per_class_count = _count_samples(len(earlier_classes))
    replay_classes = earlier_classes.repeat_interleave(per_class_count)
    updated_count = int(new.counts_K.count_nonzero())
    copy_count = max(updated_count * _count_samples(updated_count) // len(clips.classes_N), 1)
    clip_classes = clips.classes_N.repeat(copy_count)

    def add_noise(features_ND: Tensor, scale: float) -> Tensor:
        return features_ND + scale * torch.randn_like(features_ND) @ factor_DD.T

    replayed = add_noise(earlier.means_KD[replay_classes], _REPLAY_SPREAD)
    copies = add_noise(clips.features_ND.repeat(copy_count, 1), _CLIP_NOISE)
    class_weights_K = (new.counts_K / _FULL_WEIGHT_CLIP_COUNT).clamp(max=1)
    clip_weights = class_weights_K[clip_classes] / clip_classes.bincount()[clip_classes]
    weights_N = torch.cat([torch.full((len(replayed),), 1 / per_class_count), clip_weights])
    samples = Samples(torch.cat([replayed, copies]), torch.cat([replay_classes, clip_classes]))
    return samples, weights_N / weights_N.sum()


def fit_correction(
    earlier: ClassStatistics,
    new: ClassStatistics,
    clips: Samples,
    compute_scores: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor]:
    """The weight ``(K, D)`` and the bias to add to ``compute_scores``, a function of features.

    ``new`` describes the new clips, and ``clips`` has their features, which may be augmented.
    Only their classes get a correction, so the scores of all others stay as they are.
    """
    (features_ND, classes_N), weights_N = _draw_samples(earlier, new, clips)
    logits_NK = compute_scores(features_ND) / TRANSFER_TAU
    center_D = weights_N @ features_ND
    scale = (features_ND - center_D).norm(dim=1).mean().clamp(min=1e-6)
    inputs_ND = (features_ND - center_D) / scale
    updated_U = new.counts_K.nonzero()[:, 0]
    weight_UD = torch.zeros(len(updated_U), len(center_D), requires_grad=True)
    bias_U = torch.zeros(len(updated_U), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight_UD, bias_U], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        corrected_NK = logits_NK.index_add(1, updated_U, F.linear(inputs_ND, weight_UD, bias_U))
        loss = weights_N @ F.cross_entropy(corrected_NK, classes_N, reduction="none")
        loss = loss + _WEIGHT_DECAY * weight_UD.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    weight_KD = torch.zeros_like(new.means_KD)
    weight_KD[updated_U] = TRANSFER_TAU * weight_UD.detach() / scale
    bias_K = -weight_KD @ center_D
    bias_K[updated_U] += TRANSFER_TAU * bias_U.detach()
    return weight_KD, bias_K
