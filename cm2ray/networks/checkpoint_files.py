"""Reading every tensor of a safetensors or PyTorch file, without running code from it."""

import pickle
import warnings
import zipfile
from collections import deque

import torch
from safetensors.torch import load_file
from torch import Tensor

from cm2ray.errors import UserError
from cm2ray.networks import restricted_pickle
from cm2ray.networks.state_dicts import StateDict

# A safetensors file starts with its header's length in 8 bytes, and the header is a JSON object.
_SAFETENSORS_HEADER_OFFSET = 8
_GIT_LFS_POINTER = b"version https://git-lfs"
_MAX_KEY_LENGTH = 1000


def read_checkpoint_file(path: str, uri: str) -> StateDict:
    """The tensors by their dotted path through nested dictionaries. Errors name ``uri``."""
    with open(path, "rb") as file:
        header = file.read(len(_GIT_LFS_POINTER))
    if header == _GIT_LFS_POINTER:
        raise UserError(f"{uri} is a Git LFS pointer; run `git lfs pull` to get the weights")
    try:
        if header.startswith(b"{", _SAFETENSORS_HEADER_OFFSET):
            content: object = load_file(path)
        else:
            content = _load_pytorch_file(path, uri)
    except (UserError, MemoryError):
        raise
    # Unpickling corrupt bytes can raise any type of exception.
    except Exception:
        raise UserError(
            f"{uri} is corrupt or truncated, or is neither safetensors nor from torch.save"
        ) from None
    tensors = _collect_tensors(content)
    if not tensors:
        raise UserError(
            f"{uri} holds no state dictionary. A pickled model is not opened, because that runs "
            "its code: save model.state_dict() instead"
        )
    return tensors


def _load_pytorch_file(path: str, uri: str) -> object:
    if zipfile.is_zipfile(path):
        _validate_archive(path, uri)
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            file.seek(0)
            return torch.load(file, "cpu", pickle_module=restricted_pickle, weights_only=False)


def _validate_archive(path: str, uri: str) -> None:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise UserError(
                f"{uri} is a TorchScript archive, which holds code. Load it with torch.jit.load "
                "if you trust it, and save its state_dict()"
            )


def _collect_tensors(content: object) -> StateDict:
    """A pickle can refer to one dictionary many times, so each is visited once."""
    tensors = {}
    visited_ids = set()
    pending = deque([("", content)])
    while pending:
        prefix, container = pending.popleft()
        if not isinstance(container, dict) or id(container) in visited_ids:
            continue
        visited_ids.add(id(container))
        for key, value in dict.items(container):
            if not isinstance(key, str) or len(prefix) > _MAX_KEY_LENGTH:
                continue
            if isinstance(value, Tensor):
                tensors[prefix + key] = value.detach()
            else:
                pending.append((f"{prefix}{key}.", value))
    return tensors
