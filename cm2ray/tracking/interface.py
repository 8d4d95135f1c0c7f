"""What a tracker provides. Its methods may block or raise, so only a ``Sender`` calls them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

# ``stopped`` is a pruned trial or an interrupted run.
EndState = Literal["finished", "stopped", "failed"]
DEFAULT_PROJECT = "cm2ray"


@dataclass(frozen=True)
class RunInfo:
    """Equal values of ``id`` mean one run of the tracker. Only a trial has a ``parent``."""

    id: str
    name: str
    tags: Mapping[str, str]
    parent: RunInfo | None = None


class Point(NamedTuple):
    """The ``values`` of several curves at ``position`` on the x-axis named ``axis``."""

    axis: str
    position: int
    values: Mapping[str, float]
    unix_seconds: float


class TrackerRun(Protocol):
    def get_last_position(self, axis: str) -> float:
        """Where the curves on ``axis`` ended when this run was opened, or 0."""

    def log_settings(self, settings: Mapping[str, object]) -> None:
        """Values that are the same whenever this run is opened."""

    def set_properties(self, properties: Mapping[str, object]) -> None:
        """Values that may change, such as ``state``."""

    def log_points(self, points: Sequence[Point]) -> None: ...

    def log_results(self, results: Mapping[str, float]) -> None: ...

    def log_file(self, name: str, content: bytes) -> None: ...

    def finish(self, state: EndState) -> None: ...


class Tracker(Protocol):
    def open_run(self, info: RunInfo) -> TrackerRun:
        """Create the run, or continue the one that has ``info.id``."""

    def is_transient(self, error: Exception) -> bool:
        """Whether the call that raised ``error`` may succeed later."""
