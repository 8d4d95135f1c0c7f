"""Predictions for clips, or timelines for recordings, as a table with the manifest's columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from cm2ray.data.rows import Clip
from cm2ray.data.side_alignment import get_speaker
from cm2ray.data.task import Task
from cm2ray.errors import UserError
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.evaluation.segments import WindowSettings
from cm2ray.inference.clip_scoring import ClipScorer
from cm2ray.inference.events import find_events
from cm2ray.inference.inputs import list_option_names
from cm2ray.inference.prediction import Prediction, PredictionBuilder
from cm2ray.inference.progress import ScoringProgress
from cm2ray.inference.sliding_window import find_segments
from cm2ray.model.model import Model
from cm2ray.signals.settings import Views
from cm2ray.signals.spans import Span

Row = dict[str, Any]
Columns = dict[str, pa.DataType]

_TEXT = pa.string()
_NUMBER = pa.float64()
_PROBABILITIES = pa.map_(_TEXT, pa.float32())
_CLIP_COLUMNS = {"row": pa.int64(), "clip_id": _TEXT, "subject": _TEXT, "label": _TEXT}
_SOURCE_COLUMNS = {"file": _TEXT, "start": _NUMBER, "end": _NUMBER, "unit": _TEXT}
_LABEL_COLUMNS = {"predicted": _TEXT, "confidence": _NUMBER}


@dataclass(frozen=True)
class ScoreRequest:
    """With ``windows``, a clip gives a row for each segment or event, and otherwise one row."""

    modalities: Sequence[str]
    views: Views
    windows: WindowSettings | None
    as_events: bool = False

    def build_table(self, model: Model, clips: Sequence[Clip]) -> pa.Table:
        input_columns = dict(_CLIP_COLUMNS)
        for name in self.modalities:
            input_columns |= {f"{name}_{key}": kind for key, kind in _SOURCE_COLUMNS.items()}
        if self.windows:
            result_columns = {"start": _NUMBER, "end": _NUMBER, **_LABEL_COLUMNS}
            results = self._predict_segments(model, clips, self.windows)
        else:
            result_columns = {"sensors": _TEXT, **_get_prediction_columns(model.task)}
            results = self._predict_clips(model, clips)
        result_columns |= {"notes": _TEXT, "error": _TEXT}
        # A manifest's column gets a prefix if the table has a column of that name.
        extra_names = {}
        for name in clips[0].extra:
            is_taken = name in input_columns or name in result_columns
            extra_names[f"manifest_{name}" if is_taken else name] = name
        rows = []
        for clip, result in results:
            extra_cells = {column: clip.extra[name] for column, name in extra_names.items()}
            rows.append(result | self._describe_clip(clip) | extra_cells)
        columns = input_columns | dict.fromkeys(extra_names, _TEXT) | result_columns
        return pa.Table.from_pylist(rows, pa.schema(columns))

    def _describe_clip(self, clip: Clip) -> Row:
        row: Row = {
            "row": clip.row or None,
            "clip_id": clip.clip_id,
            "subject": clip.subject,
            "label": clip.label,
        }
        for name in filter(clip.sources.__contains__, self.modalities):
            recording, span = clip.sources[name]
            row[f"{name}_file"] = recording.location
            if span != Span() and span.unit != "shift":
                row |= {f"{name}_{key}": value for key, value in span._asdict().items()}
        return row

    def _predict_clips(self, model: Model, clips: Sequence[Clip]) -> Iterator[tuple[Clip, Row]]:
        progress = ScoringProgress(clips, self.modalities)
        scores = ClipScorer(model, clips, progress, self.views).compute_scores().combined
        builder = PredictionBuilder(model.metadata)
        for index, clip in enumerate(clips):
            errors = [
                f"{name}: {clip.sources[name].recording.location}: {reasons[index]}"
                for name, reasons in progress.errors.items()
                if index in reasons
            ]
            modalities = progress.get_used_modalities(index)
            notes = progress.get_notes(index)
            row = {}
            if modalities or notes:
                prediction = builder.build_prediction(scores[index], modalities, notes)
                row = _convert_prediction(prediction, model.task)
            elif not errors:
                errors = [f"it names no file for {' or '.join(model.metadata.signals)}"]
            yield clip, row | {"error": "; ".join(errors) or None}

    def _predict_segments(
        self, model: Model, clips: Sequence[Clip], windows: WindowSettings
    ) -> Iterator[tuple[Clip, Row]]:
        option_names = list_option_names(model)
        find = find_events if self.as_events else find_segments
        for clip in clips:
            inputs: dict[str, object] = dict.fromkeys(model.modalities)
            for name in filter(clip.sources.__contains__, self.modalities):
                recording = clip.sources[name].recording
                inputs[name] = recording.location
                inputs[f"{name}_fps"] = recording.fps
                if f"{name}_speaker" in option_names:
                    inputs[f"{name}_speaker"] = get_speaker(clip, name)
            try:
                timeline = find(model, inputs, windows, self.views, clocks=clip.clocks)
            except UserError as error:
                yield clip, {"error": str(error)}
                continue
            notes = " ".join(timeline.notes) or None
            if not timeline.segments:
                # A recording without events must still show that it was scored.
                yield clip, {"notes": notes}
            for start, end, label, confidence in timeline:
                row = {"start": start, "end": end, "predicted": label, "confidence": confidence}
                yield clip, row | {"notes": notes}


def _get_prediction_columns(task: Task) -> Columns:
    head_names = [f"predicted_{column}" for column in task.columns]
    match task.kind:
        case "single_label":
            return _LABEL_COLUMNS | {"probabilities": _PROBABILITIES}
        case "verb_noun":
            head_columns = dict.fromkeys(head_names, _TEXT)
            return _LABEL_COLUMNS | {"probabilities": _PROBABILITIES} | head_columns
        case "multi_label":
            return {"predicted": pa.list_(_TEXT), "probabilities": _PROBABILITIES}
        case "regression":
            return dict.fromkeys(head_names, _NUMBER)


def _convert_prediction(prediction: Prediction, task: Task) -> Row:
    row: Row = {
        "sensors": get_subset_name(prediction.modalities),
        "predicted": prediction.label,
        "confidence": round(prediction.confidence, 4),
        "probabilities": list(prediction.probabilities.items()),
        "notes": " ".join(prediction.notes) or None,
    }
    if task.kind == "multi_label":
        row["predicted"] = prediction.labels or []
    for column, probabilities in (prediction.heads or {}).items():
        row[f"predicted_{column}"] = next(iter(probabilities))
    for column, value in (prediction.values or {}).items():
        row[f"predicted_{column}"] = value
    return row
