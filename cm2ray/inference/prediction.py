"""A model's prediction for one clip, built from its raw scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from cm2ray.evaluation.calibration import interpret_outputs, list_temperature_keys
from cm2ray.evaluation.scores import get_subset_name
from cm2ray.evaluation.segments import choose_unknown_label
from cm2ray.model.metadata import ModelMetadata

# The probability from which one of several labels applies.
MULTI_LABEL_THRESHOLD = 0.5
_MAX_LISTED_PAIRS = 100


@dataclass(frozen=True)
class Prediction:
    """``probabilities`` and the raw ``scores`` are keyed by class, likeliest first.

    ``modalities`` are those that were used. Other tasks than one label a clip fill in ``heads``
    (the verbs' and the nouns' probabilities), ``labels`` (all that apply) or, for a regression,
    ``values`` alone. ``notes`` name the sensors that had no signal. If no sensor is left,
    ``label`` is ``unknown``. ``seconds`` is the clip's duration, if its frames have timestamps.
    """

    modalities: list[str]
    label: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    calibrated: bool = True
    heads: dict[str, dict[str, float]] | None = None
    labels: list[str] | None = None
    values: dict[str, float] | None = None
    notes: list[str] = field(default_factory=list)
    seconds: float | None = field(default=None, compare=False)

    @property
    def confidence(self) -> float:
        """The probability of the likeliest class."""
        return next(iter(self.probabilities.values()), 0.0)

    def as_json(self) -> dict[str, object]:
        keys = ["values"] if self.values else ["label", "probabilities", "heads", "labels"]
        if self.notes:
            keys.append("notes")
        return {key: getattr(self, key) for key in keys if getattr(self, key) is not None}


def _sort_by_rank(
    names: Sequence[str], values: np.ndarray, ranking: np.ndarray, limit: int | None = None
) -> dict[str, float]:
    indices = np.argsort(-ranking, kind="stable")[:limit]
    return {names[index]: float(values[index]) for index in indices}


class PredictionBuilder:
    """Applies a model's task and calibration, that of clips or that of sliding windows."""

    def __init__(self, metadata: ModelMetadata, sliding_window: bool = False) -> None:
        self._metadata = metadata
        self._task = task = metadata.task
        self._temperatures = metadata.temperatures
        if sliding_window:
            self._temperatures = metadata.windows.temperatures
        self.classes = list(task.columns)
        if task.classes:
            self.classes = [" ".join(names) for names in product(*task.classes)]
        self.unknown_label = choose_unknown_label(self.classes)

    def get_threshold(self, modalities: Sequence[str], requested: float | None) -> float:
        """The ``requested`` confidence, else the model's, which is 0 if val lacked the subset."""
        if requested is not None:
            return requested
        return self._metadata.windows.thresholds.get(get_subset_name(modalities), 0)

    def compute_heads(self, scores: np.ndarray, modalities: Sequence[str]) -> list[np.ndarray]:
        """The probabilities or numbers that one row of raw scores from ``modalities`` means."""
        subset = get_subset_name(modalities)
        return interpret_outputs(
            self._task, scores, subset, self._temperatures, self._metadata.default_temperature
        )

    def find_top_class(self, scores: np.ndarray, modalities: Sequence[str]) -> tuple[str, float]:
        """The label and confidence of ``build_prediction``, without ranking the other classes."""
        if not modalities:
            return self.unknown_label, 0.0
        heads = self.compute_heads(scores, modalities)
        names = [
            classes[head.argmax()] for classes, head in zip(self._task.classes, heads, strict=True)
        ]
        return " ".join(names), math.prod(float(head.max()) for head in heads)

    def build_prediction(
        self, scores: np.ndarray, modalities: list[str], notes: Sequence[str] = ()
    ) -> Prediction:
        """Interpret one row of raw scores, which came from ``modalities``."""
        task = self._task
        prediction = Prediction(modalities, notes=list(notes))
        if not modalities:
            return replace(prediction, label=self.unknown_label)
        subset = get_subset_name(modalities)
        heads = self.compute_heads(scores, modalities)
        if task.kind == "regression":
            return replace(
                prediction, values=dict(zip(task.columns, heads[0].tolist(), strict=True))
            )
        is_calibrated = all(
            key in self._temperatures for key in list_temperature_keys(task, subset)
        )
        prediction = replace(prediction, calibrated=is_calibrated)
        if task.kind == "verb_noun":
            return self._add_pairs(prediction, scores, heads)
        probabilities = _sort_by_rank(self.classes, heads[0], scores)
        labels = None
        if task.kind == "multi_label":
            labels = [name for name, p in probabilities.items() if p >= MULTI_LABEL_THRESHOLD]
        return replace(
            prediction,
            label=next(iter(probabilities)),
            probabilities=probabilities,
            scores=_sort_by_rank(self.classes, scores, scores),
            labels=labels,
        )

    def _add_pairs(
        self, prediction: Prediction, scores: np.ndarray, heads: list[np.ndarray]
    ) -> Prediction:
        task = self._task
        pair_probabilities = np.outer(*heads).ravel()
        pair_scores = np.add.outer(*task.split_outputs(scores)).ravel()

        def list_top_pairs(values: np.ndarray) -> dict[str, float]:
            return _sort_by_rank(self.classes, values, pair_probabilities, _MAX_LISTED_PAIRS)

        probabilities = list_top_pairs(pair_probabilities)
        return replace(
            prediction,
            label=next(iter(probabilities)),
            probabilities=probabilities,
            scores=list_top_pairs(pair_scores),
            heads={
                column: _sort_by_rank(classes, head, head)
                for column, classes, head in zip(task.columns, task.classes, heads, strict=True)
            },
        )
