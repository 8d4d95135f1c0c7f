"""Paired figures for two models' outcomes on the same clips and events."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

_BOOTSTRAP_COUNT = 2000


class Outcome(NamedTuple):
    """A labelled clip or a true event, with each model's label for it. A miss has no label.

    A false event has no ``label``, and only its own model has a label for it.
    """

    row: int
    clip_id: str
    subject: str
    label: str
    old: str
    new: str
    start: float | None = None
    end: float | None = None

    @property
    def change(self) -> str:
        """``fixed``, ``regressed`` or empty."""
        was_correct, is_correct = self.old == self.label, self.new == self.label
        if was_correct == is_correct:
            return ""
        return "fixed" if is_correct else "regressed"

    def count_terms(self, predicted: str) -> tuple[int, int]:
        """What it adds to the numerator and the denominator of F1. For clips, F1 is top-1."""
        if not self.label:
            return 0, int(bool(predicted))
        if predicted == self.label:
            return 2, 2
        return 0, 2 if self.start is None else 1


def _compute_scores(counts: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """In percent, from the counts of each kind of outcome and the ``terms`` of that kind."""
    numerators, denominators = (counts @ terms).T
    return 100 * numerators / np.maximum(denominators, 1)


def summarize_outcomes(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """``interval`` is a 95% bootstrap interval for ``difference``, over independent outcomes."""
    kinds = Counter((each.count_terms(each.old), each.count_terms(each.new)) for each in outcomes)
    old_terms, new_terms = np.array(list(kinds)).swapaxes(0, 1)
    counts = np.array(list(kinds.values()))
    old, new = _compute_scores(counts, old_terms), _compute_scores(counts, new_terms)
    samples = np.random.default_rng(0).multinomial(
        len(outcomes), counts / len(outcomes), _BOOTSTRAP_COUNT
    )
    differences = _compute_scores(samples, new_terms) - _compute_scores(samples, old_terms)
    changes = Counter(outcome.change for outcome in outcomes)
    return {
        "count": sum(bool(outcome.label) for outcome in outcomes),
        "old": round(float(old), 2),
        "new": round(float(new), 2),
        "difference": round(float(new - old), 2),
        "interval": np.percentile(differences, [2.5, 97.5]).round(2).tolist(),
        "fixed": changes["fixed"],
        "regressed": changes["regressed"],
    }


def summarize_groups(
    outcomes: Sequence[Outcome], get_group: Callable[[Outcome], str]
) -> dict[str, dict[str, Any]]:
    groups: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        groups.setdefault(get_group(outcome), []).append(outcome)
    return {name: summarize_outcomes(groups[name]) for name in sorted(filter(None, groups))}
