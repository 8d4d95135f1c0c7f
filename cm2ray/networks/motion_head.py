"""A linear head on where and when a Video Swin's tokens change. It is not in the CM3T paper.

The paper's head takes the mean of the last tokens. If the Swin was inflated from an image model,
that mean holds little of a movement's position, and almost nothing of its direction.

Axes: B clips, T steps, H and W the map of tokens, C channels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.networks.grid_pooling import pool_to_grid
from cm2ray.networks.plugin_settings import MotionHeadSpec, SwinArchitecture
from cm2ray.networks.plugins import build_zero_linear

# Adam moves every weight by about the learning rate, so a step would change the outputs in
# proportion to the input's width. The outputs are scaled to match the head of Swin-T.
_EFFECTIVE_WIDTH = 768


class MotionHead(nn.Module):
    """Its outputs start at 0, and are added to those of the paper's head."""

    def __init__(
        self, architecture: SwinArchitecture, spec: MotionHeadSpec, num_outputs: int
    ) -> None:
        super().__init__()
        self.spec = spec
        channel_count = sum(architecture.get_stage_width(stage - 1) for stage in spec.stages)
        self.linear = build_zero_linear(spec.steps * spec.grid**2 * channel_count, num_outputs)

    def forward(self, stage_outputs: Sequence[Tensor]) -> Tensor:
        parts = [self._extract_motion(stage_outputs[stage - 1]) for stage in self.spec.stages]
        motion = torch.cat(parts, 1)
        return self.linear(motion) * (_EFFECTIVE_WIDTH / self.linear.in_features)

    def _extract_motion(self, tokens_BTHWC: Tensor) -> Tensor:
        """A clip is normalized by its own statistics, which follow the adapters as they train."""
        normalized = F.layer_norm(tokens_BTHWC, tokens_BTHWC.shape[-1:])
        grid = pool_to_grid(normalized, self.spec.grid)
        motion = (grid - grid.mean(1, keepdim=True)).flatten(1)
        return F.layer_norm(motion, motion.shape[1:])
