"""``continual``, ``adapt`` and ``ablate``: from settings to results in the output directory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cm2ray import storage
from cm2ray.config import COMMANDS, DEFAULT_CM3T_RECIPE, Settings, load_settings
from cm2ray.evaluation.metrics import Metrics
from cm2ray.pipeline.cm2net.method import CM2NET
from cm2ray.pipeline.cm3t.method import CM3T
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.method import Method
from cm2ray.pipeline.publishing import publish_results
from cm2ray.pipeline.recording import RunRecorder
from cm2ray.pipeline.repair import open_run, retry_after_repair
from cm2ray.pipeline.run_record import RunRecord
from cm2ray.pipeline.steps.ablation import AblationStep
from cm2ray.pipeline.steps.holdout import plan_holdout
from cm2ray.pipeline.steps.model import ModelStep
from cm2ray.pipeline.steps.model_plan import ModelPlan
from cm2ray.pipeline.steps.report import ReportStep
from cm2ray.pipeline.summary import print_data_changes, print_summary, shorten_path
from cm2ray.report import terminal

METHODS: Mapping[str, Method] = {"cm2net": CM2NET, "cm3t": CM3T}


def continual(
    recipe: str | os.PathLike[str] | None = None, **overrides: object
) -> dict[str, Metrics]:
    """Run a recipe, and return what ``metrics.json`` holds.

    A section is overridden with a dictionary, as in ``loss={"epsilon": 0.2}``.
    """
    return run_pipeline(load_settings(recipe, overrides, "cm2net"))


def adapt(
    recipe: str | os.PathLike[str] = DEFAULT_CM3T_RECIPE, **overrides: object
) -> dict[str, Metrics]:
    """Run a CM3T recipe, and return what ``metrics.json`` holds."""
    return run_pipeline(load_settings(recipe, overrides, "cm3t"))


@retry_after_repair
def run_pipeline(settings: Settings, resumed: RunRecord | None = None) -> dict[str, Metrics]:
    contexts = METHODS[settings.method].prepare_run(settings)
    with open_run(contexts, COMMANDS[settings.method], resumed) as recorder:
        return build_models(contexts, recorder, extra_files={})


def plan_report(context: Context) -> ReportStep:
    """The last step of a run, which depends on all the others."""
    plan = METHODS[context.settings.method].plan_model(context)
    return ReportStep(_plan_model_step(plan))


def _plan_model_step(plan: ModelPlan) -> ModelStep:
    return ModelStep(plan, plan_holdout(plan, METHODS[plan.context.settings.method].plan_model))


def _add_data_changes(step: ReportStep, recorder: RunRecorder) -> ReportStep:
    return replace(step, data_changes=recorder.describe_data_changes(step.model_step.plan))


def build_models(
    contexts: Sequence[Context], recorder: RunRecorder, extra_files: Mapping[str, bytes]
) -> dict[str, Metrics]:
    """Train, publish and summarize a model for each context. Call it inside ``open_run``."""
    return publish_models(list(map(plan_report, contexts)), recorder, extra_files)


def publish_models(
    report_steps: Sequence[ReportStep], recorder: RunRecorder, extra_files: Mapping[str, bytes]
) -> dict[str, Metrics]:
    """Run all that ``report_steps`` need, and publish and summarize their results."""
    report_steps = [_add_data_changes(step, recorder) for step in report_steps]
    results = report_steps[0].model_step.context.graph.run_steps(report_steps)
    metrics = publish_results(report_steps, results, recorder, extra_files)
    print_summary(report_steps, results, metrics)
    return metrics


@retry_after_repair
def run_ablation(settings: Settings, resumed: RunRecord | None = None) -> dict[str, Any]:
    """Returns what ``ablation.json`` holds."""
    method = METHODS[settings.method]
    contexts, split = method.prepare_ablation(settings)
    workspace = contexts[0].workspace
    with open_run(contexts, "ablate", resumed) as recorder:
        studies = [method.plan_ablation(context, split) for context in contexts]
        ablation_step = AblationStep(studies, split)
        report_steps = [
            _add_data_changes(
                ReportStep(_plan_model_step(study.model_step.plan), ablation_step), recorder
            )
            for study in studies
        ]
        results = contexts[0].graph.run_steps(report_steps)
        tables = results[ablation_step].tables
        files = {"ablation.json": storage.encode_json(tables)}
        publish_results(report_steps, results, recorder, files)
    terminal.print_ablation(workspace.console, tables)
    for step in report_steps:
        print_data_changes(
            workspace.console, step.data_changes, step.model_step.context.title_prefix
        )
    workspace.console.print(f"\nReport: {shorten_path(workspace.output)}/report.html")
    return tables
