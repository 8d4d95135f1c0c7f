"""The checks that keep training data out of held-out results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.overlaps import OverlapIndex
from cm2ray.data.provenance import TrainingHistory, encode_training_record
from cm2ray.data.rows import Clip
from cm2ray.data.splits import SPLITS
from cm2ray.signals.spans import Span

_LISTED_ROWS = 5
NO_RECORD_NOTE = (
    "Part of this model has no record of its training data, so its training clips cannot be "
    "detected in test. Run its training command again to add the record."
)


class _IndexEntry(NamedTuple):
    fingerprint: str
    span: Span
    clip: Clip


def find_shared_frames(manifest: Manifest) -> Iterator[Problem]:
    """A clip that has frames in common with a clip of another split, under any file name."""
    problems: dict[int, Problem] = {}
    fingerprints = manifest.get_fingerprints()
    for name in manifest.videos:
        by_split: dict[str, list[_IndexEntry]] = {split: [] for split in SPLITS}
        for clip in manifest.clips:
            if source := clip.sources.get(name):
                entry = _IndexEntry(fingerprints[source.recording.uri], source.span, clip)
                by_split[clip.split].append(entry)
        for earlier_split, later_split in combinations(SPLITS, 2):
            later_keys = {entry.fingerprint for entry in by_split[later_split]}
            index = OverlapIndex(
                entry for entry in by_split[earlier_split] if entry.fingerprint in later_keys
            )
            for fingerprint, _, clip in by_split[later_split]:
                if other := index.find_overlap(fingerprint, clip.sources[name]):
                    problems.setdefault(clip.manifest_row, _describe_overlap(name, clip, other))
    yield from problems.values()


def _describe_overlap(name: str, clip: Clip, other: Clip) -> Problem:
    source, other_source = clip.sources[name], other.sources[name]
    verb = "is the same as" if source.span == other_source.span else "overlaps"
    message = f"{name}: this {clip.split} clip {verb} the {other.split} clip of row {other.manifest_row}"
    if source.recording.uri != other_source.recording.uri:
        message += ", whose file has the same content"
    return Problem(clip.manifest_row, message)


def find_conflicting_targets(manifest: Manifest, targets: Sequence[str]) -> Iterator[Problem]:
    """Rows that are one clip with different ``targets``. An empty target is no conflict.

    A CM²-Net sensor predicts alone, so each is compared alone. CM3T's inputs count together.
    """
    fingerprints = manifest.get_fingerprints()
    first_rows: dict[tuple, tuple[int, str]] = {}
    for clip, target in zip(manifest.clips, targets, strict=True):
        side_inputs = tuple(
            (clip.sources.get(name), clip.extra.get(f"{name}_speaker"))
            for name in manifest.side_modalities
        )
        for name in manifest.videos:
            source = clip.sources.get(name)
            if not (target and source):
                continue
            recording, span = source
            key = name, fingerprints[recording.uri], recording.track, span, side_inputs
            first_row, first_target = first_rows.setdefault(key, (clip.manifest_row, target))
            if first_target != target:
                message = (
                    f"{name}: this is the same clip as in row {first_row}, but it has {target!r} "
                    f"and that row has {first_target!r}"
                )
                if source.span == Span():
                    message += (
                        ". Both are the entire file; if they are parts of it, name the columns of "
                        "their ranges 'start' and 'end'"
                    )
                yield Problem(clip.manifest_row, message)
                break


def record_training_data(manifest: Manifest, salt: bytes) -> bytes:
    fingerprints = manifest.get_fingerprints()
    clips = manifest.list_uncut_clips()
    subjects = ((clip.split, clip.subject) for clip in clips)
    contents = (
        (clip.split, content)
        for clip in clips
        for content in manifest.get_contents(clip, fingerprints)
    )
    return encode_training_record(salt, subjects, contents)


def find_trained_clips(
    manifest: Manifest, history: TrainingHistory, include_trained_subjects: bool = False
) -> dict[int, str]:
    """By row, the split in which the model saw a clip's frames or its subject.

    If the manifest itself has a subject in that split, the within-subject test is intentional,
    and only the frames are compared.
    """
    if not history:
        return {}
    fingerprints = manifest.get_fingerprints()
    splits_by_subject: dict[str, set[str]] = {}
    for clip in manifest.clips:
        splits_by_subject.setdefault(clip.subject, set()).add(clip.split)
    subject_usages = {}
    for subject, splits in splits_by_subject.items():
        usage = history.find_subject(subject)
        if usage not in splits and not include_trained_subjects:
            subject_usages[subject] = usage
    usages: dict[int, str] = {}
    for clip in manifest.clips:
        content_usage = history.find_content(manifest.get_contents(clip, fingerprints))
        if usage := subject_usages.get(clip.subject) or content_usage:
            usages[clip.row] = usage
    return usages


def exclude_trained_clips(manifest: Manifest, usages: Mapping[int, str], owner: str) -> Manifest:
    """Remove the test clips in ``usages``, with a note that ``owner`` was trained on them."""
    rows = [clip.row for clip in manifest.clips if clip.split == "test" and clip.row in usages]
    if not rows:
        return manifest
    clips = [clip for clip in manifest.clips if clip.split != "test" or clip.row not in usages]
    listing = ", ".join(map(str, rows[:_LISTED_ROWS]))
    if len(rows) > _LISTED_ROWS:
        listing += ", ..."
    note = (
        f"{len(rows)} test clip(s) are excluded, because {owner} was trained on their frames or "
        f"on a subject of the same name (rows {listing})."
    )
    return replace(manifest, clips=clips, notes=[*manifest.notes, note])


def describe_trained_clips(
    clips: Sequence[Clip], usages: Mapping[int, str], owner: str
) -> list[str]:
    """A note on the ``clips`` whose results are not held out, if any."""
    count = sum(usages.get(clip.row) == "train" for clip in clips)
    if not count:
        return []
    return [
        f"{owner} was trained on the frames or subjects of {count} of these {len(clips)} clips. "
        "Only test results are held out."
    ]
