"""The likeliest sequence of states, decided step by step as early as it is certain.

Axes: S states.
"""

import math

import numpy as np


class ViterbiSearch:
    """A change from state i to j costs ``switch_cost``, plus ``transition_costs[i, j]`` if given.

    A step is decided once the best paths to all states agree on it, so the result is that of the
    entire sequence. A step that is still open after ``max_lag`` more follows the best path so far.
    """

    def __init__(
        self, switch_cost: float, transition_costs: np.ndarray | None, max_lag: float = math.inf
    ) -> None:
        self._switch_cost = switch_cost
        self._max_lag = max_lag
        self._costs_SS = None
        if transition_costs is not None:
            self._costs_SS = switch_cost + transition_costs
            np.fill_diagonal(self._costs_SS, 0)
        self._totals_S: np.ndarray | None = None
        # For each open step, the best predecessor of each state.
        self._predecessors: list[np.ndarray] = []

    def add_step(self, log_likelihoods_S: np.ndarray) -> None:
        states_S = np.arange(len(log_likelihoods_S))
        totals_S = np.zeros(len(states_S)) if self._totals_S is None else self._totals_S
        if self._costs_SS is None:
            best_state = totals_S.argmax()
            switched_total = totals_S[best_state] - self._switch_cost
            predecessors_S = np.where(totals_S >= switched_total, states_S, best_state)
            totals_S = np.maximum(totals_S, switched_total)
        else:
            candidates_SS = totals_S[:, None] - self._costs_SS
            predecessors_S = candidates_SS.argmax(0)
            totals_S = candidates_SS[predecessors_S, states_S]
        totals_S = totals_S + log_likelihoods_S
        self._totals_S = totals_S - totals_S.max()
        self._predecessors.append(predecessors_S)

    def take_decided_states(self, is_final: bool = False) -> list[int]:
        """The states of the oldest open steps. If ``is_final``, the sequence has ended."""
        if self._totals_S is None:
            return []
        best_state = self._totals_S.argmax()
        ancestors_S = np.arange(len(self._totals_S))
        states = []
        for lag, predecessors_S in enumerate(reversed(self._predecessors)):
            state = ancestors_S[best_state]
            if is_final or lag >= self._max_lag or (ancestors_S == state).all():
                states.append(int(state))
            ancestors_S = predecessors_S[ancestors_S]
        del self._predecessors[: len(states)]
        return states[::-1]
