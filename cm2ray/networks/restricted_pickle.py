"""A ``pickle_module`` for ``torch.load`` that builds tensors and imports nothing.

Trainers pickle their own objects beside the weights, such as Lightning's ``hyper_parameters`` or
mmengine's ``message_hub``. ``weights_only=True`` rejects such a file. This module replaces each
class and function that the file names with an inert placeholder, unless it builds a tensor.
"""

import pickle
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor


class _Placeholder(dict):
    """Accepts every pickle operation. It keeps only items, which may hold a state dict."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    # torch.load reads this attribute of each module class in a file from before PyTorch 1.6.
    dump_patches = False

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__()

    def __call__(self, *arguments: object) -> object:
        return _Placeholder()

    def _discard(self, *arguments: object) -> None:
        pass

    __setstate__ = append = extend = add = _discard


def _rebuild_tensor(
    storage: torch.TypedStorage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    *autograd_state: object,
) -> Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped(), offset, shape, strides)


def _rebuild_parameter(tensor: Tensor, *autograd_state: object) -> Tensor:
    return tensor


def _rebuild_subclass(
    rebuild: Callable[..., Tensor], subclass: object, arguments: tuple, attributes: object
) -> Tensor:
    return rebuild(*arguments)


_ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch.storage.UntypedStorage": torch.UntypedStorage,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "torch._utils._rebuild_parameter_with_state": _rebuild_parameter,
    "torch._tensor._rebuild_from_type_v2": _rebuild_subclass,
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED_GLOBALS.get(f"{module}.{name}", _Placeholder)


def load(file: IO[bytes], **options: Any) -> Any:
    """``torch.load`` reads the header of a file from before PyTorch 1.6 with this function."""
    return Unpickler(file, **options).load()
