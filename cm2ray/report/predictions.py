"""Each clip's predictions as a table."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from cm2ray.data.rows import Clip
from cm2ray.evaluation.scores import split_rows
from cm2ray.report.report_data import ReportData, TaskReportData

_CLIP_COLUMNS = ("row", "clip_id", "split", "subject", "label")


def iterate_prediction_tables(report: ReportData | TaskReportData) -> Iterator[pa.Table]:
    """A row for each clip and each sensor that can predict alone, and one for all together.

    The rows come in several tables, since the probabilities of many classes take gigabytes.
    """
    indices = np.argsort([clip.manifest_row for clip in report.clips], kind="stable")
    for batch in split_rows(len(indices), report.scores.output_count):
        tables = [_build_table(report, subset, indices[batch]) for subset in report.main_subsets]
        yield pa.concat_tables(tables).sort_by("row")


def _build_table(report: ReportData | TaskReportData, subset: str, indices: np.ndarray) -> pa.Table:
    """The rows of ``subset`` for those clips of ``indices`` that it scored."""
    is_scored = report.scores.get_scored_mask(subset)[indices]
    rows = indices[is_scored]
    columns = {"sensors": pa.repeat(subset, len(rows))}
    if isinstance(report, ReportData):
        columns |= _build_single_label_columns(report, subset, rows)
    else:
        columns |= _build_task_columns(report, subset, rows)
    clips = [report.clips[index] for index in indices.tolist()]
    table = _build_manifest_table(clips, reserved_names=set(columns)).filter(is_scored)
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table


def _build_manifest_table(clips: Sequence[Clip], reserved_names: set[str]) -> pa.Table:
    """An extra column whose name is already in use gets the prefix ``manifest_``."""
    columns = {name: [getattr(clip, name) for clip in clips] for name in _CLIP_COLUMNS}
    columns["row"] = [clip.manifest_row for clip in clips]
    for name in clips[0].extra:
        is_in_use = name in reserved_names or name in _CLIP_COLUMNS
        column_name = f"manifest_{name}" if is_in_use else name
        columns[column_name] = [clip.extra[name] for clip in clips]
    return pa.table(columns)


def _build_list_column(probabilities: np.ndarray) -> pa.Array:
    values = probabilities.astype(np.float32).ravel()
    return pa.FixedSizeListArray.from_arrays(values, probabilities.shape[1])


def _build_single_label_columns(
    report: ReportData, subset: str, rows: np.ndarray
) -> dict[str, pa.Array]:
    predictions = report.get_predictions(subset)
    classes = predictions.classes[rows]
    labels = report.labels[rows]
    return {
        "predicted": pa.array(report.classes).take(classes),
        "confidence": pa.array(predictions.confidence[rows].round(4)),
        "correct": pa.array(classes == labels, mask=labels < 0),
        "probabilities": _build_list_column(report.compute_probabilities(subset, rows)),
    }


def _build_task_columns(
    report: TaskReportData, subset: str, rows: np.ndarray
) -> dict[str, pa.Array]:
    task = report.task
    predictions = report.compute_predictions(subset, rows)
    if not task.heads:
        return {
            f"predicted_{column}": pa.array(values)
            for column, values in zip(task.columns, predictions[0].T, strict=True)
        }
    columns = {}
    for column, names, probabilities in zip(task.columns, task.classes, predictions, strict=True):
        columns[f"predicted_{column}"] = pa.array(names).take(probabilities.argmax(1))
        columns[f"confidence_{column}"] = pa.array(probabilities.max(1).round(4))
        columns[f"probabilities_{column}"] = _build_list_column(probabilities)
    return columns
