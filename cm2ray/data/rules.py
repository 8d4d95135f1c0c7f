"""The checks of a data set that need no decoding. Training runs them too."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from cm2ray.data.labels import find_similar_labels
from cm2ray.data.leakage import find_conflicting_targets, find_shared_frames
from cm2ray.data.manifest import Manifest, Problem
from cm2ray.data.rows import Clip
from cm2ray.data.task import get_target_cells
from cm2ray.errors import suggest_name, truncate_lines
from cm2ray.signals.recordings import NO_FILE, ClipRef, Source

_MAX_WARNINGS = 5
_COMMON_CLIP_COUNT = 100
# Each suggestion compares a label with every class, and a message shows only ten problems.
_MAX_SUGGESTIONS = 10


def find_missing_files(
    manifest: Manifest, refs: Mapping[Source, ClipRef | None]
) -> Iterator[Problem]:
    if all(refs.values()):
        return
    for clip in manifest.clips:
        for name in manifest.modalities:
            source = clip.sources.get(name)
            if source and refs[source] is None:
                yield build_unreadable_problem(clip, name, NO_FILE)


def build_unreadable_problem(clip: Clip, modality: str, reason: object) -> Problem:
    return Problem(
        clip.manifest_row, f"{modality}: {clip.sources[modality].recording.location}: {reason}"
    )


def list_unreadable_problems(
    clips: Sequence[Clip], errors: Mapping[str, Mapping[int, object]]
) -> list[Problem]:
    """``errors`` has the reasons, by modality and then by index in ``clips``."""
    return [
        build_unreadable_problem(clips[index], modality, reason)
        for modality, reasons in errors.items()
        for index, reason in reasons.items()
    ]


def build_recording_warning(clip: Clip, modality: str, warning: str) -> Problem:
    return build_unreadable_problem(clip, modality, warning)._replace(stops_training=False)


def summarize_recording_warnings(warnings: Iterable[tuple[Clip, str, str]]) -> list[str]:
    """A note from each clip, modality and warning. It names only the first row of a recording."""
    problems: dict[str, Problem] = {}
    for clip, modality, warning in warnings:
        problem = build_recording_warning(clip, modality, warning)
        problems.setdefault(problem.message, problem)
    return summarize_warnings(problems.values())


def summarize_warnings(problems: Iterable[Problem]) -> list[str]:
    """One note with the first of ``problems``, or none."""
    lines = [f"Warning: {problem}" for problem in dict.fromkeys(problems)]
    return [truncate_lines(lines, _MAX_WARNINGS)] if lines else []


def find_table_problems(manifest: Manifest, base_classes: Collection[str] = ()) -> list[Problem]:
    """The problems that the rows alone show, including their parsing errors."""
    problems = [*find_clip_problems(manifest), *find_label_problems(manifest)]
    if base_classes:
        problems += _find_unknown_labels(manifest.clips, base_classes)
    else:
        problems += _find_probable_typos(manifest.clips)
        problems += _find_classes_absent_from_train(manifest.clips)
    return problems


def find_update_problems(manifest: Manifest, base_classes: Collection[str]) -> list[Problem]:
    """Like ``find_table_problems``, for a manifest that may add classes to a base."""
    new_class_clips = [clip for clip in manifest.clips if clip.label not in base_classes]
    return [
        *find_clip_problems(manifest),
        *find_label_problems(manifest),
        *_find_misspelled_base_classes(manifest.clips, base_classes),
        *_find_classes_absent_from_train(new_class_clips),
    ]


def find_problems_with_events(manifest: Manifest, clips: list[Clip]) -> list[Problem]:
    """Like ``find_table_problems``. ``clips`` repeats each annotated row for each of its events."""
    return [
        *find_clip_problems(manifest),
        *_find_near_duplicate_labels(clips),
        *find_conflicting_targets(manifest, [clip.label for clip in manifest.clips]),
        *_find_probable_typos(clips),
        *_find_classes_absent_from_train(clips),
    ]


def find_label_problems(manifest: Manifest) -> list[Problem]:
    """The label problems that invalidate any result, in whichever split they occur."""
    labels = [clip.label for clip in manifest.clips]
    return [
        *_find_near_duplicate_labels(manifest.clips),
        *find_conflicting_targets(manifest, labels),
    ]


def find_target_problems(manifest: Manifest, columns: Sequence[str]) -> list[Problem]:
    """Like ``find_label_problems``, for a task whose targets are in ``columns``."""
    if not manifest.clips:
        return []
    targets = [", ".join(row) if any(row) else "" for row in get_target_cells(manifest, columns)]
    return list(find_conflicting_targets(manifest, targets))


def find_clip_problems(manifest: Manifest) -> list[Problem]:
    """The problems that do not concern the labels."""
    return [
        *manifest.problems,
        *_find_duplicate_ids(manifest.clips),
        *_find_subjects_across_splits(manifest.clips),
        *find_shared_frames(manifest),
    ]


def find_insufficient_data(
    clips: Iterable[Clip],
    by_sensor: Mapping[str, Iterable[Clip]],
    learned: Collection[str] = (),
    table_rows: Collection[int] = (),
) -> Iterator[Problem]:
    """Check the minimum data that any training needs.

    ``by_sensor`` has the clips that each sensor can read, in training order. ``learned`` names
    the sensors that a base model already has. ``table_rows`` have scores in a teacher's table.
    """
    train_classes = {clip.label for clip in clips if clip.split == "train"} - {""}
    if not (learned or table_rows) and len(train_classes) < 2:
        yield Problem(
            None,
            "train needs at least 2 classes, in a column named label. Only a sensor that is "
            "added with base= or teacher= can do without",
        )
        return
    teacher_rows = set(table_rows)
    for name, sensor_clips in by_sensor.items():
        train_clips = [clip for clip in sensor_clips if clip.split == "train"]
        supervised_count = sum(1 for clip in train_clips if clip.label or clip.row in teacher_rows)
        if name not in learned and supervised_count < 2:
            message = f"train needs at least 2 labelled clips with a readable {name}"
            if learned or teacher_rows:
                message += ", or clips that an earlier sensor saw too"
            yield Problem(None, message)
        teacher_rows.update(clip.row for clip in train_clips)


def _find_duplicate_ids(clips: list[Clip]) -> Iterator[Problem]:
    first_rows: dict[str, int] = {}
    for clip in clips:
        first_row = first_rows.setdefault(clip.clip_id, clip.manifest_row)
        if first_row != clip.manifest_row:
            yield Problem(
                clip.manifest_row, f"clip_id {clip.clip_id!r} is also that of row {first_row}"
            )


def _find_first_rows(clips: list[Clip]) -> dict[str, int]:
    """The first row of each label."""
    return {clip.label: clip.manifest_row for clip in reversed(clips)}


def _fold_case_and_spacing(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())


def _find_near_duplicate_labels(clips: list[Clip]) -> Iterator[Problem]:
    """Labels that the text encoder reads as the same sentence, and so cannot distinguish."""
    first_rows = _find_first_rows(clips)
    most_common_spellings: dict[str, str] = {}
    for label, _ in Counter(clip.label for clip in clips).most_common():
        other = most_common_spellings.setdefault(_fold_case_and_spacing(label), label)
        if other != label:
            yield Problem(
                first_rows[label],
                f"the label {label!r} differs from {other!r} (row {first_rows[other]}) "
                "only by case or spacing",
            )


def _find_probable_typos(clips: list[Clip]) -> Iterator[Problem]:
    counts = Counter(clip.label for clip in clips)
    first_rows = _find_first_rows(clips)
    for label, other in find_similar_labels(counts):
        # Those that differ only by case or spacing are reported as errors.
        if _fold_case_and_spacing(label) != _fold_case_and_spacing(other):
            message = (
                f"the label {label!r} ({counts[label]} clips) may be a misspelling of {other!r} "
                f"({counts[other]} clips). They count as two classes"
            )
            yield Problem(first_rows[label], message, stops_training=False)


def _find_unknown_labels(clips: list[Clip], classes: Collection[str]) -> Iterator[Problem]:
    counts = Counter(clip.label for clip in clips)
    first_rows = _find_first_rows(clips)
    unknown_labels = sorted(counts.keys() - {"", *classes}, key=first_rows.__getitem__)
    for index, label in enumerate(unknown_labels):
        suggestion = suggest_name(label, classes) if index < _MAX_SUGGESTIONS else ""
        yield Problem(
            first_rows[label],
            f"the base does not know the label {label!r} ({counts[label]} clips), and cannot gain "
            f"classes here.{suggestion} Rename it, or add it first with `cm2ray update`",
        )


def _find_misspelled_base_classes(clips: list[Clip], classes: Collection[str]) -> Iterator[Problem]:
    first_rows = _find_first_rows(clips)
    new_labels = first_rows.keys() - {"", *classes}
    classes_by_form = {_fold_case_and_spacing(label): label for label in classes}
    for label in sorted(new_labels):
        if other := classes_by_form.get(_fold_case_and_spacing(label)):
            message = f"{label!r} differs from the base's label {other!r} only by case or spacing"
            yield Problem(first_rows[label], message)
    # A misspelling is searched among rare labels, so the base's count as common.
    counts = dict.fromkeys(new_labels, 1) | dict.fromkeys(classes, _COMMON_CLIP_COUNT)
    for label, other in find_similar_labels(counts):
        if label in new_labels:
            message = f"the label {label!r} becomes a class, but may be a misspelling of {other!r}"
            yield Problem(first_rows[label], message, stops_training=False)


def _find_classes_absent_from_train(clips: list[Clip]) -> Iterator[Problem]:
    seen = {clip.label for clip in clips if clip.split == "train"} - {""}
    if not seen:
        return
    for clip in clips:
        if clip.label and clip.label not in seen:
            seen.add(clip.label)
            message = f"the class {clip.label!r} is absent from train, so its clips count as wrong"
            yield Problem(clip.manifest_row, message, stops_training=False)


def _find_subjects_across_splits(clips: list[Clip]) -> Iterator[Problem]:
    train_subjects = {clip.subject for clip in clips if clip.split == "train"} - {""}
    reported = set()
    for clip in clips:
        key = clip.subject, clip.split
        if clip.split != "train" and clip.subject in train_subjects and key not in reported:
            reported.add(key)
            description = f"the subject {clip.subject!r} is in both train and {clip.split}"
            message = f"{description}, so the results do not show how new people fare"
            yield Problem(clip.manifest_row, message, stops_training=False)
