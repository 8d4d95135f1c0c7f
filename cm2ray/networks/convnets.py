"""X3D and I3D from ``pytorchvideo``, as backbones whose training ignores the worker count.

Axes: B clips, C channels, T frames, H and W pixels.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cm2ray.networks.backbone import Backbone, BackboneOutput
from cm2ray.networks.batch_norm import GroupBatchNorm
from cm2ray.networks.pytorchvideo_hub import import_hub
from cm2ray.networks.settings import ConvArchitecture, EncoderSettings, Regularization
from cm2ray.networks.state_dicts import StateDict, complete_state_dict

CONVNET_ANCHOR_KEYS = ("blocks.1.res_blocks.0.branch2.conv_a.weight",)

_CLASSIFIER = re.compile(r"blocks\.\d\.(proj|pool\.post_conv)\.(weight|bias)")
_OPTIONAL_KEYS = re.compile(r"norm\..*|.*\.num_batches_tracked")


class ConvNet(Backbone):
    """The network up to its mean over space and time. ``blocks`` is named as in its checkpoints."""

    # GroupBatchNorm communicates with the other workers inside every block.
    supports_compile = False

    def __init__(
        self, architecture: ConvArchitecture, regularization: Regularization | None = None
    ) -> None:
        """``regularization`` is unused: these networks have no dropout before their classifier."""
        super().__init__()
        hub = import_hub()
        build_network = {"x3d": hub.x3d_m, "i3d": hub.i3d_r50}[architecture.type]
        self.blocks = build_network(norm=GroupBatchNorm).blocks
        head = self.blocks[-1]
        head.proj = nn.Identity()
        head.dropout = None
        head.activation = None
        if architecture.type == "x3d":
            head.pool.pool = nn.AdaptiveAvgPool3d(1)
            head.pool.post_conv = nn.Identity()
            head.pool.post_act = None
        else:
            head.pool = None
        self.norm = nn.LayerNorm(architecture.width)
        self._batch_norms = [layer for layer in self.modules() if isinstance(layer, GroupBatchNorm)]

    def forward(
        self,
        clip_BTHWC: Tensor,
        present_B: Tensor | None = None,
        kept_BTK: Tensor | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> BackboneOutput:
        """Training mode requires ``present_B``."""
        if self.training:
            assert present_B is not None
            for layer in self._batch_norms:
                layer.present_B = present_B
        volume = clip_BTHWC.movedim(-1, 1).to(self.norm.weight.dtype)
        # On CPUs, PyTorch's bf16 gradient of a depthwise convolution is wrong for short clips.
        with torch.autocast("cpu", enabled=False):
            for block in self.blocks:
                if self.activation_checkpointing and self.training:
                    volume = checkpoint(block, volume, use_reentrant=False)
                else:
                    volume = block(volume)
        if self.training:
            for layer in self._batch_norms:
                layer.update_running_statistics()
        return BackboneOutput(self.norm(volume))


def build_initial_convnet_state_dict(
    pretrained: Mapping[str, Tensor] | None, settings: EncoderSettings, size: int
) -> tuple[ConvArchitecture, StateDict]:
    """From a pytorchvideo checkpoint, without its classifier. The weights suit any ``size``."""
    assert settings.type in ("x3d", "i3d")
    architecture = ConvArchitecture(settings.type)
    defaults = ConvNet(architecture).state_dict()
    if pretrained is None:
        return architecture, defaults
    state = {key: value for key, value in pretrained.items() if not _CLASSIFIER.fullmatch(key)}
    model_name = f"pytorchvideo's {settings.type}"
    return architecture, complete_state_dict(state, defaults, _OPTIONAL_KEYS, model_name)
