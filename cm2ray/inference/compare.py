"""``cm2ray compare``: what a new model fixed and regressed on a manifest."""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from cm2ray.data.rows import Clip
from cm2ray.errors import UserError
from cm2ray.evaluation.comparison import Outcome, summarize_groups, summarize_outcomes
from cm2ray.evaluation.event_metrics import MIN_OVERLAP, EventComparison
from cm2ray.evaluation.scores import has_scores
from cm2ray.evaluation.segments import Segment
from cm2ray.evaluation.window_sequences import AnnotatedWindows
from cm2ray.inference.evaluate import EvaluationOptions, ScoredManifest, score_manifest
from cm2ray.inference.progress import ProgressCallback, ignore_progress


class ModelComparison(NamedTuple):
    """``content`` is what ``--json`` prints."""

    content: dict[str, Any]
    notes: list[str]


class _Predictions(NamedTuple):
    """One subset's results, by row of the manifest. A row without a score has no entry."""

    labels: dict[int, str]
    events: dict[int, EventComparison]


def compare_models(
    old_path: str,
    new_path: str,
    manifest_path: str,
    options: EvaluationOptions,
    tolerance: float,
    on_progress: ProgressCallback = ignore_progress,
) -> ModelComparison:
    """The new model passes unless it loses more than ``tolerance`` points with all its sensors."""
    old = _score_model(old_path, manifest_path, options, on_progress)
    new = _score_model(new_path, manifest_path, options, on_progress)
    old_rows = {clip.row for clip in old.manifest.list_uncut_clips()}
    new_clips = new.manifest.list_uncut_clips()
    clips = [clip for clip in new_clips if clip.row in old_rows]
    notes = list(dict.fromkeys(old.notes + new.notes))
    if omitted_count := len(old_rows) + len(new_clips) - 2 * len(clips):
        notes.append(
            f"{omitted_count} row(s) can be evaluated for only one model, and are left out."
        )

    def list_outcomes(old_subset: str, new_subset: str) -> list[Outcome]:
        predictions = _predict_rows(old, old_subset), _predict_rows(new, new_subset)
        return [outcome for clip in clips for outcome in _pair_row(clip, *predictions)]

    outcomes = list_outcomes(list(old.scores)[-1], list(new.scores)[-1])
    if not outcomes:
        raise UserError(
            f"{new.manifest.uri} has no labelled clip or event to compare the models on"
        )
    by_subset = {name: list_outcomes(name, name) for name in old.scores if name in new.scores}
    summary = summarize_outcomes(outcomes)
    content = summary | {
        "passed": summary["difference"] >= -tolerance,
        "by_class": summarize_groups(outcomes, lambda each: each.label or each.old or each.new),
        "by_subject": summarize_groups(outcomes, attrgetter("subject")),
        "by_sensor": {name: summarize_outcomes(each) for name, each in by_subset.items() if each},
        "changes": [each._asdict() | {"change": each.change} for each in outcomes if each.change],
    }
    return ModelComparison(content, notes)


def _score_model(
    path: str, manifest_path: str, options: EvaluationOptions, on_progress: ProgressCallback
) -> ScoredManifest:
    scored = score_manifest(path, manifest_path, options, on_progress)
    if scored.metadata.task.kind != "single_label":
        raise UserError(f"{path}: compare needs a model whose task is single_label")
    return scored


def _predict_rows(scored: ScoredManifest, subset: str) -> _Predictions:
    manifest, metadata = scored.manifest, scored.metadata
    scores = scored.scores[subset]
    rows = zip(manifest.clips, scores.argmax(1), has_scores(scores), strict=True)
    classes = metadata.task.classes[0]
    labels = {clip.row: classes[index] for clip, index, is_scored in rows if is_scored}
    if not manifest.layout:
        return _Predictions(labels, {})
    model = metadata.build_event_model(subset, manifest.layout.window, manifest.layout.step)
    windows = AnnotatedWindows.from_clips(manifest, manifest.clips)
    comparisons = windows.compare_recordings(scores.__getitem__, model)
    return _Predictions(labels, {recording.clip.row: each for recording, each in comparisons})


def _pair_row(clip: Clip, old: _Predictions, new: _Predictions) -> Iterator[Outcome]:
    create_outcome = partial(Outcome, clip.row, clip.clip_id, clip.subject)
    if clip.label and (clip.row in old.labels or clip.row in new.labels):
        yield create_outcome(clip.label, old.labels.get(clip.row, ""), new.labels.get(clip.row, ""))
    old_events, new_events = old.events.get(clip.row), new.events.get(clip.row)
    if not (old_events and new_events):
        return
    old_matches, new_matches = dict(old_events.matches), dict(new_events.matches)
    for index, (start, end, label) in enumerate(new_events.expected):
        old_label = label if index in old_matches else ""
        new_label = label if index in new_matches else ""
        yield create_outcome(label, old_label, new_label, start, end)
    for old_label, new_label, event in _pair_false_events(old_events, new_events):
        yield create_outcome("", old_label, new_label, event.start, event.end)


def _pair_false_events(
    old: EventComparison, new: EventComparison
) -> Iterator[tuple[str, str, Segment]]:
    """Each model's label, with the event. A false event that both models give comes once."""
    remaining = old.false_positives[::-1]
    for event in new.false_positives:
        while remaining and remaining[-1].end <= event.start:
            old_event = remaining.pop()
            yield old_event.label, "", old_event
        old_label = ""
        if remaining and _is_same_event(remaining[-1], event):
            old_label = remaining.pop().label
        yield old_label, event.label, event
    yield from ((event.label, "", event) for event in reversed(remaining))


def _is_same_event(first: Segment, second: Segment) -> bool:
    intersection = min(first.end, second.end) - max(first.start, second.start)
    union = max(first.end, second.end) - min(first.start, second.start)
    return intersection >= MIN_OVERLAP * union
