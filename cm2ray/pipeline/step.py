"""A step: one cached unit of a run's work, with a typed result and declared dependencies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from pydantic import BaseModel, ConfigDict

from cm2ray import storage
from cm2ray.signals.recordings import ClipRef

if TYPE_CHECKING:
    from cm2ray.training.job import TrainingSpec


class StepResult(BaseModel):
    """What a step's record holds. ``note`` is shown beside the step's title."""

    model_config = ConfigDict(frozen=True)

    note: str = ""

    @property
    def is_reusable(self) -> bool:
        """False after an error whose cause, such as a permission, is not in the cache key."""
        return True


class ReadResult(StepResult):
    """The result of a step that reads the user's files. ``errors`` is keyed by clip key."""

    errors: dict[str, str]

    @property
    def is_reusable(self) -> bool:
        return not self.errors


class ClipFiles(NamedTuple):
    """The files that a step writes for one modality's clips, in a directory that steps share."""

    directory: str
    modality: str
    refs: Sequence[ClipRef]


class Step[R: StepResult](ABC):
    """Steps with equal keys are one step. Raise ``version`` when equal inputs give a new result."""

    kind: ClassVar[str]
    version: ClassVar[int]
    result_type: ClassVar[type[StepResult]] = StepResult
    # Set on steps that read the user's files, so that a bad file stops the run early.
    runs_first: ClassVar[bool] = False

    @property
    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def get_cache_key_inputs(self) -> Mapping[str, object]:
        """All that decides the result. Each step among the values becomes a dependency."""

    def get_data_dependencies(self) -> Sequence[Step]:
        """Steps whose output this one reads, but whose keys are not part of its own.

        A key names the clips that a step reads, not the step that stored them. So a changed test
        clip does not repeat the training.
        """
        return ()

    def locate_clip_files(self, results: StepResults) -> ClipFiles | None:
        """Runs take turns at such files, so that a clip which both need is computed once."""
        return None

    @property
    def key(self) -> str:
        return self._key_and_inputs[0]

    @cached_property
    def dependencies(self) -> list[Step]:
        return [*self._key_and_inputs[1], *self.get_data_dependencies()]

    @cached_property
    def _key_and_inputs(self) -> tuple[str, list[Step]]:
        input_steps: list[Step] = []

        def describe_value(value: object) -> object:
            if not isinstance(value, Step):
                return vars(value)
            input_steps.append(value)
            return value.key

        content = [self.kind, self.version, self.get_cache_key_inputs()]
        return storage.compute_digest(content, describe_value), input_steps


class ComputeStep[R: StepResult](Step[R]):
    @abstractmethod
    def compute_result(self, results: StepResults) -> R: ...


class TrainingResult(StepResult):
    """``best`` is the epoch of ``history`` that was kept. ``measure`` names its val score."""

    history: list[dict[str, Any]]
    best: dict[str, Any]
    measure: str


class TrainingStep[R: TrainingResult](Step[R]):
    """A stage. The runtime trains it, and its first worker writes the record."""

    @abstractmethod
    def build_spec(self, results: StepResults) -> TrainingSpec: ...


def get_step_directory(cache_directory: str, step: Step) -> str:
    return f"{cache_directory}/{step.kind}/{step.key}"


class StepResults:
    """The results that a step may read: those of its direct and indirect dependencies."""

    def __init__(self, cache_directory: str, results_by_key: Mapping[str, StepResult]) -> None:
        self._cache_directory = cache_directory
        self._results_by_key = results_by_key

    def __getitem__[R: StepResult](self, step: Step[R]) -> R:
        assert step.key in self._results_by_key, f"{step.title!r} is not a declared dependency"
        return cast(R, self._results_by_key[step.key])

    def get_directory(self, step: Step) -> str:
        """Where ``step`` keeps its files."""
        return get_step_directory(self._cache_directory, step)
