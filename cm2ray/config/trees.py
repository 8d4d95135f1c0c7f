"""Nested dictionaries of settings, and how they are merged."""

import os
from collections.abc import Mapping
from typing import Any

from cm2ray.errors import UserError
from cm2ray.networks.settings import EncoderSettings
from cm2ray.yaml_parsing import MAX_DEPTH

Tree = dict[str, Any]


def nest_key(key: str, value: object) -> Tree:
    """Convert a dotted key to nested sections. Dots in a label or a searched key are kept."""
    has_literal_suffix = key.startswith(("text.descriptions.", "search.space."))
    first, *rest = key.split(".", 2 if has_literal_suffix else -1)
    if len(rest) > MAX_DEPTH:
        raise UserError(f"The key {first}.{rest[0]}... has more than {MAX_DEPTH} levels")
    for part in reversed(rest):
        value = {part: value}
    return {first: value}


def nest_overrides(overrides: Mapping[str, object]) -> Tree:
    changes: Tree = {}
    for key, value in overrides.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        changes = merge_trees(changes, nest_key(key, value))
    return changes


def convert_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert_nulls(item) for key, item in value.items()}
    return None if value in ("null", "~") else value


def get_encoder_type(tree: Mapping[str, Any], default: object) -> object:
    encoder = tree.get("encoder")
    return encoder.get("type", default) if isinstance(encoder, Mapping) else default


def apply_changes(base: Tree, changes: Mapping[str, Any]) -> Tree:
    """Merge, except that an encoder of another type inherits nothing."""
    old_type = get_encoder_type(base, EncoderSettings.type)
    if get_encoder_type(changes, old_type) != old_type:
        base = base | {"encoder": {}}
    return merge_trees(base, changes)


def merge_trees(base: Tree, changes: Mapping[str, Any]) -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), dict)
        merged[key] = merge_trees(base[key], value) if both_sections else value
    return merged


def select_keys(tree: Tree, template: Tree) -> Tree:
    """The values of ``tree`` for the keys that ``template`` has."""
    return {
        key: select_keys(tree[key], value) if isinstance(value, dict) else tree[key]
        for key, value in template.items()
    }
