"""Which classes follow which in the training annotations, as costs for the event decoder."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from cm2ray.data.timing import BACKGROUND, Annotation, WindowLayout

# The table has a row and a column for each class, and each decoding step visits all of it.
_MAX_CLASS_COUNT = 200
_MAX_COST = 6


def _list_states(annotations: Sequence[Annotation], layout: WindowLayout) -> Iterator[str | None]:
    """The labels in order. A gap that a window could notice is background, or ``None``."""
    for index, (start, _, label) in enumerate(annotations):
        if index and start - annotations[index - 1].end > layout.step:
            yield BACKGROUND if layout.gaps == "background" else None
        yield label


def fit_transition_costs(
    recordings: Iterable[Sequence[Annotation]], classes: Sequence[str], layout: WindowLayout
) -> list[list[float]] | None:
    """In nats, how much rarer each successor is than the commonest. The last state is no event."""
    if len(classes) > _MAX_CLASS_COUNT:
        return None
    state_count = len(classes) + 1
    indices: dict[str | None, int] = {label: index for index, label in enumerate(classes)}
    indices[BACKGROUND] = len(classes)
    # A pseudocount of one change from each state keeps every change possible.
    counts = np.full((state_count, state_count), 1 / state_count)
    for annotations in recordings:
        states = [indices.get(label) for label in _list_states(annotations, layout)]
        for previous, current in pairwise(states):
            if previous is not None and current is not None:
                counts[previous, current] += 1
            elif previous is not None:
                counts[previous] += 1 / state_count
    costs = np.log(counts.max(1, keepdims=True) / counts)
    return costs.clip(max=_MAX_COST).round(2).tolist()
