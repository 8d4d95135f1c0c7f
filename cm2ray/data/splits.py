"""A repeatable split for a manifest that has none."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence

from cm2ray.data.rows import Clip

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HELD_OUT_FRACTION = 0.15


def assign_splits(
    clips: Sequence[Clip],
    classes: Sequence[str],
    recordings: Mapping[int, Sequence[str]],
    usages: Mapping[int, str | None],
) -> str:
    """Set each clip's split, and return a note that describes the assignment.

    Clips of one subject or, without subjects, of one recording stay together. ``recordings`` has
    the names of each row's files. ``usages`` has, by row, the split in which an existing model saw
    the clip; such a clip never goes to test. The result does not depend on the order of the rows.
    """
    by_subject = len({clip.subject for clip in clips} - {""}) > 1
    groups = _group_clips(clips, recordings, by_subject)

    # Groups of a single class are stratified by class, so that each split has every class.
    class_by_row = {clip.row: name for clip, name in zip(clips, classes, strict=True)}
    strata: dict[str | None, list[str]] = {}
    for name, members in groups.items():
        labels = {class_by_row[clip.row] for clip in members}
        is_stratified = len(labels) == 1 and (not by_subject or "" in labels)
        stratum = labels.pop() if is_stratified else None
        strata.setdefault(stratum, []).append(name)
    has_held_out = False
    for stratum, group_names in sorted(strata.items(), key=lambda item: item[0] == ""):
        # Unlabelled clips measure only agreement, so they all train if labelled clips are held out.
        if stratum == "" and has_held_out:
            continue
        group_names.sort(key=lambda name: hashlib.sha256(name.encode()).digest())
        held_out_count = max(round(_HELD_OUT_FRACTION * len(group_names)), 1)
        group_usages = {
            name: {usages.get(clip.row) for clip in groups[name]} for name in group_names
        }
        for name, split in _choose_held_out(group_usages, held_out_count):
            has_held_out = True
            for clip in groups[name]:
                clip.split = split

    counts = Counter(clip.split for clip in clips)
    sizes = ", ".join(f"{counts[split]} {split}" for split in SPLITS)
    unit = "subject" if by_subject else "source recording"
    return f"The manifest has no split column, so its clips were split by {unit}: {sizes}."


def _group_clips(
    clips: Sequence[Clip], recordings: Mapping[int, Sequence[str]], by_subject: bool
) -> dict[str, list[Clip]]:
    """Group clips by a common subject or recording, with union-find. A root is its smallest key."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    def list_keys(clip: Clip) -> list[str]:
        if by_subject and clip.subject:
            return [f"subject {clip.subject}"]
        return list(recordings[clip.row])

    for clip in clips:
        roots = {find_root(key) for key in list_keys(clip)}
        parents.update(dict.fromkeys(roots, min(roots)))
    groups: dict[str, list[Clip]] = {}
    for clip in clips:
        root = find_root(list_keys(clip)[0])
        groups.setdefault(root, []).append(clip)
    return groups


def _choose_held_out(usages: Mapping[str, set[str | None]], count: int) -> list[tuple[str, str]]:
    """Up to ``count`` groups for val and for test, in the order of ``usages``. One always trains.

    A model's earlier val groups stay in val, and test gets only groups that it has not seen.
    """
    unseen = [name for name, usage in usages.items() if usage == {None}]
    trained = [name for name, usage in usages.items() if "train" in usage]
    validated = [name for name, usage in usages.items() if "val" in usage and "train" not in usage]
    # Unseen groups are kept for test while val can take groups that the model was trained on.
    spare_count = max(len(unseen) - count, 0) if trained else len(unseen)
    val = [*validated, *unseen[:spare_count], *trained][:count]
    val_names = set(val)
    test = [name for name in unseen if name not in val_names][:count]
    held_out = [(name, "val") for name in val] + [(name, "test") for name in test]
    return held_out[: len(usages) - 1]
