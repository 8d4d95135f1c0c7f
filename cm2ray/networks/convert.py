"""The initial weights of a CM²-Net backbone: converted from pretrained weights, or random."""

from collections.abc import Mapping

from torch import Tensor

from cm2ray.networks.registry import BACKBONES
from cm2ray.networks.settings import AnyArchitecture, EncoderSettings
from cm2ray.networks.state_dicts import StateDict


def build_initial_state_dict(
    pretrained: Mapping[str, Tensor] | None, settings: EncoderSettings, size: int
) -> tuple[AnyArchitecture, StateDict]:
    """The architecture for frames of ``size`` pixels, and its complete state dict.

    If ``pretrained`` is ``None``, the weights are random.
    """
    build_state_dict = BACKBONES[settings.type].build_initial_state_dict
    assert build_state_dict
    return build_state_dict(pretrained, settings, size)
