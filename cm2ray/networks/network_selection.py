"""Finding one network among a checkpoint's tensors, under any prefix.

Trainers nest the weights in containers such as ``state_dict``, and wrappers add prefixes such as
``module.``. Each loader names anchor keys, which its network always has. What precedes those keys
in the checkpoint is the prefix of one copy of the network.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from cm2ray.errors import UserError
from cm2ray.networks.state_dicts import StateDict

# torch.compile, FSDP and activation checkpointing can also wrap single blocks.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|averaged?|shadow)(?![a-z])", re.IGNORECASE)
# Where trainers store the weights to deploy, in order of preference.
_CONTAINERS = ("model_state", "state_dict", "model_state_dict", "model", "module")


class Network(NamedTuple):
    """``tensors`` have no prefix. If there were several copies, ``note`` says which this is."""

    tensors: StateDict
    note: str = ""


def select_network(tensors: Mapping[str, Tensor], anchor_keys: Collection[str]) -> Network:
    """If no anchor key occurs, all tensors are returned, so that the loader can list them."""
    tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    prefixes = sorted(_find_prefixes(tensors, set(anchor_keys)), key=_rank_prefix)
    if not prefixes:
        return Network(tensors)
    prefix, *other_prefixes = prefixes
    if other_prefixes and _rank_prefix(prefix) == _rank_prefix(other_prefixes[0]):
        raise UserError(
            f"it holds several copies of the network ({_format_prefixes(prefixes)}). "
            "Save the one to use in a file of its own"
        )
    nested_prefixes = tuple(other for other in other_prefixes if other.startswith(prefix))
    selected = {
        key.removeprefix(prefix): tensor
        for key, tensor in tensors.items()
        if key.startswith(prefix) and not key.startswith(nested_prefixes)
    }
    if any(not selected[key].numel() for key in anchor_keys if key in selected):
        raise UserError(
            "its tensors are empty, as ZeRO-3 saves them. Merge the shards with the "
            "zero_to_fp32.py in the checkpoint's directory"
        )
    if not other_prefixes:
        return Network(selected)
    note = f"took {_format_prefixes([prefix])}, not {_format_prefixes(other_prefixes)}"
    return Network(selected, note)


def _find_prefixes(keys: Collection[str], anchor_keys: set[str]) -> list[str]:
    """A prefix with few of the anchor keys is another layer that happens to have their names."""
    anchor_counts: Counter[str] = Counter()
    for key in keys:
        for boundary in re.finditer(r"^|\.", key):
            if key[boundary.end() :] in anchor_keys:
                anchor_counts[key[: boundary.end()]] += 1
    max_count = max(anchor_counts.values(), default=0)
    return [prefix for prefix, count in anchor_counts.items() if 2 * count >= max_count]


def _rank_prefix(prefix: str) -> tuple[bool, int]:
    """Lower is better: averaged copies come last, and so do unknown containers."""
    container = prefix.partition(".")[0]
    index = _CONTAINERS.index(container) if container in _CONTAINERS else len(_CONTAINERS)
    return bool(_AVERAGED.search(prefix)), index


def _format_prefixes(prefixes: Collection[str]) -> str:
    return ", ".join(prefix.removesuffix(".") or "the top level" for prefix in prefixes)
