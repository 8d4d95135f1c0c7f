"""The compact video encoder: a few convolutions on each step's crop, then a few over time.

Axes: B clips, T steps, C channels, S pixels of a crop.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cm2ray.networks.batch_norm import GroupBatchNorm
from cm2ray.networks.compact_inputs import PLANE_COUNT, CompactInputs
from cm2ray.networks.settings import CompactArchitecture, EncoderSettings, Regularization
from cm2ray.networks.state_dicts import StateDict
from cm2ray.networks.temporal import ScratchBackbone, TemporalNetwork

# Each has a width, a kernel size, a stride and a padding.
_FRAME_LAYERS = ((32, 4, 4, 0), (48, 3, 2, 1), (64, 3, 1, 1))
_TOTAL_STRIDE = 8
_STEP_WIDTH = 96
_TEMPORAL_LAYERS = ((96, 3, 1, 1), (128, 3, 2, 1), (128, 3, 1, 2))
_BOX_WIDTH = 4
_CROP_PIXELS_PER_FRAME_PIXEL = 0.4
_MIN_CROP_SIZE = 24
_MAX_CROP_SIZE = 96
# A pixel that changes by this many gray levels between two frames counts as a quarter moving.
_CHANGE_THRESHOLD = 10
_NOISE_FRACTION = 5e-4


class CompactEncoder(ScratchBackbone):
    """Takes uint8 frames ``(B, T, H, W, 3)``. Each step keeps its grid of positions."""

    def __init__(
        self, architecture: CompactArchitecture, regularization: Regularization | None = None
    ) -> None:
        """``regularization`` is unused, since its dropout is for UniFormerV2 and the readouts."""
        super().__init__()
        self.inputs = CompactInputs(architecture)
        self.spatial = nn.Sequential()
        in_width = PLANE_COUNT
        for width, kernel_size, stride, padding in _FRAME_LAYERS:
            convolution = nn.Conv2d(in_width, width, kernel_size, stride, padding, bias=False)
            self.spatial.extend([convolution, GroupBatchNorm(width), nn.ReLU(inplace=True)])
            in_width = width
        cell_count = (architecture.crop_size // _TOTAL_STRIDE) ** 2
        self.step = nn.Linear(cell_count * in_width, _STEP_WIDTH)
        self.temporal = TemporalNetwork(_STEP_WIDTH + _BOX_WIDTH, _TEMPORAL_LAYERS)

    def encode_clips(self, inputs: Tensor) -> Tensor:
        # Positions in the frame need more precision than 16 bits have.
        with torch.autocast(inputs.device.type, enabled=False):
            planes_BTCSS, box_B4 = self.inputs(inputs)
        step_count = planes_BTCSS.shape[1]
        images = planes_BTCSS.flatten(0, 1).to(self.step.weight.dtype)
        grids = self.spatial(images.contiguous(memory_format=torch.channels_last))
        steps_BTC = self.step(grids.movedim(1, 3).flatten(1)).unflatten(0, (-1, step_count))
        # The crop no longer shows where the action happens, or how large it is.
        box_BT4 = box_B4[:, None].expand(-1, step_count, -1).to(steps_BTC.dtype)
        return self.temporal(torch.cat([steps_BTC, box_BT4], 2).mT)

    def measure_activities(self, inputs: Tensor) -> Tensor:
        """The fraction of pixels that move. A slow change of the light does not count."""
        levels_BTHW = inputs[:, :, ::2, ::2, 1].float()
        squares_BTHW = levels_BTHW.diff(dim=1, prepend=levels_BTHW[:, :1]).square()
        motion_BTHW = (squares_BTHW / (squares_BTHW + _CHANGE_THRESHOLD**2)).square()
        return motion_BTHW.mean((1, 2, 3)) + _NOISE_FRACTION


def build_initial_compact_state_dict(
    pretrained: Mapping[str, Tensor] | None, settings: EncoderSettings, size: int
) -> tuple[CompactArchitecture, StateDict]:
    """Random weights, for a crop that grows with the frame's ``size``."""
    assert pretrained is None
    crop_size = round(size * _CROP_PIXELS_PER_FRAME_PIXEL / _TOTAL_STRIDE) * _TOTAL_STRIDE
    architecture = CompactArchitecture(min(max(crop_size, _MIN_CROP_SIZE), _MAX_CROP_SIZE))
    return architecture, CompactEncoder(architecture).state_dict()
