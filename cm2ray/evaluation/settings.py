"""What the report shows, what ``ablate`` compares and what ``search`` tries."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from cm2ray.errors import require

AblationTable = Literal["tuning", "stages", "carry", "adapters"]


@dataclass(frozen=True)
class ReportSettings:
    mistakes: int = 12
    """The number of mistakes that are shown with their frames. With 0, no frame is written."""

    def __post_init__(self) -> None:
        require(0 <= self.mistakes <= 200, f"mistakes must be from 0 to 200, not {self.mistakes}")


@dataclass(frozen=True)
class AblationSettings:
    """The variants of an ablation."""

    seeds: int = 3
    """How many seeds each variant runs with, from ``seed`` upwards."""
    labels: tuple[int, ...] = (0, 2)
    """The numbers of labelled clips for each class to try. ``[]`` omits that table."""
    weights: dict[str, str] = field(default_factory=dict)
    """Other initial weights to compare, by sensor, as in ``ablate.weights.depth=ntu.pth``."""
    tables: tuple[AblationTable, ...] = get_args(AblationTable)
    """Which of CM3T's tables to make."""

    def __post_init__(self) -> None:
        require(self.tables, "tables must name at least one table")
        require(1 <= self.seeds <= 100, f"seeds is how many to run, 1 to 100, not {self.seeds}")
        require(all(count >= 0 for count in self.labels), "labels must be 0 or more")


@dataclass(frozen=True)
class Range:
    """The values of one searched key: ``choices``, or from ``low`` to ``high``."""

    low: float | None = None
    high: float | None = None
    log: bool = False
    choices: tuple[Any, ...] = ()

    def __post_init__(self) -> None:
        if self.low is None or self.high is None:
            unbounded = self.low is None and self.high is None
            require(self.choices and unbounded, "give low and high, or choices")
        else:
            require(not self.choices, "give low and high, or choices, not both")
            require(self.low < self.high, f"low must be below high ({self.high}), not {self.low}")
            require(not self.log or self.low > 0, f"with log, low must be above 0, not {self.low}")


@dataclass(frozen=True)
class SearchSettings:
    trials: int = 12
    """The trials for each stage. Raise it and run again to add trials."""
    space: dict[str, Range | None] = field(default_factory=dict)
    """The searched keys. Each has ``low``, ``high`` and perhaps ``log``, or else ``choices``. By
    default, the loss weights and the adapters' ratios are searched."""
    grace: int | None = None
    """After this epoch, and after each double of it, a trial in the worse half ends. By default, it
    is a quarter of ``epochs``."""
    concurrency: int | None = None
    """The trials that run at a time. By default, this is the number of GPUs, or else of nodes,
    divided by ``workers``."""

    def __post_init__(self) -> None:
        require(1 <= self.trials <= 1000, f"trials must be from 1 to 1000, not {self.trials}")
        for name in ("grace", "concurrency"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"{name} must be at least 1, or null")
