"""The table of CM²-Net's backbones, keyed by the ``type`` of their architecture dataclass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cm2ray.networks.backbone import Backbone
from cm2ray.networks.compact import CompactEncoder, build_initial_compact_state_dict
from cm2ray.networks.convnets import CONVNET_ANCHOR_KEYS, ConvNet, build_initial_convnet_state_dict
from cm2ray.networks.settings import AnyArchitecture, EncoderSettings, Regularization
from cm2ray.networks.state_dicts import StateDict
from cm2ray.networks.transformers_backbone import TransformersBackbone
from cm2ray.networks.uniformer import UniFormerV2
from cm2ray.networks.uniformer_weights import (
    UNIFORMER_ANCHOR_KEYS,
    build_initial_uniformer_state_dict,
)

_StateDictBuilder = Callable[
    [Mapping[str, Tensor] | None, EncoderSettings, int], tuple[AnyArchitecture, StateDict]
]


@dataclass(frozen=True)
class BackboneBuilder:
    """``build_module`` takes the architecture that ``build_initial_state_dict`` returns.

    ``build_initial_state_dict`` takes the pretrained weights or ``None``, the user's settings and
    the frame size in pixels. ``anchor_keys`` locate those weights in a checkpoint.
    """

    build_module: Callable[[Any, Regularization | None], Backbone]
    build_initial_state_dict: _StateDictBuilder | None = None
    anchor_keys: tuple[str, ...] = ()


BACKBONES = {
    "uniformerv2": BackboneBuilder(
        UniFormerV2, build_initial_uniformer_state_dict, UNIFORMER_ANCHOR_KEYS
    ),
    "compact": BackboneBuilder(CompactEncoder, build_initial_compact_state_dict),
    "x3d": BackboneBuilder(ConvNet, build_initial_convnet_state_dict, CONVNET_ANCHOR_KEYS),
    "i3d": BackboneBuilder(ConvNet, build_initial_convnet_state_dict, CONVNET_ANCHOR_KEYS),
    # transformers_loading.py reads its weights, together with the files beside them.
    "transformers": BackboneBuilder(TransformersBackbone),
}
