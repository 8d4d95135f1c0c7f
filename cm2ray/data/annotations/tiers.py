"""The alternative sets of annotations in one file, and selecting one of them."""

import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cm2ray.data.timing import Annotation
from cm2ray.errors import UserError, suggest_name
from cm2ray.signals.kinds import get_file_kind

_MAX_LISTED_TIERS = 30


class StatedAnnotations(NamedTuple):
    """Ranges in seconds as a file states them. A point event's ``end`` equals its ``start``."""

    annotations: list[Annotation]
    warnings: Sequence[str] = ()


class Tier(NamedTuple):
    """An ELAN tier, a BORIS observation, or the like. Only the selected one is read.

    ``name_parts`` is empty in a format without tiers. ``recordings`` are the paths of the
    recordings that the file links to this tier.
    """

    name_parts: tuple[str, ...]
    read: Callable[[], StatedAnnotations]
    recordings: Sequence[str] = ()
    is_empty: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.name_parts)

    def has_name(self, name: str) -> bool:
        names = map(_normalize_name, (self.name, *self.name_parts))
        return _normalize_name(name) in names


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def get_base_name(path: str) -> str:
    """The last component of a POSIX or Windows path."""
    return posixpath.basename(path.replace("\\", "/"))


def _build_recording_key(path: str) -> str:
    """The key has no suffix, so that a converted recording still matches."""
    name = get_base_name(path)
    if get_file_kind(name):
        name, _ = posixpath.splitext(name)
    return _normalize_name(name).casefold()


def _list_names(tiers: Sequence[Tier]) -> str:
    listing = ", ".join(repr(tier.name) for tier in tiers[:_MAX_LISTED_TIERS])
    if len(tiers) > _MAX_LISTED_TIERS:
        listing += f" and {len(tiers) - _MAX_LISTED_TIERS} more"
    return listing


def _select_by_name(tiers: Sequence[Tier], name: str) -> list[Tier]:
    if named_tiers := [tier for tier in tiers if tier.has_name(name)]:
        return named_tiers
    if not any(tier.name for tier in tiers):
        raise UserError(f"it has no tiers, so {name!r} cannot be selected")
    suggestion = suggest_name(name, (tier.name for tier in tiers))
    raise UserError(
        f"it has no tier or observation {name!r}, only {_list_names(tiers)}.{suggestion}"
    )


def _select_by_recording(tiers: Sequence[Tier], recording_names: Sequence[str]) -> list[Tier]:
    keys = set(map(_build_recording_key, recording_names))
    return [tier for tier in tiers if keys.intersection(map(_build_recording_key, tier.recordings))]


def select_tier(tiers: Sequence[Tier], name: str, recording_names: Sequence[str]) -> Tier:
    """A complete ``name`` decides. A part of a name selects among the recording's own tiers."""
    candidates = [tier for tier in tiers if name and tier.name == name]
    if not candidates:
        candidates = _select_by_recording(tiers, recording_names) or list(tiers)
    if name and not all(tier.is_empty for tier in candidates):
        candidates = _select_by_name(candidates, name)
    # ELAN adds an empty default tier to each new file.
    if len({tuple(tier.recordings) for tier in candidates}) == 1:
        candidates = [tier for tier in candidates if not tier.is_empty] or candidates[:1]
    if len(candidates) > 1:
        raise UserError(
            f"it has {len(candidates)} tiers or observations: {_list_names(candidates)}. Select "
            "one with annotations.tier (--tier in check), or write FILE#NAME in the manifest"
        )
    return candidates[0]
