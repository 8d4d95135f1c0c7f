"""The plug-ins that adapt a frozen transformer's layers: multi-head adapters and prefixes.

These are our reconstruction of CM3T (Agrawal et al., 2025); ``docs/cm3t-method.md`` explains them.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cm2ray.errors import UserError
from cm2ray.networks.plugin_settings import AdapterSettings, PrefixSettings

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "tanh": torch.tanh,
}


def build_zero_linear(in_width: int, out_width: int) -> nn.Linear:
    layer = nn.Linear(in_width, out_width)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Adapter(nn.Module):
    """Each head maps its slice of the channels through a full bottleneck. Outputs start at 0."""

    def __init__(self, width: int, bottleneck: int, settings: AdapterSettings) -> None:
        super().__init__()
        heads = settings.heads
        head_width = width // heads
        if width % heads:
            raise UserError(f"adapters.heads ({heads}) must divide the layers' width, {width}")
        bound = 1 / math.sqrt(head_width)
        self.down = nn.Parameter(torch.empty(heads, head_width, bottleneck).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(heads, bottleneck, head_width))
        # The biases are flat, which exempts them from weight decay.
        self.down_bias = nn.Parameter(torch.zeros(heads * bottleneck))
        self.up_bias = nn.Parameter(torch.zeros(width))
        self.scale = nn.Parameter(torch.ones(1)) if settings.scale == "trained" else settings.scale
        self._activation = _ACTIVATIONS[settings.activation]

    def forward(self, tokens: Tensor) -> Tensor:
        heads = len(self.down)
        rows = tokens.flatten(0, -2).unflatten(1, (heads, -1)).transpose(0, 1)
        hidden = self._activation(torch.baddbmm(self.down_bias.view(heads, 1, -1), rows, self.down))
        # The scale goes into the weights, which are far smaller than the tokens.
        bias = self.scale * self.up_bias.view(heads, 1, -1)
        up = self.scale * self.up
        return torch.baddbmm(bias, hidden, up).transpose(0, 1).reshape(tokens.shape)


class LayerAdapters(nn.Module):
    """Adapters parallel to a layer's MLP and, optionally, its attention. Both read norm outputs."""

    def __init__(self, width: int, stage: int, settings: AdapterSettings) -> None:
        super().__init__()
        bottleneck = max(round(settings.get_ratio(stage) * width), 1)
        self.attention = Adapter(width, bottleneck, settings) if settings.sites == "both" else None
        self.mlp = Adapter(width, bottleneck, settings)


class Prefix(nn.Module):
    """Generates the keys and values of a layer's prefix tokens, as ``(length, 2 * width)``."""

    def __init__(self, width: int, settings: PrefixSettings) -> None:
        super().__init__()
        length = settings.get_length(width)
        self.tokens = nn.Parameter(torch.randn(length, width))
        self.down = nn.Linear(width, max(length // 4, 1))
        self.up = build_zero_linear(self.down.out_features, 2 * width)
        self._activation = _ACTIVATIONS[settings.activation]

    def forward(self) -> Tensor:
        return self.up(self._activation(self.down(self.tokens)))
