"""What a training method provides to the commands."""

from collections.abc import Callable
from typing import NamedTuple

from cm2ray.config import Settings
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.search_stage import SearchStage
from cm2ray.pipeline.steps.ablation import AblationStudy
from cm2ray.pipeline.steps.model_plan import ModelPlan


class Method(NamedTuple):
    """Both ``prepare`` functions make every check that needs no cluster and no decoding.

    They return a context for each split of the manifest. ``prepare_ablation`` also returns the
    split on which the variants are compared, which ``plan_ablation`` takes.
    """

    prepare_run: Callable[[Settings], list[Context]]
    plan_model: Callable[[Context], ModelPlan]
    prepare_ablation: Callable[[Settings], tuple[list[Context], str]]
    plan_ablation: Callable[[Context, str], AblationStudy]
    list_search_stages: Callable[[Context], list[SearchStage]]
