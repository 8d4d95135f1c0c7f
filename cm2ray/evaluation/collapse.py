"""Detecting a stage that has learned to predict one class for every clip."""

from collections.abc import Sequence

import numpy as np

from cm2ray.evaluation.metrics import compute_kappa
from cm2ray.evaluation.scores import has_scores

_COLLAPSED_FRACTION = 0.98
_COLLAPSED_KAPPA = 0.1


def find_collapse(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> str:
    """Describe the collapse on the clips whose ``targets`` are 0 or more, if there is one."""
    rows = has_scores(scores) & (targets >= 0)
    predicted, targets = scores[rows].argmax(1), targets[rows]
    if not rows.any():
        return ""
    counts = np.bincount(predicted)
    is_constant = counts.max() >= _COLLAPSED_FRACTION * len(predicted)
    if not is_constant or compute_kappa(predicted, targets) >= _COLLAPSED_KAPPA:
        return ""
    predicted_class = classes[int(counts.argmax())]
    description = (
        f"it predicts {predicted_class!r} for {counts.max()} of {len(predicted)} training "
        "clips, which is no better than chance"
    )
    if len(np.unique(targets)) == 1:
        description += ". Its training clips show only one class"
    return description
