"""What a model predicts, and its targets in the manifest's columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from cm2ray.data.manifest import Manifest, Problem, SideColumns
from cm2ray.data.rows import Clip
from cm2ray.data.settings import TaskKind, TaskSettings
from cm2ray.errors import UserError, suggest_name
from cm2ray.signals import numbers
from cm2ray.signals.table import normalize_column_name

LABEL_COLUMNS = ("label",)

_CLASS_KINDS = ("single_label", "verb_noun")
_FLAGS = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), 1.0)
_FLAGS |= dict.fromkeys(("0", "0.0", "0,0", "false", "no"), 0.0)
# A standard deviation up to these is rounding error: of float32 values, or of a computed zero.
_RELATIVE_ROUNDING_ERROR = 2e-7
_ABSOLUTE_ROUNDING_ERROR = 1e-12
# Within these limits, the statistics and the float32 loss stay finite.
_MAX_TARGET = 1e30
_MAX_DEVIATIONS = 1e9


def parse_flag(cell: str) -> bool:
    return bool(_FLAGS.get(cell.casefold()))


class Targets(NamedTuple):
    """``cells`` and ``values`` are ``(clips, task columns)``. An unknown class has the value -1."""

    cells: np.ndarray
    values: np.ndarray
    labelled: np.ndarray

    @property
    def unknown(self) -> np.ndarray:
        """The cells that name a class which the task does not have."""
        has_classes = self.values.dtype.kind == "i"
        return (self.values < 0) & self.labelled[:, None] & has_classes


@dataclass(frozen=True)
class Task:
    """``classes`` has each column's classes. ``mean`` and ``std`` scale a regression's outputs."""

    kind: TaskKind
    columns: tuple[str, ...]
    by_subject: Literal["median", "mean"] | None = None
    classes: tuple[tuple[str, ...], ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def from_classes(cls, classes: Iterable[str]) -> Task:
        """The task of predicting the column ``label``."""
        return cls("single_label", LABEL_COLUMNS, classes=(tuple(classes),))

    @property
    def heads(self) -> list[int]:
        return [len(names) for names in self.classes]

    @property
    def classes_by_column(self) -> dict[str, tuple[str, ...]]:
        return dict(zip(self.columns, self.classes, strict=False))

    @property
    def output_names(self) -> list[str]:
        return [name for names in self.classes for name in names] or list(self.columns)

    @property
    def num_outputs(self) -> int:
        return sum(self.heads) or len(self.columns)

    def split_outputs(self, outputs: np.ndarray) -> list[np.ndarray]:
        return np.split(outputs, np.cumsum(self.heads)[:-1], -1)

    def denormalize(self, outputs: np.ndarray) -> np.ndarray:
        return outputs * np.array(self.std) + np.array(self.mean)

    def normalize_targets(self, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.mean) / self.std if self.mean else values
        return scaled if self.classes else scaled.astype(np.float32)

    def read_targets(self, manifest: Manifest) -> Targets:
        cells = get_target_cells(manifest, self.columns)
        is_labelled = cells[:, 0] != ""
        if self.classes:
            values = np.empty(cells.shape, int)
            for column, classes in enumerate(self.classes):
                indices = {name: index for index, name in enumerate(classes)}
                values[:, column] = [indices.get(cell, -1) for cell in cells[:, column]]
            return Targets(cells, values, is_labelled)
        values = _parse_numbers(manifest, self.kind, self.columns, cells)
        targets = Targets(cells, values, is_labelled)
        if self.mean:
            self._reject_outliers(manifest, targets)
        return targets

    def _reject_outliers(self, manifest: Manifest, targets: Targets) -> None:
        deviations = abs(targets.values - self.mean) / self.std
        is_outlier = (deviations > _MAX_DEVIATIONS) & targets.labelled[:, None]
        manifest.raise_on_problems(
            Problem(
                manifest.clips[row].row,
                f"{self.columns[column]}: {targets.cells[row, column]!r} is over "
                f"{_MAX_DEVIATIONS:g} standard deviations from train's mean, {self.mean[column]:g}",
            )
            for row, column in np.argwhere(is_outlier).tolist()
        )


def build_side_columns(
    video: str, from_video: Mapping[str, bool], task: Task | TaskSettings
) -> SideColumns:
    return SideColumns(video, from_video, task.columns if task.kind in _CLASS_KINDS else ())


def fit_task(settings: TaskSettings, manifest: Manifest, is_train: np.ndarray) -> Task:
    """Take the classes, or the scale of the numbers, from the clips in the mask ``is_train``."""
    task = Task(settings.kind, settings.columns, settings.by_subject)
    cells = get_target_cells(manifest, task.columns)
    is_train = is_train & (cells[:, 0] != "")
    if is_train.sum() < 2:
        raise UserError(f"{manifest.uri}: train needs at least 2 clips with a video and targets")
    if task.kind in _CLASS_KINDS:
        classes = tuple(tuple(sorted(set(column))) for column in cells[is_train].T)
        for column, names in zip(task.columns, classes, strict=True):
            if len(names) < 2:
                raise UserError(f"{manifest.uri}: train needs at least 2 classes in {column}")
        return replace(task, classes=classes)
    values = _parse_numbers(manifest, task.kind, task.columns, cells)[is_train]
    if task.kind == "multi_label":
        return task
    mean = values.mean(0)
    std = values.std(0)
    is_constant = std <= _RELATIVE_ROUNDING_ERROR * abs(mean) + _ABSOLUTE_ROUNDING_ERROR
    std = np.where(is_constant, np.maximum(std, 1), std)
    return replace(task, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def get_target_cells(manifest: Manifest, columns: Sequence[str]) -> np.ndarray:
    names = list(map(normalize_column_name, columns))
    available_names = {"label", *manifest.clips[0].extra}
    for name in names:
        if name not in available_names:
            suggestion = suggest_name(name, available_names)
            raise UserError(f"task.columns: {manifest.uri} has no column {name!r}.{suggestion}")

    def get_cells(clip: Clip) -> list[str]:
        return [clip.label if name == "label" else clip.extra[name] for name in names]

    rows = list(map(get_cells, manifest.clips))
    manifest.raise_on_problems(
        Problem(clip.row, f"{names[row.index('')]} is empty, but other targets are given")
        for clip, row in zip(manifest.clips, rows, strict=True)
        if any(row) and not all(row)
    )
    return np.array(rows, object)


def _parse_number(cell: str, kind: TaskKind, decimal_marks: set[str]) -> float:
    if kind == "multi_label":
        if cell.casefold() not in _FLAGS:
            raise ValueError(f"{cell!r} is neither 0 nor 1")
        return _FLAGS[cell.casefold()]
    try:
        number = numbers.parse_decimal(cell, decimal_marks)
    except ValueError as error:
        raise ValueError(str(error).partition(", or a time")[0]) from None
    if abs(number) > _MAX_TARGET:
        raise ValueError(f"{cell!r} is outside the range of a target, ±{_MAX_TARGET:g}")
    return number


def _parse_numbers(
    manifest: Manifest, kind: TaskKind, columns: Sequence[str], cells: np.ndarray
) -> np.ndarray:
    distinct_cells = set(cells.flat)
    decimal_marks = manifest.decimal_marks.get_marks(map(normalize_column_name, columns))
    values = {"": 0.0}
    errors = {}
    for cell in distinct_cells - {""}:
        try:
            values[cell] = _parse_number(cell, kind, decimal_marks)
        except ValueError as error:
            errors[cell] = str(error)
    if errors:
        manifest.raise_on_problems(
            Problem(clip.row, f"{column}: {errors[cell]}")
            for clip, row in zip(manifest.clips, cells, strict=True)
            for column, cell in zip(columns, row, strict=True)
            if cell in errors
        )
    return np.array([values[cell] for cell in cells.flat]).reshape(cells.shape)
