"""Renaming pretrained weights, and validating them against a model's state dict."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from cm2ray.errors import UserError, truncate_lines

StateDict = dict[str, Tensor]


def rename_keys(state: Mapping[str, Tensor], renames: Mapping[str, str]) -> StateDict:
    """Apply each regular expression of ``renames`` to each key, in order."""
    renamed = {}
    for key, tensor in state.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = tensor
    return renamed


def join_projections(state: StateDict, joined_name: str) -> StateDict:
    """Concatenate the ``q_proj.``, ``k_proj.`` and ``v_proj.`` tensors of ``transformers``."""
    joined = dict(state)
    for key in state:
        keys = [key.replace("q_proj.", f"{letter}_proj.") for letter in "qkv"]
        if "q_proj." in key and state.keys() >= set(keys):
            joined[key.replace("q_proj.", joined_name)] = torch.cat(list(map(joined.pop, keys)))
    return joined


def complete_state_dict(
    pretrained: StateDict,
    defaults: StateDict,
    optional_keys: re.Pattern[str] | None,
    model_name: str,
    setting_name: str = "encoder.weights",
) -> StateDict:
    """``pretrained``, with missing ``optional_keys`` taken from a new model's ``defaults``.

    Raises ``UserError`` for any other missing key, an unexpected key or a wrong shape.
    """
    errors = [f"unexpected: {key}" for key in pretrained if key not in defaults]
    for key, default in defaults.items():
        if key not in pretrained:
            if not (optional_keys and optional_keys.fullmatch(key)):
                errors.append(f"missing: {key}")
        elif pretrained[key].shape != default.shape:
            shape = list(pretrained[key].shape)
            errors.append(f"{key} has shape {shape}, not {list(default.shape)}")
    if errors:
        raise UserError(f"{setting_name} does not fit {model_name}:\n{truncate_lines(errors)}")
    return {
        key: pretrained.get(key, default).to(default.dtype) for key, default in defaults.items()
    }
