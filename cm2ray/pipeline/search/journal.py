"""The trials of one stage's search. The file that lists them is all that a rerun needs."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from cm2ray import storage
from cm2ray.evaluation.formatting import format_setting
from cm2ray.runtime.trials import TrialState
from cm2ray.training.checkpoints import TrainState


@dataclass
class Trial:
    """``key`` is its training step's, and ``history`` has the metrics of each epoch so far."""

    number: int
    values: dict[str, Any]
    key: str = ""
    state: TrialState = "running"
    history: list[dict[str, float]] = field(default_factory=list)
    error: str = ""

    @property
    def best_metrics(self) -> dict[str, float]:
        return self.history[TrainState(0, self.history).best_epoch] if self.history else {}

    @property
    def score(self) -> float | None:
        """What the search maximizes. A trial that failed or crashed has none."""
        if not self.history or self.error:
            return None
        return TrainState(0, self.history).objective_value

    def describe_outcome(self, name: str) -> str:
        values = ", ".join(f"{key}={format_setting(value)}" for key, value in self.values.items())
        description = f"{name} ({values}): {self.state}"
        if self.error:
            return f"{description}: {self.error}"
        if not self.history:
            return description
        best = self.best_metrics
        description += f" after epoch {self.history[-1]['epoch']}"
        if best["val_score"]:
            description += f", val {best['val_score']:.1f}%"
        return f"{description}, val loss {best['val_loss']:.3f}"


class Journal:
    """``is_exhausted`` says that the space has no other trial to offer."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self.trials: list[Trial] = []
        self.is_exhausted = False
        # Without a readable journal, the search starts again and finds its stages in the cache.
        with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            content = storage.read_json(uri)
            self.trials = [Trial(**trial) for trial in content["trials"]]
            self.is_exhausted = content["exhausted"]

    @property
    def unfinished_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.state in ("running", "crashed")]

    @property
    def best_trial(self) -> Trial | None:
        """Of equal trials, the earliest."""
        finished_trials = (trial for trial in self.trials if trial.state == "finished")
        return max(finished_trials, key=lambda trial: trial.score or 0, default=None)

    def save(self) -> None:
        trials = list(map(asdict, self.trials))
        storage.write_json(self._uri, {"trials": trials, "exhausted": self.is_exhausted})
