"""``cm2ray search``: each stage is searched on top of the best trials of the earlier ones."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from cm2ray import storage
from cm2ray.config import Settings, load_settings
from cm2ray.errors import UserError, suggest_name
from cm2ray.evaluation.metrics import Metrics
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.publishing import encode_recipe, publish_partial_search
from cm2ray.pipeline.repair import open_run, retry_after_repair
from cm2ray.pipeline.run import METHODS, build_models
from cm2ray.pipeline.run_record import RunRecord
from cm2ray.pipeline.search.controller import StageSearch
from cm2ray.pipeline.search.dashboards import TrialDashboards
from cm2ray.pipeline.search.journal import Journal, Trial
from cm2ray.pipeline.search.space import Space, get_requested_ranges
from cm2ray.pipeline.search.study import estimate_importance
from cm2ray.pipeline.search_stage import SearchStage
from cm2ray.pipeline.summary import shorten_path

_MAX_TRIALS_IN_ERROR = 3


def search(recipe: str | os.PathLike[str] | None = None, **overrides: object) -> dict[str, Metrics]:
    """Search a recipe's space, and return what the best model's ``metrics.json`` holds."""
    return run_search(load_settings(recipe, overrides))


@retry_after_repair
def run_search(settings: Settings, resumed: RunRecord | None = None) -> dict[str, Metrics]:
    method = METHODS[settings.method]
    context, *other_contexts = method.prepare_run(settings)
    if other_contexts:
        raise UserError(
            "search takes one split, since one's val is another's train or test. Give it a "
            "manifest with a single split column, and then run its best.yaml on all"
        )
    stages = method.list_search_stages(context)
    _validate_space(context, stages)
    summaries: list[dict[str, Any]] = []
    with open_run([context], "search", resumed) as recorder:
        for stage in stages:
            space = Space(context.settings, stage.scope)
            if space.recipe_values:
                best_settings, summary = _search_stage(context, stage, space, summaries)
                context = replace(context, settings=best_settings)
                summaries.append(summary)
        files = _render_trials(summaries, is_complete=True)
        files["best.yaml"] = _encode_best_recipe(context.settings)
        metrics = build_models([context], recorder, files)
    output = shorten_path(context.workspace.output)
    context.workspace.console.print(f"Trials: {output}/search.html\nRecipe: {output}/best.yaml")
    return metrics


def _validate_space(context: Context, stages: Sequence[SearchStage]) -> None:
    dataset = context.dataset
    keys = get_requested_ranges(context.settings)
    for key in keys:
        for name in _list_named_modalities(key):
            if name not in dataset.refs:
                suggestion = suggest_name(name, dataset.refs)
                raise UserError(f"search.space: {name!r} is not in this run.{suggestion}")
    spaces = [Space(context.settings, stage.scope) for stage in stages]
    for key in keys:
        if not any(space.list_parameters(key) for space in spaces):
            raise UserError(
                f"search.space: {key} has no effect, or cannot vary, in any stage of this run"
            )
    if not any(space.recipe_values for space in spaces):
        raise UserError("search.space: there is nothing to search; name a key such as train.lr")
    for stage, space in zip(stages, spaces, strict=True):
        if space.recipe_values and not dataset.select_clips(stage.val_modality, "val"):
            raise UserError(
                f"search chooses by val alone, which has no clips with {stage.val_modality}"
            )


def _list_named_modalities(key: str) -> list[str]:
    parts = key.split(".")
    if parts[0] in ("sensors", "sides"):
        return parts[1:2]
    return parts[2:] if "omega" in parts else []


def _search_stage(
    context: Context, stage: SearchStage, space: Space, earlier_summaries: Sequence[dict[str, Any]]
) -> tuple[Settings, dict[str, Any]]:
    """The settings with the best trial's values, and the stage's entry in ``search.json``."""
    workspace = context.workspace
    console = workspace.console
    steps = stage.plan_training_steps(context)
    step_keys = [step.key for step in steps]
    grace = context.settings.search.grace
    key = storage.compute_digest([step_keys, repr(space.distributions), grace])
    journal_uri = f"{workspace.cache}/search/{key}.json"
    console.print(f"\nSearch {stage.name}: {', '.join(space.recipe_values)}", style="bold")

    def print_wait(holder: str) -> None:
        console.print(f"  Waiting for another run of the same search ({holder}).")

    def publish_progress() -> None:
        summary = _summarize_stage(stage, journal, dashboards, importance={})
        files = _render_trials([*earlier_summaries, summary], is_complete=False)
        publish_partial_search(workspace, files)

    workspace.shared_cache.record_usage([journal_uri])
    with workspace.shared_cache.hold_lock(key, print_wait):
        journal = Journal(journal_uri)
        dashboards = TrialDashboards(workspace, stage.name, key, steps[-1].kind, publish_progress)
        dashboards.start_tracking(journal)
        StageSearch(context, stage, space, journal, dashboards).run_search()

    def describe_trial(trial: Trial) -> str:
        return trial.describe_outcome(dashboards.get_trial_name(trial))

    best_trial = journal.best_trial
    if not best_trial:
        lines = "\n".join(map(describe_trial, journal.trials[:_MAX_TRIALS_IN_ERROR]))
        raise UserError(f"No trial of {stage.name} finished:\n{lines}")
    dashboards.mark_winner(best_trial)
    console.print(f"Best: {describe_trial(best_trial)}", style="bold")
    summary = _summarize_stage(stage, journal, dashboards, estimate_importance(space, journal))
    return space.apply_values(best_trial.values), summary


def _summarize_stage(
    stage: SearchStage, journal: Journal, dashboards: TrialDashboards, importance: dict[str, float]
) -> dict[str, Any]:
    trials = [
        {"name": dashboards.get_trial_name(trial), "score": trial.score}
        | asdict(trial)
        | {"best": trial.best_metrics}
        for trial in journal.trials
    ]
    winner = journal.best_trial and journal.best_trial.number
    return {"name": stage.name, "winner": winner, "importance": importance, "trials": trials}


def _render_trials(summaries: Sequence[dict[str, Any]], is_complete: bool) -> dict[str, bytes]:
    from cm2ray.report.page import render_search

    stages = [summary | {"complete": is_complete} for summary in summaries]
    return {"search.json": storage.encode_json(stages), "search.html": render_search(stages)}


def _encode_best_recipe(best_settings: Settings) -> bytes:
    """It names no cache, so with a new ``output`` it trains anew."""
    tree = best_settings.to_tree()
    return encode_recipe({key: tree[key] for key in tree if key not in ("search", "cache")})
