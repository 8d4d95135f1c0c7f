"""The inputs of a report, and the choice of the clips that the report evaluates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cm2ray.data.manifest import UncutRecording
from cm2ray.data.rows import Clip
from cm2ray.data.task import Targets, Task
from cm2ray.evaluation.calibration import compute_log_probabilities, interpret_outputs
from cm2ray.evaluation.event_metrics import EventComparison
from cm2ray.evaluation.metrics import Metrics
from cm2ray.evaluation.scores import SubsetScores, get_subset_name, has_scores, split_rows

AGREEMENT_EXPLANATION = (
    "Agreement is how often a sensor predicts as the earlier ones do, on clips without a label. "
    "It is not accuracy: they can be wrong together. Agreement beyond chance (Cohen's kappa) is "
    "0% for a sensor that guesses or always predicts one class, and 100% for full agreement."
)


# From a split and a subset of sensors, each annotated recording with its events.
EventComparer = Callable[[str, str], Sequence[tuple[UncutRecording, EventComparison]]]


class Curve(NamedTuple):
    """A stage's epochs. ``metric_name`` names the validation score."""

    sensor: str
    history: list[dict[str, float]]
    kept_epoch: int
    metric_name: str


class FeatureMap(NamedTuple):
    """The embeddings of the clips at ``clip_indices`` in the manifest."""

    title: str
    clip_indices: np.ndarray
    embeddings: np.ndarray


class ClassPredictions(NamedTuple):
    """One subset's prediction for each clip of the manifest. The class is -1 without scores."""

    classes: np.ndarray
    confidence: np.ndarray


@dataclass(kw_only=True)
class _BaseReportData:
    """``scores`` is keyed by subset of ``sensors``. ``draw_strips`` gives an image by sensor."""

    clips: Sequence[Clip]
    sensors: Sequence[str]
    scores: SubsetScores
    temperatures: Mapping[str, float]
    metrics: Mapping[str, Metrics]
    draw_strips: Callable[[Clip], Mapping[str, np.ndarray]]
    num_mistakes: int = 12
    curves: Sequence[Curve] = ()
    lineage: Sequence[Mapping[str, Any]] = ()
    notes: Sequence[str] = ()
    ablation: Mapping[str, Any] | None = None

    @property
    def full_subset(self) -> str:
        return get_subset_name(self.sensors)

    @property
    def main_subsets(self) -> list[str]:
        """Each sensor that can predict alone, and all sensors together."""
        single_sensors = [sensor for sensor in self.sensors if sensor in self.scores]
        return list(dict.fromkeys([*single_sensors, self.full_subset]))

    @cached_property
    def splits(self) -> np.ndarray:
        return np.array([clip.split for clip in self.clips])


@dataclass(kw_only=True)
class TaskReportData(_BaseReportData):
    """For CM3T's tasks other than single-label classification."""

    task: Task
    targets: Targets

    def compute_predictions(self, subset: str, rows: np.ndarray) -> list[np.ndarray]:
        outputs = self.scores.fuse_rows(subset, rows)
        return interpret_outputs(self.task, outputs, subset, self.temperatures)


@dataclass(kw_only=True)
class ReportData(_BaseReportData):
    """For single-label classification.

    The last ``num_new_sensors`` sensors were just learned. With ``trained_jointly``, as in CM3T,
    they were learned together with the first. A subset that is not in ``temperatures`` gets
    ``default_temperature``.
    """

    classes: Sequence[str]
    default_temperature: float
    num_new_sensors: int = 1
    trained_jointly: bool = False
    feature_maps: Sequence[FeatureMap] = ()
    unchanged: Sequence[Mapping[str, Any]] = ()
    warning: str = ""
    compare_events: EventComparer = lambda split, subset: ()
    _prediction_cache: dict[str, ClassPredictions] = field(default_factory=dict)

    @cached_property
    def class_names(self) -> list[str]:
        """The classes, then the labels that the model does not know."""
        unknown_labels = {clip.label for clip in self.clips} - {"", *self.classes}
        return [*self.classes, *sorted(unknown_labels)]

    @cached_property
    def labels(self) -> np.ndarray:
        """Each clip's index in ``class_names``, or -1."""
        indices = {name: index for index, name in enumerate(self.class_names)}
        return np.array([indices.get(clip.label, -1) for clip in self.clips])

    def compute_probabilities(self, subset: str, rows: slice | np.ndarray) -> np.ndarray:
        temperature = self.temperatures.get(subset, self.default_temperature)
        scores = self.scores.fuse_rows(subset, rows)
        with np.errstate(invalid="ignore"):
            return np.exp(compute_log_probabilities(scores, temperature))

    def get_predictions(self, subset: str) -> ClassPredictions:
        if subset not in self._prediction_cache:
            self._prediction_cache[subset] = self._compute_predictions(subset)
        return self._prediction_cache[subset]

    def _compute_predictions(self, subset: str) -> ClassPredictions:
        classes = np.empty(len(self.clips), int)
        confidence = np.empty(len(self.clips))
        for rows in split_rows(len(self.clips), len(self.classes)):
            probabilities = self.compute_probabilities(subset, rows)
            classes[rows] = np.where(has_scores(probabilities), probabilities.argmax(1), -1)
            confidence[rows] = probabilities.max(1)
        return ClassPredictions(classes, confidence)


@dataclass(frozen=True)
class Evaluation:
    """``targets`` is each clip's label or, without labels, the ``reference`` subset's class."""

    report: ReportData
    split: str
    targets: np.ndarray
    subsets: list[str]
    reference: str = ""

    def select_rows(self, subset: str) -> np.ndarray:
        """The indices of the clips on which ``subset`` is evaluated."""
        is_scored = self.report.get_predictions(subset).classes >= 0
        return np.flatnonzero(is_scored & (self.targets >= 0) & (self.report.splits == self.split))

    def has_rows(self, subset: str) -> bool:
        return len(self.select_rows(subset)) > 0

    def get_correct_mask(self, subset: str) -> np.ndarray:
        rows = self.select_rows(subset)
        return self.report.get_predictions(subset).classes[rows] == self.targets[rows]


def choose_evaluation(report: ReportData) -> Evaluation:
    """Prefer held-out clips to training clips, and then labels to agreement."""
    for splits in (("test", "val"), ("train",)):
        for evaluate in (_evaluate_by_labels, _evaluate_by_agreement):
            for split in splits:
                if evaluation := evaluate(report, split):
                    return evaluation
    raise AssertionError("a stage has trained, so some clip has a label or a teacher")


def _evaluate_by_labels(report: ReportData, split: str) -> Evaluation | None:
    evaluation = Evaluation(report, split, report.labels, [])
    newest_sensor = report.sensors[-1]
    required_subset = newest_sensor if newest_sensor in report.main_subsets else report.full_subset
    if not evaluation.has_rows(required_subset):
        return None
    subsets = [subset for subset in report.main_subsets if evaluation.has_rows(subset)]
    return replace(evaluation, subsets=subsets)


def _evaluate_by_agreement(report: ReportData, split: str) -> Evaluation | None:
    *earlier_sensors, newest_sensor = report.sensors
    if not earlier_sensors or newest_sensor not in report.main_subsets:
        return None
    reference = get_subset_name(earlier_sensors)
    targets = report.get_predictions(reference).classes
    evaluation = Evaluation(report, split, targets, [newest_sensor], reference)
    return evaluation if evaluation.has_rows(newest_sensor) else None
