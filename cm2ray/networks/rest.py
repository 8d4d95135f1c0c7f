"""Detecting windows at rest, to which a model of cut clips would give a confident class."""

import math

import torch
from torch import Tensor, nn
from torch import distributed as dist

from cm2ray.networks.batch_norm import has_other_workers

# Between these fractions of the least active training clip, a window passes from rest to action.
_REST_FRACTION = 0.3
_ACTION_FRACTION = 0.6


def select_central_steps(inputs_BT: Tensor) -> Tensor:
    """The middle half of each clip, where a cut clip has its action."""
    cut = inputs_BT.shape[1] // 4
    return inputs_BT[:, cut : inputs_BT.shape[1] - cut]


class RestDetector(nn.Module):
    """Compares a clip's activity with the lowest in training.

    Activities include a positive noise floor. So if any training clip is still, as for a class of
    sitting or a background class, no clip counts as rest.
    """

    updates_running_statistics = True

    def __init__(self) -> None:
        super().__init__()
        self.min_activity = nn.Buffer(torch.tensor(math.inf))

    def forward(self, activities_B: Tensor, present_B: Tensor | None) -> Tensor:
        """From 0 for rest to 1. It is continuous, so an exported graph gives the same."""
        if self.training:
            assert present_B is not None
            lowest = torch.where(present_B, activities_B, math.inf).min()
            if has_other_workers():
                dist.all_reduce(lowest, dist.ReduceOp.MIN)
            self.min_activity.clamp_(max=lowest)
        fractions_B = activities_B / self.min_activity
        return ((fractions_B - _REST_FRACTION) / (_ACTION_FRACTION - _REST_FRACTION)).clamp(0, 1)
