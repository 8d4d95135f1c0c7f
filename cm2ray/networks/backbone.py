"""The interface of a CM²-Net backbone. ``registry.py`` lists the implementations.

Axes: B clips, T frames, H and W pixels, K kept patches, C channels, S values of one frame.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from cm2ray.networks.plugin_settings import AdapterSettings
from cm2ray.networks.plugins import LayerAdapters


class BackboneOutput(NamedTuple):
    """The pooled feature ``(B, C)``, and the motion readout's input ``(B, T, S)`` if any."""

    feature: Tensor
    frame_tokens: Tensor | None = None


class Backbone(nn.Module, ABC):
    """A subclass must implement ``forward``. Compilation, patches and adapters are optional."""

    supports_compile: ClassVar[bool] = False
    activation_checkpointing = False

    @abstractmethod
    def forward(
        self,
        clip_BTHWC: Tensor,
        present_B: Tensor | None = None,
        kept_BTK: Tensor | None = None,
        adapters: nn.ModuleList | None = None,
    ) -> BackboneOutput:
        """Encode normalized pixels.

        ``present_B`` is false for rows that only pad the batch. ``kept_BTK`` comes from
        ``select_patches``, and ``adapters`` from ``build_adapters``.
        """

    def pool_frames(self, features_BTC: Tensor, frame_tokens_BTS: Tensor) -> Tensor:
        """A clip's feature, from the outputs of its frames as clips of their own.

        It is for a backbone whose spec has ``encodes_frames_separately``.
        """
        return features_BTC.mean(1)

    def select_patches(self, frames_BTHWC: Tensor, count: int) -> Tensor | None:
        """The ``count`` patches to run in each uint8 frame after the first; ``None`` for all."""
        return None

    def build_adapters(self, settings: AdapterSettings) -> list[LayerAdapters]:
        """New adapters for each block, or an empty list if the backbone supports none."""
        return []
