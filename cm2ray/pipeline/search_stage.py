"""What a method tells the search about each of its stages."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cm2ray.pipeline.context import Context
from cm2ray.pipeline.step import TrainingStep


class SearchScope(NamedTuple):
    """Which settings affect a stage.

    Searched values go into the entry of ``sensor`` in ``sensors``, if it is set. ``earlier`` are
    the sensors that prompt it. Only the first stage searches the settings that all sensors share.
    """

    sensor: str = ""
    earlier: Sequence[str] = ()
    is_first: bool = True
    has_adapters: bool = False
    has_ratio_per_stage: bool = False


class SearchStage(NamedTuple):
    """``plan_training_steps`` gives the stages up to this one, which is the last.

    The trials are compared on the val clips that have ``val_modality``.
    """

    name: str
    val_modality: str
    scope: SearchScope
    plan_training_steps: Callable[[Context], list[TrainingStep]]
