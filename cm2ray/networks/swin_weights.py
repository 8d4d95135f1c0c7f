"""Initial weights for Video Swin: official, mmaction2 or torchvision files, or a 2-D Swin.

The layout and the architecture are inferred from the keys and shapes. Every key is validated.
"""

import math
import re
from collections.abc import Mapping

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from cm2ray.errors import UserError
from cm2ray.networks.plugin_settings import NUM_STAGES, BackboneSettings, SwinArchitecture, Window
from cm2ray.networks.state_dicts import (
    StateDict,
    complete_state_dict,
    join_projections,
    rename_keys,
)
from cm2ray.networks.swin import PATCH, VideoSwin

SWIN_ANCHOR_KEYS = ("patch_embed.proj.weight", "embeddings.patch_embeddings.projection.weight")

_BIAS_TABLE = "relative_position_bias_table"
_UNNEEDED = re.compile(r"(cls_head|head|classifier)\..*|.*\.(relative_position_index|attn_mask)")
# Applied in order, these turn the names of every layout into the official ones.
_RENAMES = {
    r"^encoder\.": "",
    r"^(norm3|layernorm)\.": "norm.",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.norm": "patch_embed.norm",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.attention\.(self\.|relative_position_bias\.)?": ".attn.",
    **{rf"\.{name}\.": f".{name[0]}_proj." for name in ("query", "key", "value")},
    r"\.(intermediate\.dense|mlp\.0)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.3)\.": ".mlp.fc2.",
    **{rf"^features\.{2 * s}\.": f"layers.{s}.blocks." for s in range(NUM_STAGES)},
    **{rf"^features\.{2 * s + 1}\.": f"layers.{s}.downsample." for s in range(NUM_STAGES)},
}


def build_initial_swin_state_dict(
    pretrained: Mapping[str, Tensor] | None, settings: BackboneSettings
) -> tuple[SwinArchitecture, StateDict]:
    """The architecture and its complete state dict, which is random without ``pretrained``."""
    if pretrained is None:
        return settings.random_architecture, VideoSwin(settings.random_architecture).state_dict()
    needed = {key: value for key, value in pretrained.items() if not _UNNEEDED.fullmatch(key)}
    state = join_projections(rename_keys(needed, _RENAMES), "qkv.")
    tables = [
        state.get(f"layers.{stage}.blocks.0.attn.{_BIAS_TABLE}") for stage in range(NUM_STAGES)
    ]
    kernel = state.get("patch_embed.proj.weight")
    if kernel is None or any(table is None for table in tables):
        raise UserError(
            "backbone.weights is neither a Video Swin nor a 2-D Swin (version 1) with Hugging "
            f"Face's or the official key names. Its keys begin: {', '.join(list(pretrained)[:3])}"
        )
    num_offsets = len(state[f"layers.0.blocks.0.attn.{_BIAS_TABLE}"])
    if kernel.ndim == 4:
        window = settings.window or (settings.inflated_frames, 7, 7)
        state = _inflate_state_dict(state, window)
    else:
        # A 7 × 7 window has 13 × 13 spatial offsets for each offset in time.
        num_frames = (num_offsets // 13**2 + 1) // 2
        window = settings.window or (num_frames, 7, 7)
        if math.prod(2 * size - 1 for size in window) != num_offsets:
            raise UserError(
                f"backbone.weights has {num_offsets} relative positions, which a window of "
                f"{list(window)} does not give. Set backbone.window to the checkpoint's"
            )
    depths = tuple(
        sum(key.startswith(f"layers.{stage}.") and key.endswith(_BIAS_TABLE) for key in state)
        for stage in range(NUM_STAGES)
    )
    heads = tuple(table.shape[1] for table in tables if table is not None)
    architecture = SwinArchitecture(len(kernel), depths, heads, window)
    with torch.device("meta"):
        defaults = VideoSwin(architecture).state_dict()
    return architecture, complete_state_dict(
        state, defaults, None, "Video Swin", "backbone.weights"
    )


def _inflate_state_dict(state: StateDict, window: Window) -> StateDict:
    """3-D weights whose output for a clip of one repeated image equals the 2-D model's output."""
    inflated = dict(state)
    num_frames, *spatial_sizes = window
    kernel = state["patch_embed.proj.weight"]
    inflated["patch_embed.proj.weight"] = torch.stack([kernel / PATCH[0]] * PATCH[0], 2)
    table_keys = [key for key in state if key.endswith(_BIAS_TABLE)]
    for key in table_keys:
        grid = rearrange(state[key].float(), "(h w) c -> 1 c h w", h=math.isqrt(len(state[key])))
        grid = F.interpolate(grid, [2 * size - 1 for size in spatial_sizes], mode="bicubic")
        inflated[key] = rearrange(grid, "1 c h w -> (h w) c").repeat(2 * num_frames - 1, 1)
    return inflated
