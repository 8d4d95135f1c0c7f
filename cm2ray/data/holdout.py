"""Choosing training clips to hold out, for a manifest that has no labelled val."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from cm2ray.data.rows import Clip

_HELD_OUT_FRACTION = 0.25
# Fewer clips say less about a temperature than its default does.
_MIN_CLIP_COUNT = 10


def _group_clips(clips: Sequence[Clip]) -> dict[str, list[Clip]]:
    """By subject, or else by recording. A single recording is divided by cut clip."""
    subjects = [clip.subject for clip in clips]
    # A name from the manifest, unlike a path, stays the same when the data moves.
    first_ids: dict[str, str] = {}
    recordings = [
        first_ids.setdefault(next(iter(clip.sources.values())).recording.uri, clip.clip_id)
        for clip in clips
    ]
    candidates = (names for names in (subjects, recordings) if len(set(names)) > 1)
    # A recording's windows overlap, so they stay together.
    clip_names = [f"@{clip.window.row}" if clip.window else clip.clip_id for clip in clips]
    groups: dict[str, list[Clip]] = {}
    for name, clip in zip(next(candidates, clip_names), clips, strict=True):
        groups.setdefault(name, []).append(clip)
    return groups


def choose_held_out_rows(clips: Sequence[Clip], classes: Mapping[int, Hashable]) -> frozenset[int]:
    """About a quarter of the labelled ``clips``, or none if they are too few.

    ``classes`` has each row's class. Every sensor keeps a clip of every class that it has.
    """

    def count_classes(members: Sequence[Clip]) -> Counter[Hashable]:
        return Counter((name, classes[clip.row]) for clip in members for name in clip.sources)

    groups = _group_clips(sorted(clips, key=lambda clip: clip.clip_id))
    remaining_counts = count_classes(clips)
    rows: set[int] = set()
    for name in sorted(groups, key=lambda name: hashlib.sha256(name.encode()).digest()):
        counts = count_classes(groups[name])
        size_after = len(rows) + len(groups[name]) / 2
        is_needed = not rows or size_after <= _HELD_OUT_FRACTION * len(clips)
        if is_needed and all(count < remaining_counts[key] for key, count in counts.items()):
            remaining_counts.subtract(counts)
            rows.update(clip.row for clip in groups[name])
    return frozenset(rows if len(rows) >= _MIN_CLIP_COUNT else ())
