"""Another model's predictions, as the teacher of a run's unlabelled rows."""

import ast
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from cm2ray.data.annotations.columns import FILE_COLUMNS
from cm2ray.data.labels import normalize_label
from cm2ray.data.manifest import Manifest
from cm2ray.data.rows import Clip
from cm2ray.errors import UserError, prefix_user_errors
from cm2ray.signals.numbers import DecimalMarks, parse_decimal
from cm2ray.signals.table import Table, normalize_column_name, read_table

_KEY_COLUMNS = ("clip_id", *FILE_COLUMNS, "id")
_LABEL_COLUMNS = ("predicted", "prediction", "label")
_OTHER_COLUMNS = ("", "unnamed:_0", "index", "row", "subject", "split", "confidence", "score")
# A label without scores leaves this much probability to the other classes.
_LABEL_UNCERTAINTY = 0.1
# A column in which no cell looks like this holds text, and is no class.
_NUMBER = re.compile(r"\W?[\d.,]+(e[-+]?\d+)?\s*%?", re.IGNORECASE)
_PERCENT_TOLERANCE = 2
_COSINE_TEMPERATURE = 0.1


class TeacherScores(NamedTuple):
    """``probabilities`` has a value for each of ``classes``, by row of the manifest."""

    classes: list[str]
    probabilities: dict[int, np.ndarray]


def apply_teacher_table(uri: str, manifest: Manifest) -> TeacherScores | None:
    """Returns a table's scores. Timed events instead become the unlabelled rows' annotations."""
    table = read_table(uri, {*_KEY_COLUMNS, *_LABEL_COLUMNS})
    clips = [clip for clip in manifest.clips if not (clip.label or clip.annotations_uri)]
    clips = [clip for clip in clips if clip.split != "test"]
    with prefix_user_errors(f"teacher: {uri}"):
        if not (table.rows and clips):
            raise UserError("it needs rows, and the manifest needs rows without a label")
        key_column = next(filter(table.columns.__contains__, _KEY_COLUMNS), None)
        keys = _get_cells(table, key_column) if key_column else []
        if {"start", "end"}.issubset(table.columns):
            _assign_events(uri, keys, clips)
            return None
        if not key_column:
            raise UserError("it needs a column clip_id or file, to name each row's clip")
        indices = _match_rows(keys, clips, uses_clip_id=key_column in ("clip_id", "id"))
        # Other rows, such as one of totals, must not decide the scale of the scores.
        matched_rows = [table.rows[index] for index in indices.values()]
        classes, probabilities = _read_probabilities(replace(table, rows=matched_rows))
    return TeacherScores(classes, dict(zip(indices, probabilities, strict=True)))


def _get_cells(table: Table, column: str) -> list[str]:
    return list(table.iterate_cells(table.columns.index(column)))


def _assign_events(uri: str, keys: list[str], clips: list[Clip]) -> None:
    if len(clips) > 1 and len(set(keys)) < 2:
        raise UserError(f"it needs a column file that names each of the {len(clips)} recordings")
    for clip in clips:
        clip.annotations_uri = uri


def _read_probabilities(table: Table) -> tuple[list[str], np.ndarray]:
    """From the map that ``cm2ray score`` writes, a column for each class, or a label alone."""
    if "probabilities" in table.columns:
        return _read_maps(table)
    known_columns = {*_KEY_COLUMNS, *_LABEL_COLUMNS, *_OTHER_COLUMNS}
    classes = [name for name in table.columns if name not in known_columns]
    classes = [
        name
        for name in classes
        if any(map(_NUMBER.fullmatch, table.sample_cells(table.columns.index(name))))
    ]
    if len(classes) >= 2:
        return classes, _convert_to_probabilities(_read_numbers(table, classes))
    label_column = next(filter(table.columns.__contains__, _LABEL_COLUMNS), None)
    if not label_column:
        raise UserError("it needs a column of scores for each class, or a column predicted")
    labels = list(map(normalize_label, _get_cells(table, label_column)))
    if "" in labels:
        raise UserError(f"row {table.rows[labels.index('')][0]}: {label_column} is empty")
    classes = sorted(set(labels))
    is_predicted = np.array(labels)[:, None] == classes
    return classes, (1 - _LABEL_UNCERTAINTY) * is_predicted + _LABEL_UNCERTAINTY / len(classes)


