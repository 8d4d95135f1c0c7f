"""The architecture and the pretrained weights of a ``transformers`` backbone, both validated."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from cm2ray.errors import UserError, prefix_user_errors
from cm2ray.networks.pretrained_tensors import read_tensors
from cm2ray.networks.settings import EncoderSettings, TransformersArchitecture
from cm2ray.networks.state_dicts import StateDict
from cm2ray.networks.transformers_backbone import (
    build_vision_model,
    parse_config,
    remove_pretraining_modules,
)
from cm2ray.networks.transformers_families import FAMILIES
from cm2ray.networks.transformers_files import ModelFiles, read_model_files
from cm2ray.networks.transformers_weights import load_checkpoint

_DEFAULT_GRID = 3
_CONVNET_STRIDE = 32
# These describe the checkpoint's task head, its file or its code, and not the backbone.
_UNUSED_CONFIG_KEYS = ("id2label", "label2id", "architectures", "auto_map", "dtype", "torch_dtype")
_IMPLEMENTATION_SUFFIX = "_implementation"


class LoadedBackbone(NamedTuple):
    """``note`` names the model and its input, and any choice that was made for the user."""

    architecture: TransformersArchitecture
    state_dict: StateDict
    note: str


def load_transformers_backbone(
    settings: EncoderSettings, size: int, frame_count: int
) -> LoadedBackbone:
    """The backbone for clips of ``frame_count`` frames of ``size`` pixels."""
    with prefix_user_errors("encoder.weights"):
        files = read_model_files(settings.weights)
    architecture = _build_architecture(files, settings, size)
    _validate_frame_count(architecture, frame_count)
    with prefix_user_errors("encoder.weights"):
        model, selection_note = _load_model(architecture, files.weights_uri)
    notes = [f"{files.model_type} on {frame_count} frames of {size} pixels"]
    if files.pixels is None:
        notes.append("with its type's usual normalization, as no preprocessor_config.json has one")
    if selection_note:
        notes.append(selection_note)
    return LoadedBackbone(architecture, model.state_dict(prefix="model."), "; ".join(notes))


def _load_model(architecture: TransformersArchitecture, weights_uri: str) -> tuple[Any, str]:
    """The model in float32, and the note on which copy of its weights was taken."""
    try:
        template = build_vision_model(parse_config(architecture.config))
    except (ValueError, KeyError, RuntimeError) as error:
        raise UserError(f"the config.json beside {weights_uri} is invalid: {error}") from None
    remove_pretraining_modules(template)
    model, note = load_checkpoint(
        template, read_tensors(weights_uri), weights_uri, is_backbone=True
    )
    remove_pretraining_modules(model)
    return model.float(), note


def _build_architecture(
    files: ModelFiles, settings: EncoderSettings, size: int
) -> TransformersArchitecture:
    """The architecture for frames of ``size`` pixels."""
    family = files.family
    if settings.tuning == "adapters" and family.layer_names is None:
        raise UserError(
            f"a {files.model_type} has no transformer layers for adapters; expected an "
            "encoder.tuning of frozen or full"
        )
    config = _parse_config_file(files)
    _validate_size(files, config, size)
    if family.resizing == "config":
        config.crop_size = size
    pixels = files.pixels or family.default_pixels
    return TransformersArchitecture(
        config=_select_backbone_keys(json.loads(config.to_json_string(use_diff=False))),
        width=config.hidden_size if family.layer_names else config.hidden_sizes[-1],
        tubelet=config.tubelet_size if family.takes_clips else 1,
        grid=settings.grid or _DEFAULT_GRID,
        pixel_mean=pixels.mean,
        pixel_std=pixels.std,
    )


def _validate_frame_count(architecture: TransformersArchitecture, frame_count: int) -> None:
    model_type = architecture.config["model_type"]
    if FAMILIES[model_type].has_fixed_frames:
        expected_count = architecture.config["num_frames"]
        if frame_count != expected_count:
            raise UserError(
                f"clip.frames is {frame_count}; expected {expected_count} for this {model_type}"
            )
    if frame_count % architecture.tubelet:
        raise UserError(
            f"clip.frames is {frame_count}; expected a multiple of {architecture.tubelet} for this "
            f"{model_type}"
        )


def _select_backbone_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """An ``attn_implementation`` can name a kernel on the Hub, which is remote code."""
    return {
        key: value
        for key, value in config.items()
        if key not in _UNUSED_CONFIG_KEYS
        and not key.startswith("_")
        and not key.endswith(_IMPLEMENTATION_SUFFIX)
    }


def _parse_config_file(files: ModelFiles) -> Any:
    try:
        return parse_config(_select_backbone_keys(files.config))
    # The validators of a configuration raise several unrelated types.
    except Exception as error:
        reason = " ".join(str(error).split())
        raise UserError(f"the config.json beside {files.weights_uri}: {reason}") from None


def _validate_size(files: ModelFiles, config: Any, size: int) -> None:
    if files.family.resizing == "unsupported" and size != config.image_size:
        raise UserError(
            f"clip.size is {size}; expected {config.image_size}, because the position embeddings "
            f"of a {files.model_type} do not interpolate"
        )
    if files.family.layer_names is None:
        if size < _CONVNET_STRIDE:
            raise UserError(f"clip.size is {size}; expected at least {_CONVNET_STRIDE}")
    elif size != files.size and size % config.patch_size:
        patch = config.patch_size
        raise UserError(
            f"clip.size is {size}; expected a multiple of the patch size {patch}, such as "
            f"{max(round(size / patch), 1) * patch}"
        )
