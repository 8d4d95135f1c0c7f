"""Initial weights for UniFormerV2, from CLIP or from official or mmaction2 checkpoints.

The architecture is inferred from the keys and shapes. Every key is either used or known to be
unneeded, and every weight of the model is either supplied or known to be newly initialized.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from cm2ray.errors import UserError
from cm2ray.networks.settings import Architecture, EncoderSettings
from cm2ray.networks.state_dicts import (
    StateDict,
    complete_state_dict,
    join_projections,
    rename_keys,
)
from cm2ray.networks.uniformer import UniFormerV2

UNIFORMER_ANCHOR_KEYS = ("ln_pre.weight", "pre_layrnorm.weight")
HEAD_WIDTH = 64

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

# The classifiers, and CLIP's output layers.
_UNNEEDED = re.compile(
    r"proj|(transformer\.proj\.2|cls_head\.fc_cls|ln_post|post_layernorm)\.(weight|bias)"
    r"|visual_projection\.weight|embeddings\.position_ids"
)
# Applied in order, these turn the names of every layout into those of our module.
_RENAMES = {
    r"^transformer\.": "",
    r"^proj\.0\.": "norm.",
    r"^embeddings\.patch_embedding\.": "conv1.",
    r"^embeddings\.position_embedding\.weight": "positional_embedding",
    r"^embeddings\.": "",
    r"^pre_layrnorm\.": "ln_pre.",
    r"^encoder\.layers\.": "resblocks.",
    r"\.layer_norm(\d)\.": r".ln_\1.",
    r"\.self_attn\.": ".attn.",
    r"\.mlp\.fc1\.": ".mlp.c_fc.",
    r"\.mlp\.fc2\.": ".mlp.c_proj.",
}
_NOT_IN_CLIP = re.compile(r"(dpe|dec|norm)\..*|temporal_cls_token|balance|.*\.lmhra[12]\..*")
_CONFIGURABLE_WITH_CLIP = {"heads", "global_blocks", "local_units", "downsample"}


def build_initial_uniformer_state_dict(
    pretrained: Mapping[str, Tensor] | None, settings: EncoderSettings, size: int
) -> tuple[Architecture, StateDict]:
    if pretrained is None:
        architecture = _apply_sizes(Architecture(size=size), settings)
        architecture = replace(architecture, local_width=int(architecture.width / 1.5))
        return architecture, UniFormerV2(architecture).state_dict()
    needed = {key: value for key, value in pretrained.items() if not _UNNEEDED.fullmatch(key)}
    state = join_projections(rename_keys(needed, _RENAMES), "in_proj_")
    is_clip = not any(map(_NOT_IN_CLIP.fullmatch, state))
    architecture = _resolve_architecture(_infer_architecture(state, size), settings, is_clip)
    if is_clip:
        # CLIP's 2-D kernel becomes the middle slice in time.
        padding = int(architecture.downsample)
        kernel = state["conv1.weight"][:, :, None]
        state["conv1.weight"] = F.pad(kernel, (0, 0, 0, 0, padding, padding))
    state["positional_embedding"] = _resize_positions(state["positional_embedding"], architecture)
    defaults = UniFormerV2(architecture).state_dict()
    optional_keys = _NOT_IN_CLIP if is_clip else None
    return architecture, complete_state_dict(state, defaults, optional_keys, "UniFormerV2")


def _infer_architecture(state: StateDict, size: int) -> Architecture:
    if not {"conv1.weight", "positional_embedding"} <= state.keys():
        raise UserError(
            "encoder.weights is neither a CLIP ViT nor a UniFormerV2 checkpoint. "
            f"Its keys begin: {', '.join(list(state)[:3])}"
        )

    def count_blocks(prefix: str) -> int:
        return len({key.split(".")[1] for key in state if key.startswith(prefix)})

    kernel_shape = state["conv1.weight"].shape
    local_kernel = state.get("resblocks.0.lmhra1.pos_embed.1.weight")
    return Architecture(
        width=kernel_shape[0],
        depth=count_blocks("resblocks."),
        heads=max(kernel_shape[0] // HEAD_WIDTH, 1),
        patch=kernel_shape[-1],
        size=size,
        global_blocks=count_blocks("dec."),
        local_units=sum(f"resblocks.0.lmhra{n}.pos_embed.1.weight" in state for n in (1, 2)),
        local_width=int(kernel_shape[0] / 1.5) if local_kernel is None else len(local_kernel),
        downsample=len(kernel_shape) == 5 and kernel_shape[2] == 3,
        balance="balance" in state,
    )


def _resolve_architecture(
    inferred: Architecture, settings: EncoderSettings, is_clip: bool
) -> Architecture:
    configurable_names = _CONFIGURABLE_WITH_CLIP if is_clip else {"heads"}
    for name, value in settings.sizes.items():
        inferred_value = getattr(inferred, name)
        if name not in configurable_names and value != inferred_value:
            raise UserError(
                f"encoder.{name} is {value}, but encoder.weights has {inferred_value}. "
                f"Set encoder.{name}=null to take it from the weights"
            )
    if is_clip:
        # New global blocks have no effect until they are trained, so a frozen backbone has none.
        global_blocks = 0
        if settings.tuning == "full":
            global_blocks = min(Architecture.global_blocks, inferred.depth)
        inferred = replace(
            inferred,
            global_blocks=global_blocks,
            balance=True,
            pixel_mean=_CLIP_MEAN,
            pixel_std=_CLIP_STD,
        )
    return _apply_sizes(inferred, settings)


def _apply_sizes(base: Architecture, settings: EncoderSettings) -> Architecture:
    """Override ``base`` with ``settings.sizes``, and validate the result."""
    architecture = replace(base, **settings.sizes)  # type: ignore[arg-type]
    if architecture.size % architecture.patch:
        raise UserError(
            f"clip.size ({architecture.size}) must be a multiple of the patch, {architecture.patch}"
        )
    if architecture.width % architecture.heads:
        raise UserError(
            f"encoder.heads ({architecture.heads}) must divide the width, {architecture.width}"
        )
    if architecture.global_blocks > architecture.depth:
        raise UserError(
            f"encoder.global_blocks ({architecture.global_blocks}) cannot exceed "
            f"the depth, {architecture.depth}"
        )
    return architecture


def _resize_positions(table: Tensor, architecture: Architecture) -> Tensor:
    if len(table) == 1 + architecture.num_patches:
        return table
    grid = rearrange(table[1:].float(), "(h w) c -> 1 c h w", h=math.isqrt(len(table) - 1))
    grid = F.interpolate(grid, size=architecture.size // architecture.patch, mode="bicubic")
    return torch.cat([table[:1].float(), rearrange(grid, "1 c h w -> (h w) c")])
