"""Locating pretrained files on a disk, on S3 or on the Hugging Face Hub. It imports no torch."""

import json
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from cm2ray import storage
from cm2ray.errors import UserError
from cm2ray.networks import hub

DEFAULT_CLIP = "hf://timm/vit_base_patch16_clip_224.openai@977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d"
CLIP_WEIGHTS = "open_clip_model.safetensors"
SAFETENSORS = "model.safetensors"

_SHARD_INDEX_SUFFIX = ".index.json"
# What save_pretrained writes, in order of preference.
_WEIGHT_FILES = (
    SAFETENSORS,
    SAFETENSORS + _SHARD_INDEX_SUFFIX,
    "pytorch_model.bin",
    "pytorch_model.bin" + _SHARD_INDEX_SUFFIX,
)
_CONFIG_PATTERNS = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "bpe.codes", "*.model")


def locate_weights(name: str, default_file: str = CLIP_WEIGHTS) -> str:
    """The URI of a file for ``clip``, or for a file or a directory. A Hub URI gets its commit."""
    if name == "clip":
        return f"{DEFAULT_CLIP}/{default_file}"
    uri = hub.pin_revision(name) if hub.is_on_hub(name) else storage.resolve_uri(name)
    for candidate in (uri, *(f"{uri}/{file}" for file in (default_file, *_WEIGHT_FILES))):
        if exists(candidate):
            return candidate
    raise UserError(f"{uri} is neither a file of weights nor a directory with {default_file}")


def get_sibling(uri: str, name: str) -> str:
    return posixpath.join(storage.get_parent(uri), name)


def exists(uri: str) -> bool:
    return hub.exists(uri) if hub.is_on_hub(uri) else storage.exists(uri)


def open_file(uri: str) -> AbstractContextManager[str]:
    """A local path with the file's content."""
    return storage.open_for_reading(hub.download_file(uri) if hub.is_on_hub(uri) else uri)


def read_json_object(uri: str) -> dict[str, Any]:
    with open_file(uri) as path:
        try:
            return dict(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError):
            raise UserError(f"{uri} is corrupt: it is not a JSON object") from None


def list_weight_files(uri: str) -> list[str]:
    """The shards that an index lists, or else ``uri`` alone."""
    if not uri.endswith(_SHARD_INDEX_SUFFIX):
        return [uri]
    weight_map = read_json_object(uri).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{uri} is corrupt: it has no weight_map")
    shards = sorted({get_sibling(uri, str(name)) for name in weight_map.values()})
    for shard in shards:
        if not exists(shard):
            raise UserError(f"{shard} is missing; {posixpath.basename(uri)} lists it")
    return shards


def list_config_files(weights_uri: str) -> list[str]:
    """The configuration and tokenizer files beside weights that are on a disk or on S3."""
    files = storage.list_files(storage.get_parent(weights_uri), recursive=False)
    return sorted(
        get_sibling(weights_uri, name)
        for name, _ in files
        if any(fnmatch(name, pattern) for pattern in _CONFIG_PATTERNS)
    )


@contextmanager
def open_config_directory(weights_uri: str) -> Iterator[str]:
    """A local directory with the configuration and tokenizer files beside ``weights_uri``."""
    parent = storage.get_parent(weights_uri)
    if hub.is_on_hub(parent):
        yield hub.download_directory(parent, _CONFIG_PATTERNS)
    elif storage.is_remote(parent):
        with tempfile.TemporaryDirectory(prefix="cm2ray-") as directory:
            for uri in list_config_files(weights_uri):
                storage.copy(uri, f"{directory}/{posixpath.basename(uri)}")
            yield directory
    else:
        yield parent
