"""Adapters in the layers of a ``transformers`` model, whose own code stays unchanged."""

from typing import Any

from torch import Tensor, nn

from cm2ray.networks.plugin_settings import NUM_STAGES, AdapterSettings
from cm2ray.networks.plugins import Adapter, LayerAdapters
from cm2ray.networks.transformers_families import LayerNames


class _ParallelBranch:
    """Two forward hooks, which add an adapter of a norm's output to a later module's output."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._pending_inputs: list[Tensor] = []

    def store_input(self, norm: nn.Module, arguments: Any, normalized: Tensor) -> None:
        self._pending_inputs = [normalized]

    def add_output(self, module: nn.Module, arguments: Any, output: Any) -> Any:
        update = self._adapter(self._pending_inputs.pop())
        if isinstance(output, tuple):
            return output[0] + update, *output[1:]
        return output + update


def attach_adapters(
    model: nn.Module, names: LayerNames, width: int, settings: AdapterSettings
) -> list[LayerAdapters]:
    """New adapters that run whenever ``model`` does. They are not submodules of ``model``."""
    layers = [module for module in model.modules() if _is_layer(module, names)]
    all_adapters = []
    for index, layer in enumerate(layers):
        # Each quarter of the layers counts as a stage.
        adapters = LayerAdapters(width, index * NUM_STAGES // len(layers), settings)
        if adapters.attention:
            _attach_adapter(adapters.attention, layer, names.attention_norm, names.attention)
        _attach_adapter(adapters.mlp, layer, names.mlp_norm, names.mlp)
        all_adapters.append(adapters)
    return all_adapters


def _is_layer(module: nn.Module, names: LayerNames) -> bool:
    return all(hasattr(module, name) for name in names)


def _attach_adapter(adapter: Adapter, layer: nn.Module, norm_name: str, target_name: str) -> None:
    branch = _ParallelBranch(adapter)
    layer.get_submodule(norm_name).register_forward_hook(branch.store_input)
    layer.get_submodule(target_name).register_forward_hook(branch.add_output)