def _read_maps(table: Table) -> tuple[list[str], np.ndarray]:
    maps = []
    for (row, _), cell in zip(table.rows, _get_cells(table, "probabilities"), strict=True):
        try:
            maps.append({str(name): float(p) for name, p in dict(ast.literal_eval(cell)).items()})
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            raise UserError(f"row {row}: probabilities must map classes to numbers") from None
    classes = sorted({name for entry in maps for name in entry})
    values = np.array([[entry.get(name, 0) for name in classes] for entry in maps])
    return classes, _convert_to_probabilities(values)


def _read_numbers(table: Table, columns: list[str]) -> np.ndarray:
    marks = DecimalMarks.from_table(table, set(columns)).get_marks(columns)
    values = np.zeros((len(table.rows), len(columns)))
    for column_index, name in enumerate(columns):
        for row_index, cell in enumerate(_get_cells(table, name)):
            try:
                values[row_index, column_index] = parse_decimal(cell, marks)
            except ValueError:
                raise UserError(
                    f"row {table.rows[row_index][0]}: {name} is {cell!r}, but each such column "
                    "is a class and must hold its scores"
                ) from None
    return values


def _convert_to_probabilities(values: np.ndarray) -> np.ndarray:
    """``values`` are probabilities, percentages, cosines or logits."""
    sums = values.sum(1, keepdims=True)
    is_percent = np.abs(sums - 100).max() < _PERCENT_TOLERANCE
    if values.min() >= 0 and (values.max() <= 1 or is_percent):
        return values / sums.clip(min=1e-12)
    if np.abs(values).max() <= 1:
        values = values / _COSINE_TEMPERATURE
    return softmax(values, 1)


def _list_path_suffixes(path: str) -> Iterator[str]:
    """From the longest to the file's name, and then that name without its extension."""
    parts = path.replace("\\", "/").split("/")
    yield from ("/".join(parts[start:]) for start in range(len(parts)))
    yield posixpath.splitext(parts[-1])[0]


def _match_rows(keys: list[str], clips: list[Clip], uses_clip_id: bool) -> dict[int, int]:
    """The index in ``keys`` for each clip's row. Each of ``clips`` needs a key of its own."""
    indices_by_name: dict[str, set[int]] = {}
    for index, key in enumerate(keys):
        for name in [key] if uses_clip_id else _list_path_suffixes(key):
            indices_by_name.setdefault(name, set()).add(index)
    rows_by_index: dict[int, int] = {}
    for clip in clips:
        names = [clip.clip_id]
        if not uses_clip_id:
            uris = (source.recording.uri for source in clip.sources.values())
            names += [name for uri in uris for name in _list_path_suffixes(uri)]
        matches = next(filter(None, map(indices_by_name.get, names)), set())
        if len(matches) != 1:
            raise UserError(
                f"it has {len(matches)} predictions for the manifest's row {clip.row} "
                f"({clip.clip_id}), and needs one for each row without a label"
            )
        other_row = rows_by_index.setdefault(min(matches), clip.row)
        if other_row != clip.row:
            raise UserError(
                f"the manifest's rows {other_row} and {clip.row} match one prediction. "
                "Name the clips in a column clip_id"
            )
    return {row: index for index, row in rows_by_index.items()}


def align_classes(teacher: TeacherScores, classes: list[str], is_fixed: bool) -> TeacherScores:
    """With ``classes`` in place of the names that differ from them only by case or spacing.

    Unless they are fixed, as a base's are, the teacher's other classes are added.
    """
    spellings = {normalize_column_name(label): label for label in classes}
    names = [spellings.get(normalize_column_name(name), name) for name in teacher.classes]
    if is_fixed and (unknown := sorted(set(names).difference(classes))):
        raise UserError(f"teacher: the base does not know its class {unknown[0]!r}")
    all_classes = classes if is_fixed else sorted({*classes, *names})
    assignment = np.array(names)[:, None] == all_classes
    probabilities = {row: values @ assignment for row, values in teacher.probabilities.items()}
    return TeacherScores(all_classes, probabilities)
