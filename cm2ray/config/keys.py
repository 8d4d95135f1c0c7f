"""The settings' dotted names."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any

from cm2ray.config.schema import SettingsSchema
from cm2ray.data.settings import SideSettings

_MAX_COMPARED_KEY_LENGTH = 200


def list_known_keys() -> list[str]:
    """Every setting's dotted name."""

    def iterate_keys(name: str, annotation: Any) -> Iterator[str]:
        if not is_dataclass(annotation):
            yield name
            return
        for field in fields(annotation):
            yield from iterate_keys(f"{name}.{field.metadata.get('alias', field.name)}", field.type)

    keys = [
        key
        for name, info in SettingsSchema.model_fields.items()
        for key in iterate_keys(name, info.annotation)
    ]
    return keys + list(iterate_keys("sides.NAME", SideSettings))


def find_nearest_key(key: str) -> str:
    """Compare full keys and their last components: ``epsilon`` matches ``loss.epsilon``."""
    key = key[:_MAX_COMPARED_KEY_LENGTH]
    last_component = key.rpartition(".")[2]
    if last_component in SettingsSchema.model_fields:
        return last_component
    spellings = {known.rpartition(".")[2]: known for known in reversed(list_known_keys())}
    spellings |= {known: known for known in list_known_keys()}
    spellings |= {section: section for section in SettingsSchema.model_fields}
    nearest = get_close_matches(key, spellings, n=1, cutoff=0.8)
    if not nearest:
        nearest = get_close_matches(last_component, spellings, n=1, cutoff=0)
    return spellings[nearest[0]]
