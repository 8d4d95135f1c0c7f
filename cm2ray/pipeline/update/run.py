"""From an update's settings to its results."""

import os

from cm2ray.config import DEFAULT_UPDATE_RECIPE, Settings, load_settings
from cm2ray.evaluation.metrics import Metrics
from cm2ray.pipeline.repair import open_run, retry_after_repair
from cm2ray.pipeline.run import publish_models
from cm2ray.pipeline.run_record import RunRecord
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.pipeline.steps.report import ReportStep
from cm2ray.pipeline.update.plan import UpdatePlan
from cm2ray.pipeline.update.preparing import prepare_update


def update(
    recipe: str | os.PathLike[str] = DEFAULT_UPDATE_RECIPE, **overrides: object
) -> dict[str, Metrics]:
    """Add a manifest's classes and clips to ``base``, and return what ``metrics.json`` holds."""
    return run_update(load_settings(recipe, overrides, "cm2net"))


@retry_after_repair
def run_update(settings: Settings, resumed: RunRecord | None = None) -> dict[str, Metrics]:
    context = prepare_update(settings)
    with open_run([context], "update", resumed) as recorder:
        return publish_models([ReportStep(ModelStep(UpdatePlan(context)))], recorder, {})
