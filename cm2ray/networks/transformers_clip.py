"""The clip format of a ``transformers`` backbone, where the settings leave it open."""

from collections.abc import Mapping
from typing import Any

from cm2ray.errors import prefix_user_errors
from cm2ray.networks.settings import EncoderSettings

_BACKBONE_KEYS = ("size", "frames")


def remove_inherited_clip(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """If ``changes`` name another ``transformers`` backbone, ``base`` without its size and frames.

    Those were chosen for the backbone of ``base``.
    """
    base_encoder = _get_section(base, "encoder")
    encoder = base_encoder | _get_section(changes, "encoder")
    if not base_encoder or encoder.get("type") != "transformers":
        return base
    has_same_type = base_encoder.get("type") == "transformers"
    has_same_weights = base_encoder.get("weights") in (None, encoder.get("weights"))
    if has_same_type and has_same_weights:
        return base
    clip = _get_section(base, "clip")
    return base | {"clip": {key: clip[key] for key in clip if key not in _BACKBONE_KEYS}}


def get_backbone_clip(encoder: EncoderSettings, tree: Mapping[str, Any]) -> dict[str, Any]:
    """Changes that add the backbone's own size and frames, if ``tree`` does not set them."""
    clip = tree.get("clip", {})
    if encoder.type != "transformers" or not isinstance(clip, Mapping):
        return {}
    if all(key in clip for key in _BACKBONE_KEYS):
        return {}
    # This imports the Hub's client, which most commands do not need.
    from cm2ray.networks.transformers_files import read_model_files

    with prefix_user_errors("encoder.weights"):
        files = read_model_files(encoder.weights)
    backbone_clip = {"size": files.size}
    if files.frames:
        backbone_clip["frames"] = files.frames
    return {"clip": backbone_clip | dict(clip)}


def _get_section(tree: Mapping[str, Any], name: str) -> dict[str, Any]:
    section = tree.get(name)
    return dict(section) if isinstance(section, Mapping) else {}
