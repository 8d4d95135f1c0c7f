"""Calibration without val: a shorter copy of the run, which holds out some training subjects.

The final model trains on all clips, so it has none to be calibrated on. It takes the temperatures
and thresholds of the copy.
"""

from collections.abc import Callable
from dataclasses import replace

from cm2ray.data import leakage
from cm2ray.data.holdout import choose_held_out_rows
from cm2ray.pipeline.context import Context
from cm2ray.pipeline.steps.model_plan import ModelPlan

_EPOCH_FRACTION = 0.4


def plan_holdout(plan: ModelPlan, plan_model: Callable[[Context], ModelPlan]) -> ModelPlan | None:
    """``None`` if val has labels, or if no labelled training clips can be spared."""
    context, targets = plan.context, plan.targets
    dataset = context.dataset
    has_val_labels = (dataset.get_split_mask("val") & targets.labelled).any()
    if has_val_labels or not (context.settings.calibrate and plan.task.heads):
        return None
    new_rows = {row for name in plan.new_modalities for row in dataset.refs[name]}
    classes = {
        clip.row: tuple(values)
        for clip, values, is_labelled in zip(
            dataset.clips, targets.values.tolist(), targets.labelled, strict=True
        )
        if is_labelled and clip.split == "train" and clip.row in new_rows
    }
    rows = choose_held_out_rows([clip for clip in dataset.clips if clip.row in classes], classes)
    if not rows:
        return None
    context = replace(context, dataset=dataset.hold_out_rows(rows), epoch_fraction=_EPOCH_FRACTION)
    return plan_model(context.extend_title_prefix("calibration"))


def list_contaminated_modalities(context: Context) -> list[str]:
    """The base's modalities, if it may have trained on the held-out clips."""
    base, dataset = context.base, context.dataset
    if not (base and dataset.held_out_rows):
        return []
    usages = leakage.find_trained_clips(dataset.manifest, base.history, True)
    has_trained = any(usages.get(row) == "train" for row in dataset.held_out_rows)
    is_unknown = not base.metadata.has_complete_history
    return dataset.base_modalities if has_trained or is_unknown else []
