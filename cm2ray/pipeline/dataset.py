"""A validated manifest, with each clip identified by its content."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from cm2ray import storage
from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.signals.recordings import ClipRef

EXCLUDE_ADVICE = "\nTo train without these clips, and record that, add unreadable=exclude."


@dataclass(frozen=True)
class Dataset:
    """``refs`` and ``excluded`` are keyed by modality and then by row. The latter has the reasons.

    ``base_modalities`` are those that the new model keeps from a base. ``held_out_rows`` are
    the manifest's training clips that count as val here. ``teacher_probabilities`` come from
    the table of another model, by row.
    """

    manifest: Manifest
    refs: dict[str, dict[int, ClipRef]]
    excluded: dict[str, dict[int, str]]
    notes: list[str]
    classes: list[str] = field(default_factory=list)
    base_modalities: list[str] = field(default_factory=list)
    held_out_rows: frozenset[int] = frozenset()
    teacher_probabilities: dict[int, np.ndarray] = field(default_factory=dict)

    @property
    def clips(self) -> list[Clip]:
        return self.manifest.clips

    @property
    def sensors(self) -> list[str]:
        """The modalities that have any clip."""
        return [name for name, refs in self.refs.items() if refs]

    @property
    def new_sensors(self) -> list[str]:
        return [name for name in self.refs if name not in self.base_modalities]

    @cached_property
    def distinct_refs(self) -> dict[str, list[ClipRef]]:
        """Each modality's distinct clips, in an order that does not depend on the manifest's."""
        return {name: sorted(set(refs.values())) for name, refs in self.refs.items()}

    @cached_property
    def fingerprint(self) -> str:
        rows = [(clip.clip_id, clip.label, clip.split) for clip in self.clips]
        keys = [self.join_clip_keys(self.clips, name) for name in self.refs]
        return storage.compute_digest([rows, *keys])

    def select_clips(self, modality: str, *splits: str) -> list[Clip]:
        """The clips that have ``modality``, in any of ``splits`` if those are given."""
        refs = self.refs[modality]
        clips = (clip for clip in self.clips if clip.row in refs)
        return [clip for clip in clips if not splits or clip.split in splits]

    def get_split_mask(self, split: str) -> np.ndarray:
        return np.array([clip.split == split for clip in self.clips])

    def get_refs(self, clips: Iterable[Clip], modality: str) -> list[ClipRef | None]:
        refs = self.refs[modality]
        return [refs.get(clip.row) for clip in clips]

    def select_distinct_refs(self, clips: Iterable[Clip], modality: str) -> list[ClipRef]:
        """Those of ``distinct_refs`` that ``clips`` use."""
        used_refs = set(self.get_refs(clips, modality))
        return [ref for ref in self.distinct_refs[modality] if ref in used_refs]

    def select_training_refs(self, modality: str) -> list[ClipRef]:
        """The clips that statistics come from. Held-out rows count, so features are shared."""
        clips = self.select_clips(modality)
        clips = [clip for clip in clips if clip.split == "train" or clip.row in self.held_out_rows]
        return self.select_distinct_refs(clips, modality)

    def join_clip_keys(self, clips: Iterable[Clip], modality: str) -> str:
        return join_keys(self.get_refs(clips, modality))

    def exclude_clips(self, errors: Mapping[str, Mapping[str, str]]) -> Dataset:
        """``errors`` has the reasons, by modality and then by clip key."""
        refs = {}
        excluded = {}
        for name, refs_by_row in self.refs.items():
            reasons = errors.get(name, {})
            items = refs_by_row.items()
            refs[name] = {row: ref for row, ref in items if ref.key not in reasons}
            reasons_by_row = {row: reasons[ref.key] for row, ref in items if ref.key in reasons}
            excluded[name] = self.excluded[name] | reasons_by_row
        return replace(self, refs=refs, excluded=excluded)

    def list_exclusions(self) -> list[dict[str, Any]]:
        """The content of ``excluded.json``."""
        return [
            {
                "row": clip.manifest_row,
                "clip_id": clip.clip_id,
                "split": clip.split,
                "modality": name,
                "reason": reasons[clip.row],
            }
            for name, reasons in self.excluded.items()
            for clip in self.clips
            if clip.row in reasons
        ]

    def hold_out_rows(self, rows: frozenset[int]) -> Dataset:
        """A recording's ignored windows go with its other ones."""
        recording_rows = {clip.manifest_row for clip in self.clips if clip.row in rows}
        rows = frozenset(clip.row for clip in self.clips if clip.manifest_row in recording_rows)
        clips = [replace(clip, split="val") if clip.row in rows else clip for clip in self.clips]
        return replace(self, manifest=replace(self.manifest, clips=clips), held_out_rows=rows)

    def keep_labels(self, rows: Collection[int]) -> Dataset:
        """The same clips, with labels only in ``rows``."""
        clips = [clip if clip.row in rows else replace(clip, label="") for clip in self.clips]
        return replace(self, manifest=replace(self.manifest, clips=clips))


def join_keys(refs: Iterable[ClipRef | None]) -> str:
    """A list of clips as a cache key holds it."""
    return ",".join([ref.key if ref else "" for ref in refs])
